"""The `sweep` command."""

import errno
import signal
import sys
from pathlib import Path

from isobatch.errors import UsageError
from isosweep.errors import InputError, SweepError


def main() -> None:
    from isosweep.cli.commands import app

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that both leave through the same clean-up
    try:
        app(prog_name="sweep")
    except (SweepError, UsageError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, SweepError) else InputError.exit_status)
    except OSError as error:
        if error.errno == errno.ENOENT and _has_no_folder():
            sys.exit("error: The working folder has been deleted. Go to the project's folder, and run this again.")
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = error.filename or "the state folder"
        sys.exit(f"error: Cannot write {where}: {error.strerror}. Free some space, or set SWEEP_HOME to another disk.")


def _has_no_folder() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False
