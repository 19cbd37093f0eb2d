"""Runs one attempt at a program: starts it, passes its calls to a `TrialSession`, and decides its outcome."""

import logging
import math
import signal
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from isosweep.protocol.agent_api import Cause, Outcome
from isosweep.script import stages
from isosweep.script.connection import OWN_SOURCE, numbers
from isosweep.tracking.run_layout import UPDATES_KEY
from isosweep.trial.checkpoint_dir_location import CheckpointDirLocation
from isosweep.trial.messages import Channel, Job, StopRequest, TrialEnded
from isosweep.trial.program_environment import prepare_environment
from isosweep.trial.program_folder import ProgramFolder
from isosweep.trial.program_metrics import ProgramMetrics
from isosweep.trial.program_process import ProgramProcess
from isosweep.trial.program_server import Handler, ProgramServer
from isosweep.trial.program_wandb import ProgramWandbRun
from isosweep.trial.save_timing import SaveTiming
from isosweep.trial.session import TrialSession

log = logging.getLogger("isosweep")

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1
_KILL_SECONDS = 30
"""The time from SIGTERM to SIGKILL, as in W&B."""
_CLOSE_RUN_SECONDS = 20
"""What a pruned program gets to close its W&B run, before SIGTERM."""
_EXIT_SECONDS = 2
"""What it then gets to exit."""
_UPDATE_SECONDS = 90
"""What a pre-empted `isobatch.Trainer` gets to reach its next update, before SIGTERM."""


def run(job: Job, channel: Channel) -> None:
    """Run the job's program, and give the agent its outcome."""
    with ExitStack() as stack:
        work_dir = job.checkpoints or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        location = CheckpointDirLocation(job, work_dir)
        stack.callback(location.release)
        ProgramRunner(job, channel, work_dir, location).run()


class ProgramRunner:
    """Supervises one start of a program.

    Unlike a recipe, a program may log a value that is not finite, has only some of its many values reported, and has a
    folder as its checkpoint, which is saved as a zip file whenever it changes.
    """

    def __init__(self, job: Job, channel: Channel, work_dir: Path, location: CheckpointDirLocation) -> None:
        self._job = job
        self._channel = channel
        self._work_dir = work_dir
        self._location = location
        self._session = TrialSession(job, channel, work_dir)
        self._session.describe_run({"agent": job.agent})
        self._metrics = ProgramMetrics(self._session)
        self._own_run = ProgramWandbRun(self._session, self._metrics)
        self._folder = ProgramFolder(self._session, location.path, work_dir, self._warn_once)
        self._checkpoint_dir = self._folder.files
        self._fits = self._folder.fits
        self._is_releasing = False
        """Whether the program is being stopped so that a later attempt can resume it."""
        self._has_paused_in_log = False
        """Whether the program was made to leave a call to log, as a pruned one is, in order to pause."""
        self._save_timing = SaveTiming()
        self._is_replaced = False
        """Whether a later attempt has started on this machine already."""
        self._has_logged = False
        self._has_called_since_heartbeat = False
        self._heartbeat_at = 0.0
        self._python_status: int | None = None
        """Under a wrapper script: how the last Python ended, unless one has logged since and not said how it ended."""
        self._metric_pid: int | None = None
        """The process that last logged the metric."""
        self._metric_process_has_raised = False
        self._warned: set[str] = set()

    def run(self) -> None:
        """Start the program, answer its calls until it ends, and finish the session."""
        command, environment = prepare_environment(self._job, self._work_dir, self._checkpoint_dir)
        server = ProgramServer(self._work_dir, self._handlers())

        def close_inherited_files() -> None:
            server.close()
            self._channel.close()

        try:
            self._process = ProgramProcess(command, environment, close_inherited_files)
        except (OSError, IndexError) as error:
            reason = getattr(error, "strerror", "it is empty")
            message = f"The command {command[:1]} cannot be started ({reason}). Check `command` in the sweep file."
            self._finish(Outcome(state="failed", cause="unproven", error=message))
            return
        while not self._process.has_ended():
            self._has_called_since_heartbeat |= server.serve(_POLL_SECONDS)
            self._poll()
        server.close()
        outcome = self._outcome()
        self._process.end_leftovers()
        self._finish(outcome)

    # The program's calls

    def _handlers(self) -> dict[str, Handler]:
        """Return the handler for each name that `script.connection.call_trial` is given."""
        return {
            "log": self._on_log,
            "note": self._warn_once,
            "stopping": self._on_stopping,
            "exiting": self._on_exiting,
            # These come from `script.value_weights` and `script.weights_recorder`.
            "weights": self._folder.weights.on_weights,
            "lacks_weights": self._folder.weights.on_lacks_weights,
            "weights_lost": partial(self._end_early, self._session.lose_weights),
            # These come from `script.trainer_patch` and `script.remote_session`.
            "plan": self._on_plan,
            "fitting": self._fits.on_fitting,
            "resumed": self._on_resumed,
            "has_resumed": self._on_has_resumed,
            "resume_failed": partial(self._end_early, self._session.start_again),
            "out_of_time": self._session.report_time_limit,
            "cannot_pause": self._session.forbid_pause,
            "pausing": self._release,
            "training": self._on_training,
            "saving": self._folder.on_saving,
            "saved": self._on_saved,
            "trained": self._fits.on_trained,
            "audit_failed": partial(self._end_early, self._session.roll_back),
            # These come from `script.wandb_patch`.
            "opening": self._own_run.on_opening,
            "opened": self._own_run.on_opened,
            "missing_rows": self._own_run.on_missing_rows,
            "inherited": self._own_run.on_inherited,
            "define": self._own_run.on_define,
            "given_up": self._own_run.on_given_up,
            "closing": self._on_closing,
            "closed": self._own_run.on_closed,
        }

    def _on_log(
        self,
        values: dict[str, Any],
        is_tracked: bool,
        wrong_type: str | None,
        pid: int | None = None,
        step: int | None = None,
        commit: bool | None = None,
        source: str = OWN_SOURCE,
        stage: str | None = None,
    ) -> dict[str, Any]:
        """Take in a row, which `is_tracked` if the program is logging it to its own W&B run.

        `source` names the replaced trainer that has taken it from what the module logged, if one has. `stage` is
        one of `script.stages`.
        """
        session = self._session
        self._save_timing.start_log()
        logged_numbers = dict(numbers(values))
        value = logged_numbers.get(self._job.sweep.objective.name)
        counts = value is not None and self._metrics.counts(stage, source)
        if value is not None and counts and math.isfinite(value):
            self._pause_before_iteration()
        if session.is_pruned or self._has_paused_in_log or session.early_outcome:
            return {"prune": True}
        self._has_logged = True
        self._python_status = None
        if value is not None:
            self._metric_pid = pid
            self._metric_process_has_raised = False
        if counts and stage not in stages.UNTRAINED:
            self._folder.before_value()
        state_before = session.state_dict()
        is_iteration = self._metrics.add_row(logged_numbers, wrong_type, source, stage)
        if is_iteration and self._fits.is_training:
            session.set_audited(False)  # The value follows an update of which the trainer has said nothing yet.
        added_keys = {}
        if is_tracked or self._own_run.was_opened:
            added_keys = self._own_run.record_row(values, step, commit)
        else:
            session.log(values, values.get(UPDATES_KEY, session.progress))
        curve_step = _index_in(self._job.sweep.steps, session.iterations - 1) if is_iteration else None
        if curve_step is not None:
            self._checkpoint_dir.scan(state_before, now=True)
            self._send_folder()
            if session.report(curve_step, self._metrics.finite):
                self._prune()
        if is_iteration:
            self._pause_after_iteration()
            self._save_timing.record_iteration()
        return {
            "mark": added_keys,
            "prune": session.is_pruned or self._has_paused_in_log,
            "counts": counts,
            "wants_weights": counts and self._wants_weights(value, stage),
        }

    def _wants_weights(self, value: float | None, stage: str | None) -> bool:
        """Return whether the value has become the trial's. Of equal ones, the first counts, or the last if so asked."""
        takes_last = self._job.sweep.objective.summary == "last" and stage is not None
        is_new = takes_last or not self._folder.weights.goes_with(value)
        return value == self._session.value and is_new and not self._session.is_pruned

    def _warn_once(self, line: str) -> None:
        if line not in self._warned:
            self._warned.add(line)
            log.warning("%s", line)

    def _on_stopping(self) -> None:
        """End a pruned program soon, now that it has closed its run."""
        self._process.stop(_EXIT_SECONDS, _KILL_SECONDS)

    def _on_exiting(self, status: int, pid: int | None = None, has_raised: bool = False) -> None:
        """Remember how a Python process under a wrapper script ends. It `has_raised` if an exception ends it."""
        self._python_status = status
        if has_raised and pid == self._metric_pid:
            self._metric_process_has_raised = True

    def _on_plan(self, plan: str, fields: dict[str, Any]) -> None:
        self._session.report_plan(plan, fields)
        if fields["split_invariant"] is False:
            self._warn_once(
                "Warning: the result depends on how the batch is split. `sweep logs` has the cause and the fix."
            )

    def _on_resumed(self, score: dict[str, Any]) -> None:
        """Go on from the session's state that the trainer has found in its checkpoint."""
        self._session.load_state_dict(score)

    def _on_has_resumed(self, updates: int, inexact_because: list[str]) -> None:
        self._session.updates = updates
        self._session.report_resume(inexact_because)

    def _on_training(self, updates: int, is_audited: bool = False, is_finished: bool = False) -> dict[str, Any]:
        """Tell the trainer whether to `stop` before its next update, and give it the session's state to save."""
        self._checkpoint_dir.scan(self._session.state_dict())
        self._session.updates = updates
        self._session.set_audited(is_audited)
        self._fits.on_training(is_finished)
        request = None
        if self._session.is_pruned:
            request = StopRequest.PRUNE
        elif self._session.stop_request() is StopRequest.PAUSE and not self._is_releasing:
            request = StopRequest.PAUSE  # The trainer trains on if it cannot save the whole run.
        elif self._is_releasing or self._session.is_asked_to_release():
            self._release()
            request = StopRequest.PREEMPT
        return {"stop": request, "score": self._session.state_dict()}

    def _on_saved(self, has_failed: bool) -> None:
        """Pack the folder now if a packing is due. After the next update, it would need a later audit to cover it."""
        self._folder.on_saved(has_failed)
        self._send_folder()

    def _end_early(self, set_outcome: Callable[..., None], **fields: Any) -> None:
        """End the program, which is on its way out already, so that the next attempt can go back."""
        set_outcome(**fields)
        self._is_releasing = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)

    def _on_closing(self, summary: dict[str, Any], config: dict[str, Any], tags: list[str]) -> dict[str, Any]:
        return self._own_run.close(summary, config, tags, is_final=not self._is_releasing)

    # Pausing a script that saves for itself. Our trainer instead saves and stops before its next update.

    def _is_script_to_pause(self) -> bool:
        is_stopping = self._is_releasing or self._session.is_pruned
        return self._session.stop_request() is StopRequest.PAUSE and not is_stopping and not self._fits.is_training

    def _pause_before_iteration(self) -> None:
        """Stop a script that has saved the iteration before this one, or that has still saved nothing at all."""
        if self._is_script_to_pause():
            self._checkpoint_dir.scan(self._session.state_dict(), now=True)
            saved_at = self._checkpoint_dir.changed_at
            if not saved_at or self._save_timing.belongs_to_previous(saved_at):
                self._pause_in_log()

    def _pause_after_iteration(self) -> None:
        """Stop a script that had saved this iteration before it logged it."""
        if self._is_script_to_pause() and self._save_timing.belongs_to_current(self._checkpoint_dir.changed_at):
            self._checkpoint_dir.pair_with(self._session.state_dict())
            self._pause_in_log()

    def _pause_in_log(self) -> None:
        self._is_releasing = self._has_paused_in_log = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)

    def _has_saved_for_pause(self) -> bool:
        """Return whether a script that is to pause has saved the iteration that it logged last."""
        return (
            self._is_script_to_pause()
            and self._save_timing.has_settled_after_latest(self._checkpoint_dir.changed_at)
            and not self._checkpoint_dir.open_files.is_saving()
        )

    # Between calls

    def _poll(self) -> None:
        """Obey the agent's stop request, save the folder if it has changed, and send a heartbeat if one is due."""
        request = self._session.stop_request()
        if request is StopRequest.PRUNE and not self._session.is_pruned:
            self._prune()
        if self._is_releasing:
            return
        self._folder.scan_between_calls()
        self._send_folder()
        if request is StopRequest.PREEMPT or self._has_saved_for_pause():
            self._release()
        elif time.monotonic() - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat()

    def _release(self) -> None:
        if not self._is_releasing:
            self._is_releasing = True
            self._session.announce_checkpoint()  # The agent then waits for as long as we do.
            self._process.stop(_UPDATE_SECONDS if self._fits.is_training else 0, _KILL_SECONDS)

    def _heartbeat(self) -> None:
        # Our trainer calls before each update, so while it trains, only a call shows that it has not hung.
        is_busy = self._process.shows_life() and not self._fits.is_training
        is_first = not self._heartbeat_at
        if is_busy or self._has_called_since_heartbeat or is_first:
            self._session.report_still_running()
        for warning in self._metrics.warnings(is_final=False):
            self._warn_once(warning)
        if self._location.is_wanted_by_later_attempt():  # This attempt's lease must have ended.
            self._is_releasing = self._is_replaced = True
            self._process.stop(0, 0)
        self._heartbeat_at = time.monotonic()
        self._has_called_since_heartbeat = False

    def _prune(self) -> None:
        self._session.is_pruned = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)

    def _send_folder(self) -> None:
        """Send the folder to the agent if that is due. While the program is being stopped, wait for its end."""
        if not self._session.is_pruned and not self._is_releasing:
            self._folder.send(is_last=False)

    # The end

    def _outcome(self) -> Outcome:
        if self._session.early_outcome is not None:
            return self._session.early_outcome
        if self._session.is_pruned:
            return self._session.outcome()
        if self._process.has_signalled_itself():
            self._process.status = self._status_under_wrapper()
        if self._metric_process_has_raised and not self._process.status:
            self._process.status = 1  # The wrapper has hidden Python's status, as `python train.py | tee log` does.
        if self._is_releasing or self._session.stop_request() is StopRequest.PREEMPT:
            return self._session.unfinished_outcome()  # It may have exited with 0, and its work undone.
        if self._process.status:
            return self._process.failure(self._has_logged)
        if self._own_run.failure_code:
            error = f"The program finished its W&B run as failed, with exit_code={self._own_run.failure_code}."
            cause: Cause = "error" if self._has_logged else "unproven"
            return Outcome(state="failed", cause=cause, error=error)
        if self._metrics.has_diverged:
            error = f"Training diverged: {self._job.sweep.objective.name} is not finite."
            return Outcome(state="failed", cause="diverged", error=error)
        for warning in self._metrics.warnings(is_final=True):
            self._warn_once(warning)
        outcome = self._session.outcome()
        if not self._session.iterations:  # No report has carried them.
            outcome.metrics = self._metrics.finite
        if outcome.value is None and self._job.sweep.metric is not None:
            outcome.instead_of_value = self._metrics.describe_logged()
        return outcome

    def _status_under_wrapper(self) -> int:
        """Return the last Python's exit status, for a wrapper that has died of its own signal and so left none."""
        if self._python_status is not None:
            return self._python_status
        return -signal.SIGKILL if self._has_logged else 0

    def _finish(self, outcome: Outcome) -> None:
        has_failed_for_good = outcome.state == "failed" and outcome.cause in ("error", "diverged")
        is_dropped = self._session.is_pruned or self._is_replaced or self._session.early_outcome is not None
        if not has_failed_for_good and not is_dropped:
            self._folder.scan_between_calls(now=True)
            if outcome.state == "complete":
                self._folder.send_result()
            else:
                self._folder.send(is_last=True)
            if outcome.state in ("complete", "paused"):
                outcome = self._session.early_outcome or outcome
        self._location.release()  # This comes first, since the next attempt may want the same path.
        self._own_run.cancel_finish_timeout()
        self._session.finish(TrialEnded(outcome), self._metrics.has_diverged)


def _index_in(steps: Sequence[int], iteration: int) -> int | None:
    """Return the place of an iteration among the sorted ones that are reported, or None if it is not one of them."""
    index = bisect_left(steps, iteration)
    if index < len(steps) and steps[index] == iteration:
        return index
    return None
