"""Gives commands a sweep's results from the database and the state folder, whether or not a controller is running."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from isosweep.checkpoints.store import FolderStore, read_chunks
from isosweep.protocol.curves import MetricCurves
from isosweep.protocol.operator_api import LogPiece, SweepHistory, SyncEntry, SyncManifest
from isosweep.protocol.records import SweepStatus, SweepSummary, TrialCheckpoints, TrialRecord
from isosweep.storage.reader import Reader
from isosweep.storage.sweep_files import own_paths, shared_paths, size_on_disk
from isosweep.storage.tables import StoredSweep, StoredTrial
from isosweep.storage.trial_logs import log_path, read_log


class Results:
    """Answers the same questions as `OperatorClient` does, from the stored data. Some methods are routes too.

    Where a sweep's name may be None, that means the one launched last. An unknown sweep or trial raises `InputError`.
    """

    def __init__(self, reader: Reader, state_dir: Path) -> None:
        self._reader = reader
        self._state_dir = state_dir

    def status(self, sweep: str | None = None) -> SweepStatus:
        """Return the sweep's state, its counts of trials and its best trial."""
        return self._reader.status(sweep)

    def sweeps(self) -> list[SweepSummary]:
        """Return every sweep with its size on disk, the oldest first."""
        return [self._summary(stored) for stored in self._reader.all_sweeps()]

    def _summary(self, stored: StoredSweep) -> SweepSummary:
        """Return a sweep's status with its size on disk."""
        paths = own_paths(self._state_dir, stored, self._reader.trial_rows(stored.id))
        paths += shared_paths(self._state_dir, stored.archives or ())
        status = self._reader.status(stored.spec.name)
        return SweepSummary(**dict(status), created_at=stored.created_at, bytes=size_on_disk(paths))

    def trials(self, sweep: str | None = None) -> list[TrialRecord]:
        """Return the sweep's trials in order."""
        stored = self._reader.sweep(sweep)
        return [trial.record for trial in self._reader.trial_rows(stored.id)]

    def log(self, sweep: str, trial: int, attempt: int, offset: int) -> LogPiece:
        """Return the piece of the trial's output that starts at this byte of this attempt."""
        return read_log(self._state_dir, self._read_trial(sweep, trial), attempt, offset)

    def sync_manifest(self, sweep: str | None = None) -> SyncManifest:
        """Return what W&B should have of the sweep, for `sweep sync` to compare."""
        stored = self._reader.sweep(sweep)
        entries = [
            SyncEntry(trial=trial.record, run_id=trial.run_id, cause=trial.cause)
            for trial in self._reader.trial_rows(stored.id)
        ]
        quiet_seconds = time.time() - self._reader.last_attempt_end(stored.id)
        return SyncManifest(
            sweep=stored.spec,
            key=stored.key,
            state=stored.state,
            wandb=stored.wandb,
            entries=entries,
            quiet_seconds=quiet_seconds,
        )

    def sweep_history(self, sweep: str | None = None) -> SweepHistory:
        """Return all that a report needs: the sweep, its trials with their curves, and their attempts."""
        stored = self._reader.sweep(sweep)
        status = self._reader.status(stored.spec.name)
        attempts = self._reader.attempt_records(stored.id)
        trials = self._reader.trials(stored.id)
        return SweepHistory(sweep=stored.spec, status=status, trials=list(trials), attempts=attempts, now=time.time())

    def metric_curves(self, sweep: str, trials: Sequence[int]) -> MetricCurves:
        """Return the curves of all that those trials have logged, apart from the sweep's own metric."""
        curves = self._reader.metric_curves(self._reader.sweep(sweep).id, trials)
        return MetricCurves.model_validate({"curves": curves})

    def wandb_history(self, sweep: str, trial: int, attempt: int) -> Iterator[bytes]:
        """Return the chunks of what an attempt recorded for W&B, or no chunks if it recorded nothing."""
        path = log_path(self._state_dir, self._read_trial(sweep, trial), "history", attempt)
        return _read_file(path) if path.exists() else iter(())

    def trial_checkpoints(self, sweep: str, trial: int) -> TrialCheckpoints:
        """Return the trial's checkpoints, with the place where they are kept."""
        stored = self._reader.sweep(sweep)
        return self._reader.trial(stored, trial).locate_checkpoints(stored.spec)

    def checkpoint_file(self, sweep: str, trial: int, name: str) -> Path | None:
        """Return the path of the trial's checkpoint of that name, or None if the state folder has no such file."""
        return find_checkpoint_file(FolderStore(self._state_dir), self._read_trial(sweep, trial), name)

    def checkpoint(self, sweep: str, trial: int, name: str) -> Iterator[bytes]:
        """Yield the bytes of the trial's checkpoint of that name. Raises `FileNotFoundError` if there is none."""
        path = self.checkpoint_file(sweep, trial, name)
        if path is None:
            raise FileNotFoundError(f"it is not in {self._state_dir}")
        yield from _read_file(path)

    def _read_trial(self, sweep: str, number: int) -> StoredTrial:
        return self._reader.trial(self._reader.sweep(sweep), number)


def find_checkpoint_file(store: FolderStore, trial: StoredTrial, name: str) -> Path | None:
    """Return the path of a checkpoint, or None unless the trial's record lists that name and the file exists.

    The name comes from a request, so it is only compared, and never becomes part of a path.
    """
    for checkpoint in trial.checkpoints:
        if checkpoint.name == name:
            path = store.path(trial.run_id, checkpoint)
            return path if path.is_file() else None
    return None


def _read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from read_chunks(file)
