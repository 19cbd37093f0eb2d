"""Runs `sweep train --output`: one trial that keeps its checkpoints in a folder, alone or as one rank of several."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from isosweep.agent import processes
from isosweep.agent.devices import DeviceLimits
from isosweep.analysis.formatting import format_duration
from isosweep.checkpoints.output_dir import OutputDir
from isosweep.checkpoints.saved import Saved
from isosweep.cli import local_trial, output
from isosweep.errors import SweepError
from isosweep.protocol.agent_api import Rollback
from isosweep.sweepfile.schema import Sweep
from isosweep.trial.messages import Job, StillRunning, StopRequest, TrialEnded
from isosweep.trial.placement import Placement, find_placement

_PROGRESS_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MAKE_ROOM = "The run keeps the checkpoints that it had. Once there is room, run the same command again."
_START_RANKS_AGAIN = "The run goes back to an earlier point. Run the same command on all ranks to go on from it."


def run(sweep: Sweep, limits: DeviceLimits, path: Path, as_json: bool) -> None:
    """Start the run in that folder, or go on with it. Only rank 0 writes there, and only it prints results."""
    placement = find_placement(os.environ)
    folder = OutputDir(path, sweep.for_trial(), sweep.sample(0))
    if placement is not None and placement.rank > 0:
        if not folder.is_complete:
            _run_other_rank(_make_job(sweep, limits, placement), folder)
        return
    if folder.is_complete:
        output.print_stderr(f"The run in {path} is already complete.")
    while not folder.is_complete:
        try:
            _run_rank_zero(_make_job(sweep, limits, placement), folder, as_json)
        except OSError as error:
            raise SweepError(f"Cannot write in {path}: {error.strerror}. {_MAKE_ROOM}") from None
    assert folder.run.result is not None
    local_trial.print_record(folder.run.result, sweep, as_json)
    if folder.final.exists():
        output.print_stderr(f"The final weights are in {path / folder.final.name}. {folder.run.weights or ''}".strip())
    else:
        output.print_warning("no weights were kept. A program must leave them in SWEEP_CHECKPOINT_DIR.")


def _make_job(sweep: Sweep, limits: DeviceLimits, placement: Placement | None) -> Job:
    if placement is not None and sweep.recipe is not None:
        limits = replace(limits, share=(placement.local_rank, placement.local_size), devices_per_trial=1)
    elif placement is not None:  # A script picks its own GPU by its local rank, so it must see them all.
        sweep = sweep.model_copy(
            update={"training": sweep.training.model_copy(update={"devices": placement.local_size})}
        )
    return replace(local_trial.make_job("train", sweep, limits), placement=placement, keeps_last_weights=True)


def _run_rank_zero(job: Job, folder: OutputDir, as_json: bool) -> None:
    """Make one attempt at the run, on rank 0. Return once the run is complete, or a failed audit has taken it back."""
    assert job.tracking is not None
    with folder.claimed() as work_dir:
        tracking = job.tracking.model_copy(update={"run_id": folder.run.run_id, "attempt": folder.run.attempts})
        job = _resuming(replace(job, tracking=tracking), folder, work_dir)
        if job.resume_from is not None:
            position = f"update {job.resumed_number}" if job.sweep.recipe else "its saved folder"
            output.print_stderr(f"Going on from {position}.")
        follower = _LongRunFollower(job, folder)
        try:
            with follower.stopping_on_signals():
                ending = follower.run()
        except KeyboardInterrupt:
            output.print_stderr("Stopped. Run the same command to go on from the latest checkpoint.")
            raise
        if isinstance(ending, TrialEnded) and ending.outcome.cause == "storage":
            raise SweepError(f"{ending.outcome.error} {_MAKE_ROOM}")
        if follower.record.state == "failed":
            local_trial.fail(follower.record, ending, job.sweep, as_json)
        if follower.rollback is None:
            folder.finish(follower.record)
        elif job.placement is not None:
            raise SweepError(_START_RANKS_AGAIN)


def _run_other_rank(job: Job, folder: OutputDir) -> None:
    with tempfile.TemporaryDirectory() as work_dir:
        follower = _LongRunFollower(_resuming(job, folder, Path(work_dir)), folder=None)
        with follower.stopping_on_signals():
            ending = follower.run()
    if follower.record.state == "failed":
        local_trial.fail(follower.record, ending, job.sweep, as_json=False)
    if follower.rollback is not None:
        raise SweepError(_START_RANKS_AGAIN)


def _resuming(job: Job, folder: OutputDir, work_dir: Path) -> Job:
    """Return the job with its own folder, and with the failed modes and latest checkpoint that this machine sees."""
    run = folder.run
    job = replace(job, checkpoints=work_dir, failed_modes=tuple(run.failed_modes), has_restarted=run.has_restarted)
    latest = folder.latest_checkpoint(work_dir / "start.ckpt", output.print_warning)
    if latest is None:
        return job
    file, number = latest
    mark = folder.run.audit_mark
    if mark is not None and mark.checkpoint >= number:
        mark = None
    return replace(job, resume_from=file, resumed_number=number, audit_mark=mark)


class _LongRunFollower(local_trial.Follower):
    """Runs a job, keeps its checkpoints and shows its progress. On a rank other than 0, `folder` is None."""

    def __init__(self, job: Job, folder: OutputDir | None) -> None:
        super().__init__(job, is_quiet=folder is None)
        self._folder = folder
        if folder is not None:
            self.record = self.record.model_copy(update=folder.run.facts)
        self._is_stopping = False
        self._has_asked_to_stop = False
        self._first_seen: tuple[float, int] | None = None
        """The time and the number of updates when this attempt first said how far it had got."""
        self._printed_at = time.monotonic()

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Have the first Ctrl-C or SIGTERM save a checkpoint and stop. A second Ctrl-C stops at once."""

        def on_signal(number: int, frame: object) -> None:
            if self._is_stopping and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._is_stopping = True

        previous = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_message(self, message: object, trial: processes.TrialProcesses) -> None:
        super().on_message(message, trial)
        if isinstance(message, Saved) and self._folder is not None:
            self._keep(self._folder, message)
        elif isinstance(message, Saved):
            message.file.unlink()
        elif isinstance(message, StillRunning):
            self._show_progress(message.updates)
        if self._is_stopping and self._first_seen is None:
            raise KeyboardInterrupt  # There is nothing new to save, and it may be waiting for ranks that never come.
        if self._is_stopping and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            trial.request_stop(StopRequest.PREEMPT)
            self.show("Saving a checkpoint before stopping. Ctrl-C again stops at once.")

    def _keep(self, folder: OutputDir, saved: Saved) -> None:
        """Store a checkpoint. Training goes on without one that the disk refuses, unless its weights are a result."""
        try:
            folder.remember(self.record.lasting_fields)
            folder.keep(saved)
        except OSError as error:
            if saved.is_result or not saved.resumable:
                raise
            saved.file.unlink(missing_ok=True)
            output.print_warning(f"a checkpoint was not kept ({error.strerror}), and training goes on.")

    def on_rollback(self, rollback: Rollback) -> None:
        super().on_rollback(rollback)
        if self._folder is not None:
            self._folder.roll_back(rollback)
        if self._is_stopping:
            raise KeyboardInterrupt

    def _show_progress(self, updates: int) -> None:
        now = time.monotonic()
        self._first_seen = self._first_seen or (now, updates)
        started_at, first_updates = self._first_seen
        sweep = self.job.sweep
        if sweep.recipe is None or updates == first_updates or now - self._printed_at < _PROGRESS_SECONDS:
            return
        self._printed_at = now
        total = sweep.updates_of(self.job.params)
        if total is None:
            self.show(f"update {updates}")
            return
        seconds_left = (total - updates) * (now - started_at) / (updates - first_updates)
        self.show(f"update {updates}/{total} ({updates / total:.0%}), about {format_duration(seconds_left)} left")
