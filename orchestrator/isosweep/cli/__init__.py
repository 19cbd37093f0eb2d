"""The `sweep` command."""

import errno
import os
import signal
import stat
import sys
from pathlib import Path

from isobatch.errors import UsageError
from isosweep.errors import InputError, SweepError


def main() -> None:
    from isosweep.cli.commands import app

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that both leave through the same clean-up
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)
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


def _hang_up(*_: object) -> None:
    """Leave as on SIGTERM. A closed terminal signals twice and refuses output, and neither may cut that short."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    for descriptor in (1, 2):
        if stat.S_ISCHR(os.fstat(descriptor).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt


def _has_no_folder() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False
