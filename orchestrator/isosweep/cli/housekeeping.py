"""Holds `sweep list`, `delete`, `backup` and `sync`, which look after the state folder and W&B's copy of it."""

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
from isosweep.cli.options import AsJson, DatabaseUrl, SweepName
from isosweep.errors import InputError, SweepError
from isosweep.state_dir import find_state_dir, notes_dir

if TYPE_CHECKING:
    from isosweep.protocol.records import SweepSummary


def finish_killed_commands(context: Context) -> None:
    """Finish any `delete`, and clear up any `backup`, that was killed. This runs before every command."""
    notes = notes_dir(find_state_dir())
    has_notes = os.access(notes, os.R_OK) and any(notes.glob("*"))
    if context.invoked_subcommand == "delete" or not has_notes:  # `delete` does this itself.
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
    sweep: Annotated[str, Argument(metavar="SWEEP", help="The name of the sweep to delete.", show_default=False)],
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking for confirmation.")] = False,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Delete a sweep that has ended. Its trials, logs and checkpoints are deleted, and W&B is left alone."""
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
    text = f"Deleted {sweep}, which frees {format_bytes(deleted.bytes)}. W&B was left alone."
    output.print_result(deleted.model_dump(mode="json"), text, as_json)


def backup(
    folder: Annotated[Path | None, Argument(help="The folder to create. Default: isosweep-backup-DATE-TIME.")] = None,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Copy all sweeps into a new state folder. The copy has their logs, checkpoints and shipped code."""
    from isosweep.operations.backup import back_up

    result = back_up(folder or Path(f"isosweep-backup-{datetime.now():%Y%m%d-%H%M%S}"), database)
    if result.missing:
        output.print_warning(f"the state folder lacks {len(result.missing)} file(s), such as {result.missing[0]}.")
    text = f"Backed up {len(result.sweeps)} sweep(s), {format_bytes(result.bytes)}. To use the backup:"
    output.print_result(asdict(result), f"{text}\n  SWEEP_HOME={shlex.quote(result.path)} sweep list", as_json)


def sync(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """Send W&B the runs of a sweep that it lacks. The sweep may have run wholly offline."""
    from isosweep.operations.sync import sync_sweep

    sync_sweep(sweep, database, report=output.print_line)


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
