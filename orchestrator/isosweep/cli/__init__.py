"""Runs the `sweep` command, and turns its errors into messages and exit statuses.

`commands.py` lists the commands, and each of the other files is named after the commands that it holds. They import
whatever is slow inside their functions, so that `--help` is quick and each command loads only what it uses.
"""

import errno
import io
import os
import signal
import stat
import sys
from pathlib import Path

from isobatch import UsageError
from isosweep.errors import InputError, SweepError


def main() -> None:
    """Run the command in `sys.argv`. It exits with 0 when done, 1 if the work failed, and 2 for bad input."""
    from isosweep.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error does, for a locale that is not UTF-8.
    # SIGTERM raises KeyboardInterrupt as Ctrl-C does, so that both go through the same clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored, and stays so.
        signal.signal(signal.SIGHUP, _on_terminal_closed)
    try:
        app(prog_name="sweep")
    except (SweepError, UsageError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, SweepError) else InputError.exit_status)
    except OSError as error:
        if error.errno == errno.ENOENT and _is_working_folder_deleted():
            sys.exit("error: The working folder has been deleted. Go to the project's folder, and run this again.")
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        path = error.filename or "the state folder"
        sys.exit(f"error: Cannot write {path}: {error.strerror}. Free some space, or set SWEEP_HOME to another disk.")


def _on_terminal_closed(*_: object) -> None:
    """Exit as on SIGTERM. A closed terminal signals twice and refuses output, and neither may cut that short."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    for descriptor in (1, 2):
        is_terminal = stat.S_ISCHR(os.fstat(descriptor).st_mode)
        if is_terminal:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt


def _is_working_folder_deleted() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False
