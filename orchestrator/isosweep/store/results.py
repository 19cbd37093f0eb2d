"""What the commands read: from the database and the state folder, whether or not a controller is running."""

from collections.abc import Iterator
from pathlib import Path

from isosweep.protocol.operators import LogPiece
from isosweep.protocol.records import Holdings, SweepStatus, TrialRecord
from isosweep.store.archive import checkpoint_path, read_log
from isosweep.store.reader import Reader


class Results:
    def __init__(self, reader: Reader, home: Path) -> None:
        self._reader, self._home = reader, home

    def status(self, sweep: str | None) -> SweepStatus:
        return self._reader.status(sweep)

    def trials(self, sweep: str | None) -> list[TrialRecord]:
        return [trial.record for trial in self._reader.trials(self._reader.sweep(sweep).id)]

    def log(self, sweep: str, trial: int, attempt: int, offset: int) -> LogPiece:
        return read_log(self._home, self._reader.trial(self._reader.sweep(sweep), trial), attempt, offset)

    def holdings(self, sweep: str, trial: int) -> Holdings:
        stored = self._reader.sweep(sweep)
        return self._reader.trial(stored, trial).holdings(stored.spec)

    def checkpoint_file(self, sweep: str, trial: int, name: str) -> Path | None:
        found = self._reader.trial(self._reader.sweep(sweep), trial)
        return checkpoint_path(self._home, found, name)

    def checkpoint(self, sweep: str, trial: int, name: str) -> Iterator[bytes]:
        if (path := self.checkpoint_file(sweep, trial, name)) is None:
            raise FileNotFoundError(f"it is not in {self._home}")
        with path.open("rb") as file:
            yield from iter(lambda: file.read(2**20), b"")
