"""Answers the calls that a program makes to its trial, by passing them on to the `TrialSession`."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

from isosweep.code.python_environment import package_versions
from isosweep.script import stages
from isosweep.script.connection import OWN_SOURCE, TENSORBOARD_SOURCE, numbers
from isosweep.tracking.run_layout import UPDATES_KEY
from isosweep.trial.failures import Failure
from isosweep.trial.program.exit_status import ProgramExit
from isosweep.trial.program.folder import ProgramFolder
from isosweep.trial.program.loop import ProgramLoop
from isosweep.trial.program.metrics import ProgramMetrics
from isosweep.trial.program.server import Handler
from isosweep.trial.program.stopping import ProgramStopper
from isosweep.trial.program.wandb_run import ProgramWandbRun
from isosweep.trial.session import TrialSession


class ProgramCalls:
    """Handles a program's rows, its trainer's or its loop's news, and its W&B run."""

    def __init__(
        self, session: TrialSession, folder: ProgramFolder, stopper: ProgramStopper, program_exit: ProgramExit
    ) -> None:
        self._session = session
        self._folder = folder
        self._stopper = stopper
        self._exit = program_exit
        self._loop = ProgramLoop(session, folder)
        self.metrics = ProgramMetrics(session)
        self.own_run = ProgramWandbRun(session, self.metrics)
        self.handlers: dict[str, Handler] = {
            "log": self._on_log,
            "other_metrics": self._on_other_metrics,
            "note": session.warn_once,
            "python": self._on_python,
            "framework": self.metrics.add_framework,
            "stopping": stopper.on_run_closed,
            # These come from `script.import_hooks`.
            "exiting": program_exit.on_exiting,
            "raised": program_exit.on_raised,
            # These come from `script.value_weights` and `script.lightning.weights_recorder`.
            "weights": folder.on_weights,
            "lacks_weights": lambda: {"answer": not folder.has_weights_for(session.value)},
            "weights_lost": partial(stopper.end_early, session.lose_weights),
            # These come from `script.remote_session` and `script.lightning.program_hook`.
            "plan": self._on_plan,
            "trainer_limits": session.report_trainer_limits,
            "fitting": folder.fits.on_fitting,
            "resumed": session.load_state_dict,
            "has_resumed": self._on_has_resumed,
            "resume_failed": partial(stopper.end_early, session.start_again),
            "out_of_time": session.report_time_limit,
            "cannot_pause": session.forbid_pause,
            "pausing": stopper.release,
            "training": self._on_training,
            "saving": folder.on_saving,
            "saved": self._on_saved,
            "trained": folder.fits.on_trained,
            "audit_failed": partial(stopper.end_early, session.roll_back),
            # These come from `script.plain.program_hook`.
            "loop_started": self._loop.on_started,
            "loop_plan": self._on_loop_plan,
            "loop_updates": self._loop.on_updates,
            "loop_audited": self._loop.on_audited,
            "loop_audit_failed": partial(stopper.end_early, self._loop.roll_back),
            "does_not_fit": partial(stopper.end_early, self._fail_as_too_big),
            # These come from `script.patches.wandb`.
            "opening": self.own_run.on_opening,
            "opened": self.own_run.on_opened,
            "missing_rows": session.run.history.take_missing_rows,
            "inherited": self.metrics.set_inherited_summary,
            "define": self.own_run.on_define,
            "given_up": self.own_run.on_given_up,
            "closing": self._on_closing,
            "closed": self.own_run.on_closed,
        }
        """The handler for each subject that `script.connection.call_trial` is given."""

    def send_folder(self) -> None:
        """Send the folder to the agent if that is due. While the program is being stopped, wait for its end."""
        if not self._stopper.is_stopping:
            self._folder.send(is_last=False)

    def add_printed(self, value: float) -> None:
        """Take in a value of the metric that was read from the program's output."""
        self._on_log({self._session.job.sweep.objective.name: value}, False, None, is_printed=True)

    def _on_other_metrics(self, values: dict[str, Any]) -> None:
        self.metrics.add_others(dict(numbers(values)))
        self._add_to_curves(values)

    def _add_to_curves(self, values: dict[str, Any], step: int | None = None) -> None:
        updates = self._session.updates
        if updates is not None and self._folder.fits.is_training and self._folder.fits.is_unfinished:
            updates += 1  # The trainer has told its number before the update from which these values come.
        self._session.add_to_curves(values, updates, step)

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
        new_updates: int = 0,
        is_printed: bool = False,
        writer: str = "",
    ) -> dict[str, Any]:
        """Take in a row, which `is_tracked` if the program is logging it to its own W&B run.

        `source` names the replaced trainer that has taken it from what the module logged, if one has. `stage` is
        one of `script.stages`. `new_updates` counts those that the program's own loop has made since it last told any.
        Under `metric.pattern`, only a value that `is_printed` counts. `writer` is the folder of TensorBoard's.
        """
        session = self._session
        self._stopper.save_timing.start_log()
        logged_numbers = dict(numbers(values))
        metric = session.job.sweep.objective
        if metric.pattern is not None and not is_printed:
            logged_numbers.pop(metric.name, None)
            wrong_type = None
        value = logged_numbers.get(metric.name)
        if value is not None and source == TENSORBOARD_SOURCE:
            self.metrics.note_scalar(value, stage, writer)
        counts = value is not None and self.metrics.counts(stage, source)
        if value is not None and counts and math.isfinite(value):
            self._stopper.before_iteration()
        if self._stopper.must_leave_log or session.early_outcome:
            return {"prune": True}
        self._exit.on_log(pid, has_metric=value is not None)
        if counts and stage not in stages.UNTRAINED:
            self._folder.before_value()
        state_before = session.state_dict()
        self._loop.add_updates(new_updates)
        is_iteration = self.metrics.add_row(logged_numbers, wrong_type, source, stage)
        if is_iteration and self._folder.fits.is_training:
            session.set_audited(False)  # The value follows an update of which the trainer has said nothing yet.
        added_keys = {}
        if not is_tracked and not self.own_run.was_opened:
            session.run.add_row(values, values.get(UPDATES_KEY, session.progress))
        elif source != TENSORBOARD_SOURCE:
            added_keys = self.own_run.record_row(values, step, commit)
        if stage != stages.REHEARSAL:
            self._add_to_curves(values, step)
        curve_step = _index_in(session.job.sweep.steps, session.iterations - 1) if is_iteration else None
        if curve_step is not None:
            self._folder.files.scan(state_before, now=True)
            self.send_folder()
            if session.report_iteration(curve_step, self.metrics.finite):
                self._stopper.prune()
        if is_iteration:
            self._stopper.after_iteration()
        return {
            "mark": added_keys,
            "prune": self._stopper.must_leave_log,
            "counts": counts,
            "wants_weights": counts and self._wants_weights(value, stage),
        }

    def _wants_weights(self, value: float | None, stage: str | None) -> bool:
        """Return whether the value has become the trial's. Of equal ones, the first counts, or the last if so asked."""
        takes_last = self._session.job.sweep.objective.summary == "last" and stage is not None
        is_new = takes_last or not self._folder.has_weights_for(value)
        return value == self._session.value and is_new and not self._session.is_pruned

    def _on_python(self, version: str, path: list[str]) -> None:
        """Record the versions of the packages in the Python that a wrapper has started."""
        self._session.report_packages(package_versions(version, path, self._session.job.imports))

    def _on_plan(self, plan: str, fields: dict[str, Any]) -> None:
        self._session.report_plan(plan, fields)
        if fields["split_invariant"] is False:
            self._session.warn_once(
                "Warning: the result depends on how the batch is split. `sweep logs` has the cause and the fix."
            )

    def _on_loop_plan(self, plan: str, fields: dict[str, Any]) -> None:
        """Take the plan of the program's own module calls, unless those only use a model that a trainer has fitted."""
        if not self._folder.fits.has_begun or self._loop.has_updated:
            self._on_plan(plan, fields)

    def _fail_as_too_big(self, error: dict[str, Any]) -> None:
        """End the attempt so that the trial moves to an agent with more memory."""
        failure = Failure(**error)
        if self._session.early_outcome is None:
            self._session.early_outcome = failure.program_ending(failure.first_line, has_logged=True).outcome

    def _on_has_resumed(self, updates: int, inexact_because: list[str]) -> None:
        self._session.updates = updates
        self._session.report_resume(inexact_because)

    def _on_training(self, updates: int, is_audited: bool = False, is_finished: bool = False) -> dict[str, Any]:
        """Tell the trainer whether to `stop` before its next update, and give it the session's state to save."""
        self._folder.files.scan(self._session.state_dict())
        self._session.updates = updates
        self._session.set_audited(is_audited)
        self._folder.fits.on_training(is_finished)
        return {"stop": self._stopper.request_for_trainer(), "state": self._session.state_dict()}

    def _on_saved(self, has_failed: bool) -> None:
        """Pack the folder now if a packing is due. After the next update, it would need a later audit to cover it."""
        self._folder.on_saved(has_failed)
        self.send_folder()

    def _on_closing(self, summary: dict[str, Any], config: dict[str, Any], tags: list[str]) -> dict[str, Any]:
        return self.own_run.close(summary, config, tags, is_final=not self._stopper.is_releasing)


def _index_in(steps: Sequence[int], iteration: int) -> int | None:
    """Return the place of an iteration among the sorted ones that are reported, or None if it is not one of them."""
    index = bisect_left(steps, iteration)
    if index < len(steps) and steps[index] == iteration:
        return index
    return None
