"""What the commands read: from the database and the state folder, whether or not a controller is running."""

import time
from collections.abc import Iterator
from pathlib import Path

from isosweep.checkpoint_store import checkpoint_path
from isosweep.protocol.operator_api import LogPiece, SweepHistory, SyncEntry, SyncManifest
from isosweep.protocol.records import SweepStatus, TrialCheckpoints, TrialRecord
from isosweep.storage.reader import Reader
from isosweep.storage.trial_logs import log_path, read_log


class Results:
    def __init__(self, reader: Reader, home: Path) -> None:
        self._reader, self._home = reader, home

    def status(self, sweep: str | None) -> SweepStatus:
        return self._reader.status(sweep)

    def trials(self, sweep: str | None) -> list[TrialRecord]:
        return [trial.record for trial in self._reader.trials(self._reader.sweep(sweep).id)]

    def log(self, sweep: str, trial: int, attempt: int, offset: int) -> LogPiece:
        return read_log(self._home, self._reader.trial(self._reader.sweep(sweep), trial), attempt, offset)

    def ledger(self, sweep: str | None) -> SyncManifest:
        stored = self._reader.sweep(sweep)
        entries = [
            SyncEntry(trial=trial.record, run_id=trial.run_id, cause=trial.cause)
            for trial in self._reader.trials(stored.id)
        ]
        quiet = time.time() - self._reader.last_ending(stored.id)
        return SyncManifest(
            sweep=stored.spec,
            key=stored.key,
            state=stored.state,
            wandb=stored.wandb,
            entries=entries,
            quiet_seconds=quiet,
        )

    def chronicle(self, sweep: str | None) -> SweepHistory:
        reader, stored = self._reader, self._reader.sweep(sweep)
        status, attempts = reader.status(stored.spec.name), reader.timeline(stored.id)
        return SweepHistory(
            sweep=stored.spec, status=status, trials=[*reader.trials(stored.id)], attempts=attempts, now=time.time()
        )

    def history(self, sweep: str, trial: int, attempt: int) -> Iterator[bytes]:
        path = log_path(self._home, self._reader.trial(self._reader.sweep(sweep), trial), "history", attempt)
        return _chunks(path) if path.exists() else iter(())

    def holdings(self, sweep: str, trial: int) -> TrialCheckpoints:
        stored = self._reader.sweep(sweep)
        return self._reader.trial(stored, trial).holdings(stored.spec)

    def checkpoint_file(self, sweep: str, trial: int, name: str) -> Path | None:
        found = self._reader.trial(self._reader.sweep(sweep), trial)
        return checkpoint_path(self._home, found, name)

    def checkpoint(self, sweep: str, trial: int, name: str) -> Iterator[bytes]:
        if (path := self.checkpoint_file(sweep, trial, name)) is None:
            raise FileNotFoundError(f"it is not in {self._home}")
        yield from _chunks(path)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**20), b"")
