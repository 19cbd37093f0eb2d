"""`sweep status`, `trials` and `best`: from the controller at SWEEP_URL, or else from this machine's database."""

from isosweep.cli import output
from isosweep.client import Client
from isosweep.errors import InputError, SweepError
from isosweep.home import Home
from isosweep.protocol import SweepStatus, TrialRecord
from isosweep.store.database import database_file
from isosweep.store.store import Store


class _Stored:
    def __init__(self, store: Store) -> None:
        self.status = store.status
        self._store = store

    def trials(self, sweep: str | None) -> list[TrialRecord]:
        return self._store.trials(self._store.sweep(sweep).id)


def _source(database: str | None) -> Client | _Stored:
    home = Home.load()
    if home.url and database is None:
        return Client(home)
    latest = home.address()
    file = database_file(database or (latest.database if latest else home.default_database))
    if not file.exists():
        raise InputError(f"There are no sweeps yet ({file} does not exist). Start one with `sweep launch FILE`.")
    return _Stored(Store(str(file)))


def status(sweep: str | None, database: str | None, as_json: bool) -> None:
    found = _source(database).status(sweep)
    if as_json:
        output.print_json(found.model_dump(mode="json"))
    else:
        show_status(found)
        if found.error:
            output.say(found.error)


def show_status(found: SweepStatus) -> None:
    output.say(output.tally(found))
    if found.wandb_url:
        output.say(f"W&B: {found.wandb_url}")
    if found.best:
        output.say(output.describe(found.best, found.metric, f"Best trial {found.best.number}"))


def trials(sweep: str | None, database: str | None, as_json: bool) -> None:
    source = _source(database)
    found = source.status(sweep)
    records = source.trials(found.name)
    if as_json:
        output.print_json([record.model_dump(mode="json") for record in records])
        return
    first = records[0].params if records else {}
    varied = [name for name in first if any(record.params[name] != first[name] for record in records)] or list(first)
    rows = (
        [t.number, t.state, t.value, *map(t.params.get, varied), t.sampler, t.accumulation_steps, t.updates, t.agent]
        for t in records
    )
    output.console.print(
        output.table(["trial", "state", found.metric, *varied, "sampler", "N", "updates", "agent"], rows)
    )
    for record in records:
        if record.error:
            output.say(record.summary(found.metric))


def best(sweep: str | None, database: str | None, as_json: bool) -> None:
    found = _source(database).status(sweep)
    if found.best is None:
        raise SweepError(f"No trial is complete. {output.tally(found)}")
    if as_json:
        output.print_json(found.best.model_dump(mode="json"))
    else:
        output.say(output.describe(found.best, found.metric, f"Best trial {found.best.number} of {found.name}"))
