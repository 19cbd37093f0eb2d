"""Holds `sweep list`, `delete` and `backup`, which look after the state folder."""

import os
import shlex
import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from isobatch.units import format_bytes
from isosweep.analysis.formatting import format_value, sanitize
from isosweep.cli import output
from isosweep.cli.options import AsJson, DatabaseUrl
from isosweep.errors import InputError, SweepError

if TYPE_CHECKING:
    from isosweep.protocol.records import SweepSummary


def finish_killed_commands(context: Context) -> None:
    """Finish any `delete`, and clear up any `backup`, that was killed. This runs before every command."""
    if context.invoked_subcommand == "delete" or not _has_unfinished_jobs():  # `delete` does this itself.
        return
    from isosweep.operations.unfinished import finish_abandoned_jobs

    is_controller = context.invoked_subcommand == "serve"  # It opens nothing that a sweep file names.
    deleted = finish_abandoned_jobs(output.print_warning, may_open_urls=not is_controller)
    for name in dict.fromkeys(sweep.name for sweep in deleted):
        output.print_stderr(f"Went on with the deletion of {name}, which had been cut short.")


def list_sweeps(as_json: AsJson = False, database: DatabaseUrl = None) -> None:
    """List the sweeps, with their sizes on disk."""
    from isosweep.operations.results import open_results
    from isosweep.storage.reader import NoSweepsError

    try:
        sweeps = open_results(database).sweeps()
    except NoSweepsError:
        if database is not None:
            raise
        sweeps = []
    if as_json:
        output.print_json([sweep.model_dump(mode="json") for sweep in sweeps])
    elif sweeps:
        output.print_table(["sweep", "state", "trials", "best", "started", "on disk"], map(_row, sweeps))
    else:
        output.print_line("There are no sweeps yet. Start one with `sweep launch FILE`.")


def delete(
    sweep: Annotated[str, Argument(metavar="SWEEP", help="The sweep's name.", show_default=False)],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Delete a sweep that has ended, with its trials, logs and checkpoints. W&B is left alone."""
    from isosweep.operations.control import delete_sweep
    from isosweep.operations.results import open_results
    from isosweep.operations.unfinished import finish_abandoned_jobs
    from isosweep.protocol.records import OPEN_STATES

    finished = finish_abandoned_jobs(output.print_warning, retries_all=True)
    deleted = next((found for found in finished if found.name == sweep), None)
    source = open_results(database)
    if deleted is None or any(found.name == sweep for found in source.sweeps()):  # A new sweep may have the name.
        if source.status(sweep).state in OPEN_STATES:
            raise InputError(f"Sweep {sweep} has not ended. End it first, with: sweep cancel {shlex.quote(sweep)}")
        if not yes:
            _confirm(next(found for found in source.sweeps() if found.name == sweep))
        deleted = delete_sweep(sweep, database, output.print_warning)
    if as_json:
        output.print_json(deleted.model_dump(mode="json"))
    else:
        output.print_line(f"Deleted {sweep}, which frees {format_bytes(deleted.bytes)}. W&B was left alone.")


def backup(
    folder: Annotated[Path | None, Argument(help="A new folder. Default: isosweep-backup-DATE-TIME.")] = None,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Copy all sweeps, with their logs, checkpoints and shipped code, into a new state folder."""
    from isosweep.operations.backup import back_up

    result = back_up(folder or Path(f"isosweep-backup-{datetime.now():%Y%m%d-%H%M%S}"), database)
    if result.missing:
        output.print_warning(f"the state folder lacks {len(result.missing)} file(s), such as {result.missing[0]}.")
    if as_json:
        output.print_json(asdict(result))
        return
    output.print_line(f"Backed up {len(result.sweeps)} sweep(s), {format_bytes(result.bytes)}. To use the backup:")
    output.print_line(f"  SWEEP_HOME={shlex.quote(result.path)} sweep list")


def _has_unfinished_jobs() -> bool:
    """Return whether `job_folders.notes_dir` holds anything. Importing that, or the settings, would slow a command."""
    import platformdirs

    state_dir = Path(os.environ.get("SWEEP_HOME") or platformdirs.user_state_path("isosweep"))
    try:
        return any((state_dir.expanduser() / "unfinished").iterdir())
    except OSError:
        return False


def _row(sweep: "SweepSummary") -> list[object]:
    best = f"{sweep.metric} {format_value(sweep.best.value)}" if sweep.best else None
    started = f"{datetime.fromtimestamp(sweep.created_at):%Y-%m-%d %H:%M}"
    return [sweep.name, sweep.state, sum(sweep.counts.values()), best, started, format_bytes(sweep.bytes)]


def _confirm(sweep: "SweepSummary") -> None:
    """Ask on standard error, which is free even under `--json`, and raise unless the answer is yes."""
    question = (
        f"Delete {sweep.name}, with its {sum(sweep.counts.values())} trial(s) and {format_bytes(sweep.bytes)} of "
        "checkpoints, logs, shipped code and what trials wrote beside that code? This cannot be undone. [y/N] "
    )
    print(sanitize(question), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        output.print_stderr("")
        raise InputError("Nothing was deleted, since there was no answer. To delete without being asked, add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise SweepError("Nothing was deleted.")
