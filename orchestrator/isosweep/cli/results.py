"""`sweep status`, `trials` and `best`."""

import sys
from contextlib import suppress
from pathlib import Path

from isosweep.analysis import recommend
from isosweep.cli import output, sources
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import SweepStatus
from isosweep.remote_checkpoints import CorruptCheckpointError, UrlStore, receive
from isosweep.settings import Settings


def status(sweep: str | None, database: str | None, as_json: bool) -> None:
    found = sources.results(database).status(sweep)
    if as_json:
        output.print_json(found.model_dump(mode="json"))
    else:
        show_status(found)
        if found.error:
            output.say(found.error)
        if found.state == "running":
            _show_idle_agents(found.name, database)


def _show_idle_agents(sweep: str, database: str | None) -> None:
    with suppress(SweepError):  # the results were read, and need no controller
        client = sources.running_controller(Settings.load(), database)
        for agent in client.agents() if client else ():
            for problem in agent.problems:
                if problem.startswith(f"{sweep}: "):
                    output.say(f"{agent.name} takes no trial of {problem}")


def show_status(found: SweepStatus) -> None:
    output.say(output.tally(found))
    if found.wandb_url:
        output.say(f"W&B: {found.wandb_url}")
    if found.best:
        output.say(output.describe(found.best, found.metric, f"Best trial {found.best.number}"))


def trials(sweep: str | None, database: str | None, form: str) -> None:
    source = sources.results(database)
    found = source.status(sweep)
    records = source.trials(found.name)
    if form == "csv":
        from isosweep.analysis import exports

        sys.stdout.buffer.write(exports.as_csv(records))
        return
    if form == "json":
        output.print_json([record.model_dump(mode="json") for record in records])
        return
    varied = recommend.varied(records) or [name for record in records[:1] for name in record.params]
    rows = (
        [t.number, t.state, t.value, *map(t.params.get, varied), t.sampler, t.accumulation_steps, t.updates, t.agent]
        for t in records
    )
    output.console.print(
        output.table(
            ["trial", "state", found.metric or "value", *varied, "sampler", "steps (N)", "updates", "agent"], rows
        )
    )
    for record in records:
        if record.error:
            output.say(record.summary(found.metric))


def best(sweep: str | None, checkpoint: Path | None, database: str | None, form: str) -> None:
    source = sources.results(database)
    found = source.status(sweep)
    if found.best is None:
        raise SweepError(f"No trial has completed with a value. {output.tally(found)}")
    if checkpoint is not None:
        _fetch_weights(database, found.name, found.best.number, checkpoint)
    if form == "yaml":
        from isosweep.analysis import exports

        sys.stdout.buffer.write(exports.as_sweep_file(source.chronicle(found.name).sweep, found.best).encode())
    elif form == "json":
        output.print_json(found.best.model_dump(mode="json"))
    else:
        output.say(output.describe(found.best, found.metric, f"Best trial {found.best.number} of {found.name}"))


def _fetch_weights(database: str | None, sweep: str, trial: int, target: Path) -> None:
    if target.exists():
        raise InputError(f"{target} already exists, and was left as it is. Give the name of a new file.")
    source = sources.results(database)
    holdings = source.holdings(sweep, trial)
    if not holdings.checkpoints:
        raise SweepError(
            f"Trial {trial}'s weights were not kept. A program must leave them in SWEEP_CHECKPOINT_DIR. "
            f"For a recipe, `sweep logs {trial}` says why."
        )
    point = holdings.checkpoints[-1]
    chunks = (
        source.checkpoint(sweep, trial, point.name) if holdings.url is None else UrlStore(holdings).read(point.name)
    )
    try:
        receive(chunks, point, target)
    except CorruptCheckpointError as error:
        raise SweepError(f"{error} Nothing was written. It was kept in {holdings.url or 'the state folder'}.") from None
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give a path in a folder with room.") from None
    output.note(f"Wrote trial {trial}'s checkpoint, of update {point.reached}, to {target}.")
