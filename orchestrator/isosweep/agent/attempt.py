"""Runs one lease of a trial, from downloading its checkpoint to reporting its outcome."""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from isosweep import host
from isosweep.agent import processes
from isosweep.agent.context import CHECK_SECONDS, REMINDER_SECONDS, UNREACHABLE_SECONDS, Context, Stopped
from isosweep.agent.self_test import assign_blame, may_be_agents_fault
from isosweep.agent.uploader import CheckpointUpload, Uploader
from isosweep.agent.watchdog import HAND_BACK_SECONDS, Watchdog
from isosweep.checkpoints.remote import (
    FsspecStore,
    MisconfiguredStoreError,
    check_url,
    delete_unlisted_at_urls,
    open_store,
)
from isosweep.checkpoints.saved import Saved
from isosweep.checkpoints.store import CorruptCheckpointError, StoreError
from isosweep.client.errors import LeaseLost, Unreachable
from isosweep.code import comparison
from isosweep.code.code_copy import CodeCopy
from isosweep.code.python_check import PythonCheck
from isosweep.protocol.agent_api import Assignment, DataFingerprint, Outcome, Progress, PruneDecision, Receipt, Report
from isosweep.protocol.records import LOG_TAIL, Checkpoint, TrialRecord
from isosweep.settings import redacted
from isosweep.tracking import history
from isosweep.trial.messages import Job, Resources, StillRunning, StopRequest, TrialEnded

_PRUNE_DECISION_SECONDS = 10
"""How long a trial waits to learn whether it is pruned. After that it trains on, and is told later."""
_STORE_OUTAGE_SECONDS = 60
"""How long a trial's start waits for a checkpoint URL that fails."""
_MAX_ATTEMPTS_WITHOUT_FOLDER = 2
"""How many attempts may fail to see a trial's folder at its URL before the folder is taken to have been deleted."""
_NO_ROOM_BYTES = 2**16
_RELEASED = Outcome(state="released")


class Attempt:
    """Runs a leased trial in processes of its own, and relays what passes between them and the controller."""

    def __init__(
        self, context: Context, assignment: Assignment, code: CodeCopy | None = None, python: PythonCheck | None = None
    ) -> None:
        self._context = context
        self._code = code
        self._python = python or PythonCheck()
        self._assignment = assignment
        self._folder = context.work_dir / f"{assignment.checkpoints.folder}-{assignment.attempt}"
        self._uploader = Uploader(context, assignment, self._folder / "output.log")
        self._log = self._uploader.log
        self._stopping_since: float | None = None

    def run(self, acquire_devices: Callable[[], Resources | None]) -> Receipt:
        """Run the trial, report how it ended, and return the controller's receipt.

        `acquire_devices` is called until it returns devices, and should wait a moment for them each time. Raises
        `LeaseLost` once the controller has ended the lease. Raises `Stopped` if the agent is stopping and no outcome
        was delivered, and the caller must then call `release`.
        """
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            stack.enter_context(self._uploader)
            while (resources := acquire_devices()) is None:
                self._raise_if_interrupted()
            try:
                job = self._prepare_job(resources)
                ranks = stack.enter_context(processes.started(job, self._log.file))
            except (OSError, StoreError) as error:
                return self._finish(Outcome(state="failed", cause="agent", error=f"It cannot start trials: {error}"))
            return self._run_job(job, ranks)

    def release(self) -> None:
        """Give the trial back to the controller. If that cannot be reached, the lease expires instead."""
        with suppress(Unreachable, LeaseLost):
            self._context.client.finish(self._assignment.token, _RELEASED)
            self._context.echo(f"trial {self._assignment.number} was handed back")

    def _prepare_job(self, resources: Resources) -> Job:
        """Download what the trial resumes from, announce its start, and return the job for its processes."""
        context = self._context
        assignment = self._assignment
        self._folder.mkdir()
        start_file = self._folder / "start.ckpt"
        checkpoint = download_checkpoint(
            context, assignment, start_file, self._raise_if_interrupted, self._uploader.warn
        )
        if assignment.attempt > 1 and assignment.tracking.sweep_id is not None:
            self._download_previous_history()
        if context.preloaded.refresh_libraries():
            context.echo("A library has changed on disk, and was loaded again.")
        self._uploader.queue_message(Progress(code_version=self._code_version(), packages=self._python.packages))
        commit = self._code.manifest.commit if self._code else host.git_commit()
        job = Job(
            action="train",
            sweep=assignment.sweep,
            number=assignment.number,
            params=assignment.params,
            resources=resources,
            folder=context.settings.home,
            tracking=assignment.tracking.model_copy(update={"commit": commit}),
            agent=context.info.name,
            checkpoints=self._folder,
            require_exact=assignment.require_exact,
            failed_modes=tuple(assignment.failed_modes),
            has_restarted=assignment.has_restarted,
            logs_own_metric=assignment.logs_own_metric,
            code=self._code,
            imports=self._python.imports,
        )
        self._announce_start(job, checkpoint)
        if checkpoint is None:
            return job
        return replace(job, resume_from=start_file, resumed_number=checkpoint.updates, audit_mark=checkpoint.audit_mark)

    def _code_version(self) -> str | None:
        """Return the version of the code that is on this machine, which may have been allowed to differ."""
        source = self._assignment.source
        if source is None:
            return comparison.version(comparison.digests(self._assignment.sweep) or {})
        folder = self._code.working_dir if self._code else None
        return comparison.version(comparison.local_digests(source.code, folder), source.archive)

    def _download_previous_history(self) -> None:
        """Download the previous attempt's last W&B rows. It is tried only once, since `sweep sync` can add them."""
        with suppress(Unreachable):
            chunks = self._context.client.previous_history(self._assignment.token)
            (self._folder / history.PREVIOUS_FILE).write_bytes(b"".join(chunks))

    def _announce_start(self, job: Job, checkpoint: Checkpoint | None) -> None:
        """Say that the trial starts or resumes, with those of its parameters that vary in the sweep."""
        if checkpoint is None:
            started = "started"
        elif job.counts_updates:
            started = f"resumed from update {checkpoint.reached}"
        else:
            started = "started with its saved folder"
        trial = TrialRecord(number=job.number, state="running", params=job.params)
        self._context.echo(trial.with_varied_settings(f"trial {job.number} of {job.sweep.name} {started}", job.sweep))
        line = f"attempt {self._assignment.attempt} {started} on {job.agent}"
        self._log.add(trial.with_varied_settings(line, job.sweep))

    def _run_job(self, job: Job, ranks: processes.TrialProcesses) -> Receipt:
        """See the started job through to its end, and report its outcome."""
        watchdog = Watchdog(self._assignment, ranks, self._log.file)
        ended = self._relay_messages(job, ranks, watchdog)
        if ended.outcome.state == "failed" and ended.outcome.cause != "storage" and self._is_disk_full(ended):
            error = f"The disk of its agent is full. {ended.outcome.error}"
            ended = replace(ended, outcome=Outcome(state="failed", cause="storage", error=error, is_agents_disk=True))
        if may_be_agents_fault(job, ended, watchdog.has_trained, self._uploader.trial_seconds):
            _shut_down(ranks, ended, record=None)
            self._uploader.wait_for_reports(give_up=self._has_waited_too_long)
            outcome = assign_blame(
                self._context, self._assignment, job, ended, watchdog.has_trained, self._raise_if_interrupted
            )
            return self._finish(outcome)
        if not ended.is_asking:
            ranks.kill()
        memory_fields = {
            "had_free_memory": job.resources.has_free_memory,
            "memory_was_taken": job.resources.has_taken_memory or ended.outcome.memory_was_taken,
            "memory": job.resources.memory if self._context.info.cards else None,
        }
        receipt = self._finish(ended.outcome.model_copy(update=memory_fields))
        _shut_down(ranks, ended, receipt.trial if receipt.trial.has_ended else None)
        return receipt

    def _is_disk_full(self, ended: TrialEnded) -> bool:
        """Return whether a failure is for want of room. The trial may have had none in which to tell its error."""
        has_no_room = shutil.disk_usage(self._folder).free < _NO_ROOM_BYTES
        return ended.is_disk_full or (has_no_room and ended.outcome.cause != "diverged")

    def _relay_messages(self, job: Job, ranks: processes.TrialProcesses, watchdog: Watchdog) -> TrialEnded:
        """Handle the trial's messages and pass it any stop request, until it ends or must be ended."""
        uploader = self._uploader
        started_at = time.monotonic() - self._assignment.seconds  # The time of earlier attempts counts too.
        sent_request: StopRequest | None = None
        while True:
            message = ranks.receive(CHECK_SECONDS)
            if isinstance(message, TrialEnded):
                break
            uploader.trial_seconds = time.monotonic() - started_at
            uploader.raise_if_ended()
            watchdog.observe(message)
            self._handle_message(job, message, ranks)
            request = self._stop_request()
            if request is not None and request != sent_request:
                ranks.request_stop(request)
                sent_request = request
                if request is StopRequest.PREEMPT:
                    self._context.echo(f"trial {self._assignment.number} was asked to stop")
            if message is None:
                waited = self._seconds_stopping()
                if waited and not watchdog.is_worth_waiting_for(waited):
                    return TrialEnded(_RELEASED, is_asking=False)
            if failure := watchdog.find_failure(uploader.trial_seconds):
                return TrialEnded(failure, is_asking=False)
        if self._seconds_stopping() and message.outcome.cause in ("killed", "crashed"):
            return TrialEnded(_RELEASED, message.is_asking)
        return message

    def _stop_request(self) -> StopRequest | None:
        """Return how the trial should stop, or None if it should train on."""
        if self._uploader.pruned_at is not None:
            return StopRequest.PRUNE
        if self._seconds_stopping():
            return StopRequest.PREEMPT
        if self._uploader.should_pause:
            return StopRequest.PAUSE
        return None

    def _handle_message(self, job: Job, message: Any, ranks: processes.TrialProcesses) -> None:
        context = self._context
        if isinstance(message, StillRunning):
            self._uploader.updates = message.updates
        elif isinstance(message, DataFingerprint):
            ranks.reply(
                context.retry_until_reachable(
                    partial(context.client.check_data_fingerprint, self._assignment.token, message)
                )
            )
        elif isinstance(message, Saved):
            self._uploader.queue_checkpoint(CheckpointUpload(context, self._assignment, message))
        elif isinstance(message, Progress) and message.note:
            self._uploader.warn(message.note)
        elif isinstance(message, Progress):
            if message.plan:
                context.echo(f"trial {self._assignment.number}: {message.plan}")
                if job.sweep.recipe is not None:  # A program prints its own.
                    self._log.add(message.plan)
            self._uploader.queue_message(message)
        elif isinstance(message, Report):
            ranks.reply(self._report(job, message))

    def _report(self, job: Job, report: Report) -> PruneDecision:
        """Queue a report for the controller, and return whether the trial is known to be pruned or is to pause."""
        uploader = self._uploader
        sweep = job.sweep
        if job.counts_updates:
            self._log.add(f"update {report.updates}: {sweep.objective.name} {report.value:.6g}")
        uploader.updates = report.updates
        deadline = time.monotonic()
        # A program may log at every step, so it waits for the decision only if it can be stopped.
        if job.counts_updates or sweep.early_terminate or sweep.pruner or sweep.method == "freeze_thaw":
            deadline += _PRUNE_DECISION_SECONDS

        def give_up() -> bool:
            return uploader.is_controller_unreachable or self._seconds_stopping() > 0 or time.monotonic() >= deadline

        uploader.queue_message(report)
        uploader.wait_for_reports(give_up)
        return PruneDecision(prune=uploader.pruned_at is not None, pause=uploader.should_pause)

    def _finish(self, outcome: Outcome) -> Receipt:
        """Deliver all that is still queued and then the outcome, and return the controller's receipt."""
        context = self._context
        uploader = self._uploader
        sweep = self._assignment.sweep
        if outcome.error is not None:
            tail = self._log.tail()
            self._log.add(outcome.error)
            error = redacted(outcome.error)
            if tail:
                error += LOG_TAIL + tail
            outcome = outcome.model_copy(update={"error": error})
        if not uploader.drain(give_up=self._has_waited_too_long):
            raise Stopped
        pruned_at = uploader.pruned_at  # The trial may have trained on while the controller was unreachable.
        reports_kept = math.inf if outcome.rollback is None else outcome.rollback.reports_kept(sweep)
        if pruned_at is not None and pruned_at.step < reports_kept:
            outcome = Outcome(state="pruned", value=pruned_at.so_far, updates=pruned_at.updates)
        elif uploader.why_not_stored is not None and outcome.state in ("complete", "paused"):
            error = f"Its weights could not be stored. {uploader.why_not_stored}"
            outcome = Outcome(state="failed", cause="storage", error=redacted(error))
        outcome = outcome.model_copy(update={"seconds": uploader.trial_seconds})
        receipt = context.retry_until_reachable(partial(context.client.finish, self._assignment.token, outcome))
        context.echo(receipt.trial.summary(sweep.objective.name))
        if outcome.cause == "agent":
            context.echo(f"This agent is benched from {sweep.name}. Mend that, and start it again.")
        delete_unlisted_at_urls(receipt.folders_to_clean)
        return receipt

    def _raise_if_interrupted(self) -> None:
        """Raise `LeaseLost` if the lease has ended, or `Stopped` if the agent is stopping."""
        self._uploader.raise_if_ended()
        if self._context.stopping.is_set():
            raise Stopped

    def _seconds_stopping(self) -> float:
        """Return the seconds since the agent was told to stop: 0 if it was not, and infinity if it was told twice."""
        if not self._context.stopping.is_set():
            return 0
        if self._stopping_since is None:
            self._stopping_since = time.monotonic() - 1e-3  # This keeps even the first result above 0.
        if self._context.hurrying.is_set():
            return math.inf
        return time.monotonic() - self._stopping_since

    def _has_waited_too_long(self) -> bool:
        """Return whether a stopping agent should give up on what it has yet to deliver."""
        limit = UNREACHABLE_SECONDS if self._uploader.is_controller_unreachable else HAND_BACK_SECONDS
        return self._seconds_stopping() > limit


def download_checkpoint(
    context: Context, assignment: Assignment, target: Path, check: Callable[[], None], warn: Callable[[str], None]
) -> Checkpoint | None:
    """Download the latest intact checkpoint that the trial can resume from, and return it, or None if there is none.

    `check` is called meanwhile, and may raise to cancel. Raises `StoreError` if this agent cannot use the sweep's
    checkpoint URL, so that it finds that out before it trains.
    """
    deadline = time.monotonic() + _STORE_OUTAGE_SECONDS
    while True:
        try:
            _check_access_to_url(context, assignment)
            return _download_latest(context, assignment, target, check, warn)
        except StoreError as error:
            if isinstance(error, MisconfiguredStoreError) or time.monotonic() > deadline:
                raise
            context.echo_once(f"{error} Trying again.", again_after=REMINDER_SECONDS)
        context.stopping.wait(1)
        check()


def _check_access_to_url(context: Context, assignment: Assignment) -> None:
    """Raise `StoreError` if the sweep has a checkpoint URL that cannot be written, or that lacks the trial's folder."""
    stored = assignment.checkpoints
    if stored.url is None:
        return
    if stored.url not in context.checked_urls:
        check_url(stored.url)
        context.checked_urls.add(stored.url)
    if not stored.checkpoints:
        return
    attempts_since_saving = assignment.attempt - max(checkpoint.attempt for checkpoint in stored.checkpoints)
    if attempts_since_saving <= _MAX_ATTEMPTS_WITHOUT_FOLDER and not FsspecStore(stored.url).has_folder(stored.folder):
        raise MisconfiguredStoreError(
            f"the trial's checkpoints are not in {stored.url}, as seen from here. Is it mounted?"
        )


def _download_latest(
    context: Context, assignment: Assignment, target: Path, check: Callable[[], None], warn: Callable[[str], None]
) -> Checkpoint | None:
    """Try the resumable checkpoints from the newest to the oldest, and return the first that arrives intact."""
    stored = assignment.checkpoints
    store = open_store(stored.url, download=partial(context.client.checkpoint, assignment.token))
    resumable = [checkpoint for checkpoint in stored.checkpoints if checkpoint.resumable]
    for checkpoint in reversed(resumable):
        try:
            context.retry_until_reachable(partial(store.download, stored.folder, checkpoint, target, on_chunk=check))
        except CorruptCheckpointError as error:
            warn(f"Warning: trial {assignment.number}: {error} It goes on from an earlier point.")
        else:
            return checkpoint
    return None


def _shut_down(ranks: processes.TrialProcesses, ended: TrialEnded, record: TrialRecord | None) -> None:
    """Let the trial close its W&B run, and then kill whatever is left of it. `record` is None unless it has ended."""
    if ended.is_asking:
        ranks.reply(record)
        ranks.let_finish()
    ranks.kill()
