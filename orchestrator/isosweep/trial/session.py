"""Reports, prunes, checkpoints and tracks one attempt at a trial, for recipes and programs alike.

It needs no torch. A recipe's trainer calls it directly as its `script.session.Session`, and a program over a socket.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isobatch import UsageError
from isosweep.checkpoints.saved import Saved
from isosweep.protocol.agent_api import Outcome, Progress, Report, Rollback
from isosweep.protocol.packages import Packages
from isosweep.protocol.records import AuditMark, TrialRecord
from isosweep.script.connection import TENSORBOARD_SOURCE, numbers
from isosweep.script.session import Session
from isosweep.script.wandb_steps import STEP_KEY
from isosweep.sweepfile.fields import is_number
from isosweep.tracking import run_layout
from isosweep.trial.curves import CurveRecorder
from isosweep.trial.messages import Channel, Job, Saving, StillRunning, StopRequest, TrialEnded
from isosweep.trial.session_run import SessionRun

log = logging.getLogger("isosweep")


class TrialSession(Session):
    """Holds an attempt's value and progress, and passes what happens to the agent and to W&B.

    Each rank of a recipe has one, so that all know the trial's value, but only that of rank zero sends anything. The
    attempt's W&B history is written in `history_dir`.
    """

    def __init__(self, job: Job, channel: Channel, history_dir: Path | None, is_rank_zero: bool = True) -> None:
        assert job.tracking is not None, "a job that trains has a run"
        self.job = job
        self.run_info = job.tracking
        self.is_rank_zero = is_rank_zero
        self.checkpoint_every: float = job.sweep.training.checkpoint_every
        self.failed_modes: Sequence[str] = job.failed_modes
        self.applied_lr: float | None = None
        """A recipe's learning rate after scaling, which is sent with each plan."""
        self.run = SessionRun(job, history_dir, is_rank_zero)
        self.value: float | None = None
        """What the trial's value would be if it ended now."""
        self.value_source: str | None = None
        """Who logged the value: `TENSORBOARD_SOURCE`, or under `replace_trainer` a trainer or `OWN_SOURCE`."""
        self.value_stage: str | None = None
        """What a program's Lightning trainer was doing as the value was logged. See `script.stages`."""
        self.has_diverged = False
        """Whether a program's latest value that counts is not finite."""
        self.weights: dict[str, Any] | None = None
        """What `ProgramFolder` knows of the weights behind the value, in a program with our trainer."""
        self.loop: dict[str, Any] | None = None
        """What `ProgramLoop` knows of the updates and audits of a program's own loop."""
        self.iterations = 0
        """How many values of the metric there have been, over all attempts."""
        self.updates: int | None = 0 if job.counts_updates else None
        """How many updates have been made. A program's are known only if isobatch cuts its batches."""
        self.is_pruned = False
        self._channel = channel
        self._metric = job.sweep.objective
        self._curves = CurveRecorder()
        self._latest_value: float | None = None
        self._progress_at_latest_value: int | None = None
        self._checkpoint_number = job.resumed_number
        self._audit_mark = job.audit_mark or AuditMark(checkpoint=job.resumed_number, iterations=0)
        self.is_audited = self._audit_mark.checkpoint >= job.resumed_number
        """Whether all updates so far are known to be exact. `set_audited` changes it."""
        self.early_outcome: Outcome | None = None
        """The outcome with which the attempt must end, if it is to go back or could not store its weights."""
        self._may_pause = True
        self._warnings: set[str] = set()

    # The trial's value

    @property
    def progress(self) -> int:
        """The number of updates where that is known, and else the number of iterations."""
        return self.iterations if self.updates is None else self.updates

    def add_value(self, value: float, is_iteration: bool = True) -> None:
        """Take a finite value of the metric into the trial's value, as the sweep's `metric.summary` says."""
        self.value = self._metric.result(self.value, value)
        if is_iteration:
            self.iterations += 1
            self._latest_value = value
            self._progress_at_latest_value = self.progress

    def report_iteration(self, step: int, metrics: Mapping[str, float], noise_scale: float | None = None) -> bool:
        """Send the latest iteration's value as that step of the trial's curve, and return whether it is now pruned."""
        assert self._latest_value is not None, "a value is added before it is reported"
        if self.is_rank_zero:
            report = Report(
                step=step,
                value=self._latest_value,
                result=self.value,
                updates=self.progress,
                metrics=dict(metrics),
                noise_scale=noise_scale,
                is_from_tensorboard=self.value_source == TENSORBOARD_SOURCE,
            )
            decision = self._channel.ask(report)
            self.is_pruned = decision.prune
            if decision.pause:
                self._channel.remember_pause()
        return self.is_pruned

    def drop_tensorboard_values(self) -> None:
        """Forget the values of the metric that came from TensorBoard, since the program logs it in another way too."""
        if self.iterations:
            self._send(Progress(logs_own_metric=True))
        self.value = self.value_source = self.value_stage = None
        self.has_diverged = False
        self.iterations = 0
        self._audit_mark = self._audit_mark.model_copy(update={"iterations": 0})

    def report_plan(self, plan: str, fields: dict[str, Any]) -> None:
        """Give the agent and W&B the trainer's batch plan, as text and as fields."""
        self._send(Progress.of_plan(plan, fields).model_copy(update={"applied_lr": self.applied_lr}))
        self.run.describe(fields)

    def report_packages(self, packages: Packages) -> None:
        """Tell the agent the versions of the packages that the trial runs with."""
        self._send(Progress(packages=packages))

    def report_trainer_limits(self, **limits: float | None) -> None:
        """Tell the agent a trainer's `max_epochs` and `max_steps`. Trainers take None or -1 for no limit."""
        given = {name: limit for name, limit in limits.items() if is_number(limit) and 0 < limit < math.inf}
        self._send(Progress.model_validate({"trainer_limits": given}))

    def report_split_dependence(self) -> None:
        """Record that the trial's value depends on the machine, as on how its batches are split."""
        self._send(Progress(split_invariant=False))
        self.run.describe({"split_invariant": False})

    def report_time_limit(self) -> None:
        """Record that a limit on time has ended training, so that the value depends on the machine's speed."""
        log.warning(
            "Warning: max_time has ended a trial, so its value depends on the machine's speed. "
            "Limit the run by epochs or steps instead."
        )
        self.report_split_dependence()

    def report_still_running(self, is_validating: bool = False) -> None:
        """Tell the agent that the trial has not hung, and how far it has got."""
        self._send(StillRunning(self.progress, is_validating))
        if self._curves.is_due():
            self._send_curves()

    def warn_once(self, line: str) -> None:
        """Show the user a line, unless this attempt has shown it already."""
        if line not in self._warnings:
            self._warnings.add(line)
            log.warning("%s", line)

    def state_dict(self) -> dict[str, Any]:
        """Return what a later attempt needs to go on counting. Checkpoints store it, so its keys must not change."""
        optional = {
            "updates": self.job.counts_updates and self.updates,  # A program's trainer tells them as it resumes.
            "source": self.value_source,
            "stage": self.value_stage,
            "has_diverged": self.has_diverged,
            "weights": self.weights,
            "loop": self.loop,
        }
        given = {key: item for key, item in optional.items() if item}
        return {"iterations": self.iterations, "value": self.value, **given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. An empty state starts the count of iterations again."""
        if "values" in state:  # Some stored checkpoints of recipes list every value instead.
            state = {**state, "iterations": len(state["values"]), "value": self._metric.result_of(state["values"])}
        self.updates = state.get("updates", self.updates)
        self.iterations = state.get("iterations", 0)
        self.value = state.get("value")
        self.value_source = state.get("source")
        self.value_stage = state.get("stage")
        self.has_diverged = state.get("has_diverged", False)
        self.weights = state.get("weights")
        self.loop = state.get("loop")
        self._advance_audit_mark()

    # The other metrics

    def add_to_curves(self, values: Mapping[str, Any], updates: float | None, step: float | None = None) -> None:
        """Add a row to the curves of the other metrics: at its update if that is known, or else at its `step`."""
        others = dict(numbers(values))
        updates = others.pop(run_layout.UPDATES_KEY, updates)
        for name in (self._metric.name, STEP_KEY):
            others.pop(name, None)
        if updates is not None and math.isfinite(updates):
            self._curves.add(others, "updates", updates, self.iterations)
        elif is_number(step) and math.isfinite(step):
            self._curves.add(others, "step", step, self.iterations)
        else:
            self._curves.add(others, "values", 0, self.iterations)

    def _send_curves(self) -> None:
        for curves in self._curves.take_changed():
            self._send(Progress(curves=curves))

    # Resuming and pausing

    def report_resume(self, inexact_because: Sequence[str]) -> None:
        """Say at which update our trainer has resumed, and record whether that was exact."""
        if self.is_rank_zero:
            print(f"[sweep] resumed at update {self.progress}", flush=True)
        if inexact_because:
            log.warning("Warning: trial %d has not resumed exactly: %s.", self.job.number, "; ".join(inexact_because))
        self._send(Progress(exact_resume=not inexact_because))

    def start_again(self, cause: str) -> None:
        """End the attempt so that the next starts from the beginning, since the checkpoint is of another run."""
        mark = AuditMark(checkpoint=-1, iterations=0)
        rollback = Rollback(audit_mark=mark, failed_modes=list(self.failed_modes), is_restart=True)
        error = f"It starts again, and is paused no more, because {cause}."
        log.warning("Warning: trial %d cannot go on from its checkpoint. %s", self.job.number, error)
        self.early_outcome = Outcome(state="released", error=error, rollback=rollback)

    def count_from_start(self) -> None:
        """Drop the value and the curve of a program that has started again by itself."""
        log.warning(
            "Warning: trial %d has read none of its files in SWEEP_CHECKPOINT_DIR, so it has started again. Its curve "
            "does too, and the sweep pauses no more trials. To resume, load the checkpoint before logging the metric.",
            self.job.number,
        )
        self._audit_mark = self._audit_mark.model_copy(update={"iterations": 0})
        self.load_state_dict({})
        self._curves.start_again()
        self._may_pause = False
        self._send(Progress(no_pause="restarted"))

    def forbid_pause(self, cause: str) -> None:
        """Have the trial train on when it is asked to pause, and tell the controller not to ask again."""
        if self._may_pause:
            self._may_pause = False
            log.warning("Warning: a trial is not paused, and may not resume exactly after a fault, because %s.", cause)
            self._send(Progress(no_pause="unsaved"))

    def begin_pause(self) -> None:
        """Do nothing, since a recipe's attempt ends as soon as its trainer has stopped."""

    # Audits

    def set_audited(self, is_audited: bool) -> None:
        """Take note of whether all updates so far are known to be exact. That holds until the next call."""
        self.is_audited = is_audited
        self._advance_audit_mark()

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool = False) -> None:
        """Take note that an audit has failed, so that the work since the last one which passed may be wrong.

        With `to_start`, none of the trial's work is kept.
        """
        new_modes = [mode for mode in failed_modes if mode not in self.failed_modes]
        if not new_modes:  # Going back would only lead here again.
            error = "An audit failed, and there is no other way left to run the batch. It needs more memory."
            self.early_outcome = Outcome(state="failed", cause="too_big", error=error)
            return
        mark = AuditMark(checkpoint=-1, iterations=0) if to_start else self._audit_mark
        work = "the trial" if to_start else "the work since the last audit that passed"
        names = " and ".join(f"`{mode}`" for mode in new_modes)
        error = (
            f"An audit after {self.progress} updates ruled out the mode {names}, because {cause}. "
            f"So {work} is done again in another mode."
        )
        if new_modes == ["step"]:
            error += " With `split: layers` under `training`, trials start in the next mode."
        rollback = Rollback(audit_mark=mark, failed_modes=list(failed_modes))
        self.early_outcome = Outcome(state="released", error=error, rollback=rollback)

    def _advance_audit_mark(self) -> None:
        if self.is_audited:
            # A program counts from 0 again while it repeats the calls to `fit` before the one that it resumes.
            iterations = max(self.iterations, self._audit_mark.iterations)
            self._audit_mark = AuditMark(checkpoint=self._checkpoint_number, iterations=iterations)

    # Checkpoints

    def save_checkpoint(self, write: Callable[[Path], None], resumable: bool = True) -> bool:
        """Have `write` save a checkpoint, give it to the agent, and return False if that failed. All ranks call it.

        A failure only warns, unless the disk has refused weights that are a result. That `OSError` ends the attempt.
        """
        if self.job.checkpoints is None:
            return True
        file = self.job.checkpoints / f"update{self.progress}.ckpt"
        is_result = self._weights_gave_value(is_last=not resumable)
        self.announce_checkpoint()
        try:
            write(file)
        except OSError as error:
            if is_result or not resumable:
                self.lose_weights(error.strerror)
                raise
            log.warning("Warning: no checkpoint was saved. %s on the agent; training goes on.", error.strerror)
        except UsageError as error:
            log.warning("Warning: no checkpoint was saved. %s", error)
        else:
            self.send_checkpoint(file, resumable, is_result)
            return True
        return False

    def end_training(self, write: Callable[[Path], None]) -> None:
        """Have `write` save the last weights, if they gave the trial's value or are wanted anyway."""
        if self.job.keeps_last_weights or self._weights_gave_value(is_last=True):
            self.save_checkpoint(write, resumable=False)

    def announce_checkpoint(self) -> None:
        """Tell the agent that a checkpoint is on its way, so that it waits for it."""
        self._send(Saving())

    def lose_weights(self, reason: object) -> None:
        """End the attempt, since the weights behind its value could not be written. A later one makes them again."""
        error = f"Its weights could not be written on the agent: {reason}."
        self.early_outcome = Outcome(state="failed", cause="storage", error=error, is_agents_disk=True)

    def send_checkpoint(self, file: Path, resumable: bool, is_result: bool) -> None:
        """Give the agent a finished checkpoint. Each gets a higher number, even if there has been no progress."""
        self._checkpoint_number = max(self.progress, self._checkpoint_number + 1)
        progress = None if self._checkpoint_number == self.progress else self.progress
        self._advance_audit_mark()
        self._send_curves()  # An attempt that resumes from here does not log these values again.
        self._send(Saved(file, self._checkpoint_number, resumable, is_result, progress, self._audit_mark))

    def _weights_gave_value(self, is_last: bool) -> bool:
        """Return whether the present weights gave what is, so far, the trial's value."""
        if self.is_pruned or self._progress_at_latest_value != self.progress:
            return False
        if self._metric.summary == "best":
            return self._latest_value == self.value
        return is_last

    # W&B

    def report(self, values: Mapping[str, Any], updates: int | None = None) -> None:
        """Add a recipe's row to the curves, and to the W&B run at that number of updates, or else at its own."""
        self.add_to_curves(values, self.updates)
        self.run.add_row(values, values.get(run_layout.UPDATES_KEY, self.progress) if updates is None else updates)

    # Ending

    def stop_request(self) -> StopRequest | None:
        """Return why the agent wants the trial to end now, if it does."""
        request = self._channel.stop_request()
        return None if request is StopRequest.PAUSE and not self._may_pause else request

    def is_asked_to_release(self) -> bool:
        """Return whether the agent wants the trial to end so that a later attempt can resume it."""
        return self.stop_request() not in (None, StopRequest.PRUNE)

    def unfinished_outcome(self) -> Outcome:
        """Return the outcome of an attempt that has stopped so that a later one can resume the trial."""
        return Outcome(state="paused" if self.stop_request() is StopRequest.PAUSE else "released")

    def outcome(self) -> Outcome:
        """Return the outcome of an attempt that has neither failed nor been released."""
        if self.is_pruned:
            return Outcome(state="pruned", value=self.value or 0)
        return Outcome(state="complete", value=self.value)

    def finish(self, ending: TrialEnded) -> None:
        """Give the agent the attempt's outcome, and close the W&B run with what the controller accepted.

        A trial that has ended gets a run even if it logged nothing. One that `has_diverged` is tagged so in any case.
        """
        outcome = ending.outcome.model_copy(update={"updates": self.progress})
        # The run of an unfinished trial is closed first, since the next attempt will open the same one.
        if outcome.state == "released":
            self.run.close()
        elif outcome.state == "paused":
            self.run.close(TrialRecord(number=self.job.number, state="paused", params={}, value=self.value))
        if not self.is_rank_zero and outcome.state != "failed":
            return
        self._send_curves()
        trial = self._channel.ask(replace(ending, outcome=outcome))
        if trial is not None:
            self.run.open()
        self.run.close(trial, "diverged" if self.has_diverged else outcome.cause)

    def _send(self, message: object) -> None:
        if self.is_rank_zero:
            self._channel.send(message)
