"""One lease, from fetching the trial's checkpoint to the controller's receipt."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from isosweep import host
from isosweep.agent import checkpoints, processes
from isosweep.agent.context import AWAY_SECONDS, CHECK_SECONDS, Context, Stopped
from isosweep.agent.log_buffer import LogBuffer
from isosweep.agent.uploader import Uploader
from isosweep.agent.watchdog import HAND_BACK_SECONDS, Watchdog
from isosweep.client.connection import LeaseLost, Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Assignment, DataFingerprint, Outcome, Progress, PruneDecision, Receipt, Report
from isosweep.protocol.records import LOG_TAIL, TrialRecord
from isosweep.remote_checkpoints import StoreError
from isosweep.settings import redacted
from isosweep.tracking import history
from isosweep.trial.messages import Job, Resources, Saved, StillRunning, StopRequest, TaskResult, TrialEnded

_VERDICT_SECONDS = 10
"""How long a trial waits to hear whether it is pruned. After that it trains on, and is told later."""
_RELEASED = Outcome(state="released")


class Attempt:
    def __init__(self, context: Context, assignment: Assignment) -> None:
        self._context, self._assignment = context, assignment
        self._folder = context.scratch / f"{assignment.holdings.folder}-{assignment.attempt}"
        self._courier = Uploader(context, assignment, self._folder / "output.log")
        self._logbook = self._courier.logbook
        self._stopping_since: float | None = None

    def run(self, take: Callable[[], Resources | None]) -> Receipt:
        """`take` waits a moment for devices. Raises `LeaseLost`, or `Stopped` if the trial is still to hand back."""
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            stack.enter_context(self._courier)
            while (resources := take()) is None:
                self._check()
            try:
                job = self._prepare(resources)
                ranks = stack.enter_context(processes.started(job, self._logbook.file))
            except (OSError, StoreError) as error:
                return self._finish(Outcome(state="failed", cause="agent", error=f"It cannot start trials: {error}"))
            watchdog = Watchdog(self._assignment, ranks, self._logbook.file)
            ending = self._follow(ranks, watchdog)
            is_asking = ending.is_asking
            if self._may_be_our_fault(ending, watchdog):
                _dismiss(ranks, is_asking, None)
                may_pass = watchdog.has_trained or ending.blames_machine or job.resume_from is not None
                return self._finish(self._cross_examined(ending.outcome, job, may_pass))
            if not is_asking:
                ranks.kill()
            receipt = self._finish(ending.outcome.model_copy(update={"had_free_memory": resources.has_free_memory}))
            _dismiss(ranks, is_asking, receipt.trial if receipt.trial.has_ended else None)
            return receipt

    def hand_back(self) -> None:
        """If the controller does not hear it, the lease runs out instead."""
        with suppress(Unreachable, LeaseLost):
            self._context.client.finish(self._assignment.token, _RELEASED)
            self._context.say(f"trial {self._assignment.number} was handed back")

    def _check(self) -> None:
        self._courier.check()
        if self._context.stopping.is_set():
            raise Stopped

    def _prepare(self, resources: Resources) -> Job:
        context, given, saved = self._context, self._assignment, self._folder / "start.ckpt"
        self._folder.mkdir()
        point = checkpoints.fetch(context, given, saved, self._check, self._courier.warn)
        if given.attempt > 1 and given.tracking.sweep_id is not None:
            self._fetch_previous_history()
        if context.preloaded.refresh_libraries():
            context.say("A library has changed on disk, and was loaded again.")
        again = (
            f"resumed from update {point and point.reached}"
            if given.sweep.recipe
            else "started again from its saved folder"
        )
        how = "started" if point is None else again
        settings = TrialRecord(number=given.number, state="running", params=given.params).settings
        context.say(f"trial {given.number} of {given.sweep.name} {how}: {settings}")
        self._logbook.add(f"attempt {given.attempt} {how} on {context.info.name}: {settings}")
        tracking = given.tracking.model_copy(update={"commit": host.git_commit()})
        job = Job("train", given.sweep, given.number, given.params, resources, context.home.home, tracking)
        job = replace(job, agent=context.info.name, checkpoints=self._folder)
        return job if point is None else replace(job, resume_from=saved, resumed_number=point.updates)

    def _fetch_previous_history(self) -> None:
        """Without it the run lacks some rows until `sweep sync`, so a failure is not worth waiting for."""
        with suppress(Unreachable, InputError):  # an older controller has no such route
            chunks = self._context.client.previous_history(self._assignment.token)
            (self._folder / history.PREVIOUS_FILE).write_bytes(b"".join(chunks))

    def _follow(self, ranks: processes.TrialProcesses, watchdog: Watchdog) -> TrialEnded:
        courier, given, origin = self._courier, None, time.monotonic() - self._assignment.seconds
        while not isinstance(message := ranks.receive(CHECK_SECONDS), TrialEnded):
            courier.seconds = time.monotonic() - origin
            courier.check()
            watchdog.hear(message)
            self._pass_on(message, ranks)
            order = StopRequest.PRUNE if courier.pruned_at else StopRequest.PREEMPT if self._stopping_for() else None
            if order is not None and order != given:
                ranks.order(given := order)
            if message is None and (waited := self._stopping_for()) and not watchdog.is_worth_waiting_for(waited):
                return TrialEnded(_RELEASED, is_asking=False)
            if outcome := watchdog.verdict(courier.seconds):
                return TrialEnded(outcome, is_asking=False)
        if self._stopping_for() and message.outcome.cause in ("killed", "crashed"):
            return TrialEnded(_RELEASED, message.is_asking)
        return message

    def _pass_on(self, message: Any, ranks: processes.TrialProcesses) -> None:
        courier, number = self._courier, self._assignment.number
        if isinstance(message, StillRunning):
            courier.updates = message.updates
        elif isinstance(message, DataFingerprint):
            ranks.reply(self._context.patiently(lambda: self._context.client.attest(self._assignment.token, message)))
        elif isinstance(message, Saved):
            courier.post_checkpoint(checkpoints.CheckpointUpload(self._context, self._assignment, message))
        elif isinstance(message, Progress) and message.note:
            courier.warn(message.note)
        elif isinstance(message, Progress):
            self._context.say(f"trial {number}: {message.plan}")
            self._logbook.add(f"{message.plan}")
            courier.post(message)
        elif isinstance(message, Report):
            sweep = self._assignment.sweep
            if sweep.recipe is not None:
                self._logbook.add(f"update {message.updates}: {sweep.objective.name} {message.value:.6g}")
            courier.updates = message.updates
            waits = sweep.recipe or sweep.early_terminate or sweep.pruner  # a program may log at every step
            deadline = time.monotonic() + _VERDICT_SECONDS * bool(waits)
            courier.post(message)
            courier.wait_for_reports(
                lambda: bool(courier.away_since or self._stopping_for() or time.monotonic() >= deadline)
            )
            ranks.reply(PruneDecision(prune=courier.pruned_at is not None))

    def _may_be_our_fault(self, ending: TrialEnded, watchdog: Watchdog) -> bool:
        if self._assignment.sweep.recipe is None:  # for a program, the controller asks another agent instead
            return False
        is_unexplained = ending.outcome.state == "failed" and ending.outcome.cause in ("error", "crashed")
        has_run_out = self._courier.seconds > (self._assignment.sweep.limits.trial_time or float("inf"))
        return is_unexplained and not has_run_out and (ending.blames_machine or not watchdog.has_trained)

    def _cross_examined(self, failed: Outcome, job: Job, may_pass: bool) -> Outcome:
        """Try the parameters of a trial that is known to train. If those fail here too, this agent is at fault.

        If they do not, the trial is, and it gets one more attempt if its fault `may_pass`.
        """
        self._courier.wait_for_reports(self._is_out_of_patience)
        control = self._context.patiently(lambda: self._context.client.control(self._assignment.token))
        if control.params is None:
            return failed.model_copy(update={"cause": "unproven"})
        rehearsal = replace(
            job, params=control.params, action="rehearse with validation" if control.has_validated else "rehearse"
        )
        output = LogBuffer(log := self._folder / "rehearsal.log", self._context.client, self._assignment.token)
        with processes.started(rehearsal, log) as ranks:
            watchdog, verdict = Watchdog(self._assignment, ranks, log), None
            while verdict is None and not isinstance(message := ranks.receive(CHECK_SECONDS), TaskResult):
                self._check()
                output.trim()
                watchdog.hear(message)
                verdict = message.outcome if isinstance(message, TrialEnded) else watchdog.verdict(0)
        if verdict is not None and verdict.cause in ("error", "crashed"):
            return failed.model_copy(update={"cause": "agent"})
        return failed.model_copy(update={"cause": "crashed"} if may_pass else {})

    def _finish(self, outcome: Outcome) -> Receipt:
        context, courier = self._context, self._courier
        if outcome.error is not None:
            tail = self._logbook.tail()
            self._logbook.add(outcome.error)
            outcome = outcome.model_copy(update={"error": redacted(outcome.error) + (tail and LOG_TAIL + tail)})
        if not courier.wait_for_everything(self._is_out_of_patience):
            raise Stopped
        if courier.pruned_at is not None:  # it may have trained on while the controller was away
            outcome = Outcome(state="pruned", value=courier.pruned_at.so_far, updates=courier.pruned_at.updates)
        outcome = outcome.model_copy(update={"seconds": courier.seconds})
        receipt = context.patiently(lambda: context.client.finish(self._assignment.token, outcome))
        context.say(receipt.trial.summary(self._assignment.sweep.objective.name))
        if outcome.cause == "agent":
            context.say(f"This agent is benched from {self._assignment.sweep.name}. Mend that, and start it again.")
        checkpoints.tidy(receipt)
        return receipt

    def _stopping_for(self) -> float:
        """Seconds since the agent was told to stop; 0 if it was not."""
        if not self._context.stopping.is_set():
            return 0
        self._stopping_since = self._stopping_since or time.monotonic() - 1e-3
        return float("inf") if self._context.hurrying.is_set() else time.monotonic() - self._stopping_since

    def _is_out_of_patience(self) -> bool:
        return self._stopping_for() > (AWAY_SECONDS if self._courier.away_since else HAND_BACK_SECONDS)


def _dismiss(ranks: processes.TrialProcesses, is_asking: bool, accepted: TrialRecord | None) -> None:
    """Let the trial close its W&B run, and then end whatever is left of it."""
    if is_asking:
        ranks.reply(accepted)
        ranks.let_finish()
    ranks.kill()
