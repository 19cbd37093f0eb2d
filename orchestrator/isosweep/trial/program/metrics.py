"""Picks the sweep's metric out of what a program logs, and warns where the program seems to log it wrongly."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from isosweep.protocol.records import MAX_METRIC_NAME, MAX_METRICS, has_room_for
from isosweep.script import connection, frameworks, stages
from isosweep.script.connection import OWN_SOURCE, TENSORBOARD_SOURCE
from isosweep.script.wandb_steps import STEP_KEY
from isosweep.trial.program.missing_metric import abridged, fix_for_missing_metric
from isosweep.trial.program.scalars import TensorBoardScalars
from isosweep.trial.session import TrialSession

_MAX_DROPPED_NAMES = 10_000
_NOTHING_TO_REPLACE = (
    "Warning: replace_trainer has found nothing to act on. The program has used no trainer of Lightning or Hugging "
    "Face, and has called no torch module outside compiled code. So no batch was cut to fit, and the agent's limits on "
    "memory did not apply."
)


class ProgramMetrics:
    """Keeps the latest value of each number that a program logs, and gives the metric's values to the session.

    As in W&B, an iteration is one finite logged value of the metric. In a Lightning script, only the values of the
    stage that comes latest in `stages.BY_PRECEDENCE` count, besides those that it logs outside any trainer.
    """

    def __init__(self, session: TrialSession) -> None:
        self._session = session
        self._metric = session.job.sweep.objective
        self._latest: dict[str, float] = {}
        self._dropped_names: dict[str, None] = {}
        self.scalars = TensorBoardScalars(self._metric.name)
        self._wrong_type: str | None = None
        self._inherited_summary: Mapping[str, float] = {}
        self._this_run_has_value = False
        """Whether the metric has been logged since a W&B run was last closed."""
        self._earlier_run_had_value = False
        self._has_several_runs = False
        self._has_several_trainers = False
        self._frameworks: set[str] = {frameworks.LOOP} if session.loop else set()
        self._ignored_value: float | None = None
        """The metric's latest value, if that did not count. W&B's summary holds it all the same."""

    @property
    def finite(self) -> dict[str, float]:
        """The latest values, without those that are not finite."""
        return {name: value for name, value in self._latest.items() if math.isfinite(value)}

    @property
    def result(self) -> float | None:
        """The trial's value. There is none if it has diverged, whatever came before."""
        return None if self._session.has_diverged else self._session.value

    def add_framework(self, name: str) -> None:
        """Take note of what the program trains with, which is one of the names in `script.frameworks`."""
        self._frameworks.add(name)

    def counts(self, stage: str | None, source: str = OWN_SOURCE) -> bool:
        """Return whether a value of the metric counts, if `source` logs it in that stage."""
        present = self._session.value_stage
        if stage == stages.REHEARSAL or (source == TENSORBOARD_SOURCE and self.scalars.ambiguity):
            return False
        if (source == TENSORBOARD_SOURCE) != self._is_from_tensorboard:
            has_value = self._session.value is not None or self._session.has_diverged
            return self._is_from_tensorboard or not has_value
        if stage is None or present is None:
            return True
        is_on_behalf = self._session.value_source not in (None, OWN_SOURCE)
        takes_over = stage == stages.TRAINING and source == OWN_SOURCE and is_on_behalf
        return takes_over or stages.BY_PRECEDENCE.index(stage) >= stages.BY_PRECEDENCE.index(present)

    def add_row(
        self,
        numbers: Mapping[str, float],
        wrong_type: str | None = None,
        source: str = OWN_SOURCE,
        stage: str | None = None,
    ) -> bool:
        """Take in one logged row, and return whether it was an iteration.

        `wrong_type` describes the metric's value, if the row had one that is not a number. `source` says
        who logged it, and `stage` what the trainer was doing.
        """
        others = dict(numbers)
        value = others.pop(self._metric.name, None)
        self._wrong_type = self._wrong_type or wrong_type
        if value is None or not self.counts(stage, source):
            if value is not None and (source != TENSORBOARD_SOURCE or self.scalars.is_synced):
                self._ignored_value = value
            self._remember(others)
            return False
        self._ignored_value = None
        self._remember(numbers)
        if self._is_from_tensorboard and source != TENSORBOARD_SOURCE:
            self._session.drop_tensorboard_values()
        self._change_stage(stage)
        if self._session.job.sweep.training.replace_trainer or source == TENSORBOARD_SOURCE:
            self._change_source(source)
        # A pruner must not compare a value that will be replaced with other trials' real ones.
        is_provisional = source == TENSORBOARD_SOURCE and self._session.job.logs_own_metric
        is_iteration = stage not in stages.UNTRAINED and not is_provisional
        self._add_value(value, is_iteration)
        return is_iteration and math.isfinite(value)

    def note_scalar(self, value: float, stage: str | None, writer: str) -> None:
        """Take note of a value from the TensorBoard writer with that folder, before its row is added."""
        if self.counts(stage, TENSORBOARD_SOURCE):
            self.scalars.add(value, writer)
        if self.scalars.ambiguity and self._is_from_tensorboard:
            self._session.drop_tensorboard_values()

    def add_others(self, numbers: Mapping[str, float]) -> None:
        """Take in a row whose value of the sweep's metric, if it has one, does not count."""
        self._remember({name: value for name, value in numbers.items() if name != self._metric.name})

    def describe_logged(self) -> str:
        """Return sentences for a program that has ended with no value, which say what it did log."""
        names = abridged(list(self._latest))
        lines = [f"It logged {names}." if names else "It logged no number."]
        if self._wrong_type is not None:
            lines.append(f"It logged {self._metric.name!r} as a {self._wrong_type}, which does not count.")
        return " ".join([*lines, self._fix_for_missing_metric(is_final=True) or ""]).strip()

    def set_inherited_summary(self, summary: Mapping[str, Any]) -> None:
        """Remember the summary that a resumed run starts with, which is not that run's own result."""
        self._inherited_summary = dict(connection.numbers(summary))

    def close_run(self, summary: Mapping[str, float]) -> None:
        """Take in the summary of a run that is closing. A value put straight there counts, but is no iteration."""
        others = dict(summary)
        value = others.pop(self._metric.name, None)
        has_own_value = self._this_run_has_value or self._earlier_run_had_value
        is_stale = has_own_value and value == self._inherited_summary.get(self._metric.name)
        ignored = self._ignored_value
        is_ignored = ignored is not None and (value == ignored or (math.isnan(ignored) and math.isnan(value or 0)))
        is_ignored |= self._metric.pattern is not None or (value is not None and self.scalars.has_given(value))
        if value is not None and not is_stale and not is_ignored:
            if self._is_from_tensorboard:
                self._session.drop_tensorboard_values()
            self._remember({self._metric.name: value})
            self._add_value(value, is_iteration=False)
        self._remember(others)
        self._earlier_run_had_value |= self._this_run_has_value
        self._this_run_has_value = False

    def warnings(self, is_final: bool) -> Iterator[str]:
        """Yield what the user should know so far. Some things are known only once the program has ended."""
        name = self._metric.name
        if self._wrong_type is not None:
            yield (
                f"Warning: the program logged the sweep's metric {name!r} as a {self._wrong_type}, which does not "
                "count. Log one number, as with float(value)."
            )
        if self._has_several_runs:
            yield (
                f"The program logs {name!r} in several W&B runs, and only the last of them gives the trial's value. "
                "With k folds, that should be the run that logs their mean."
            )
        if self._has_several_trainers and self._session.value_source != OWN_SOURCE and is_final:
            yield (
                f"The program logs {name!r} under several trainers, and only the last of them gives the trial's value. "
                "With k folds, pass their mean to isosweep.report or wandb.log."
            )
        if self._dropped_names and is_final:
            yield (
                f"Warning: a trial's record keeps {MAX_METRICS} metrics, with names of up to {MAX_METRIC_NAME} "
                f"characters. W&B gets them all, but the record leaves out {abridged(list(self._dropped_names))}."
            )
        if is_final and self._session.job.sweep.training.replace_trainer and not self._frameworks:
            yield _NOTHING_TO_REPLACE
        if fix := self._fix_for_missing_metric(is_final):
            problem = "it has no value" if self.scalars.ambiguity else "the program has not logged it"
            yield f"Warning: the sweep's metric is {name!r}, but {problem}. {fix}"

    @property
    def _is_from_tensorboard(self) -> bool:
        return self._session.value_source == TENSORBOARD_SOURCE

    def _change_stage(self, stage: str | None) -> None:
        """Drop the value of a stage that gives way to this one."""
        if stage is not None and stage != self._session.value_stage:
            if self._session.value_stage is not None:
                self._session.value = self._session.value_source = None
            self._session.value_stage = stage

    def _change_source(self, source: str) -> None:
        """Drop the value that a trainer has logged on the program's behalf, once another source logs."""
        if self._session.value_source not in (None, source):
            self._session.value = None
            self._has_several_trainers |= source != OWN_SOURCE
        self._session.value_source = source

    def _add_value(self, value: float, is_iteration: bool) -> None:
        self._session.has_diverged = not math.isfinite(value)
        if self._session.has_diverged:
            return
        if self._earlier_run_had_value and not self._this_run_has_value:
            # Each W&B run starts afresh, or a script that runs k folds would be scored by its luckiest.
            self._session.value = None
            self._has_several_runs = True
        self._session.add_value(value, is_iteration)
        self._this_run_has_value = True

    def _remember(self, numbers: Mapping[str, float]) -> None:
        is_replaced = self._session.job.sweep.training.replace_trainer
        for name, value in numbers.items():
            if name == STEP_KEY:  # We add this key to the run's rows, and it comes back in the summary.
                continue
            if is_replaced and name.startswith("trainer/") and name != self._metric.name:
                continue  # Our trainer's statistics come at other updates than the script's values. W&B has them.
            has_room = has_room_for(name, len(self._latest))
            if has_room or name in self._latest or name == self._metric.name:
                self._latest[name] = value
            elif len(self._dropped_names) < _MAX_DROPPED_NAMES:
                self._dropped_names[name] = None

    def _fix_for_missing_metric(self, is_final: bool) -> str | None:
        if self._wrong_type:
            return None
        if self.scalars.ambiguity and self._session.value is None:
            return self.scalars.ambiguity if is_final else None
        return fix_for_missing_metric(self._metric, list(self._latest), self._frameworks, is_final)
