"""A program's value, from what it logs."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from isosweep.errors import suggest
from isosweep.protocol.agent_api import Report
from isosweep.sweepfile.schema import Sweep

_MOST_NAMES, _LONGEST_NAME = 500, 200
_MOST_LEFT_OUT = 10_000


class Score:
    """As in W&B, an iteration is one finite logged value of the metric."""

    def __init__(self, sweep: Sweep) -> None:
        self._metric, self._steps = sweep.objective, sweep.steps
        self.iterations = 0
        self.value: float | None = None
        self.updates: int | None = None
        """Known only if it trains with our trainer."""
        self._latest: dict[str, float] = {}
        self._left_out: dict[str, None] = {}
        self._wrong_type: str | None = None
        self._inherited: Mapping[str, float] = {}
        self._has_closed_a_run = self._has_several_runs = False
        self._is_from_this_run = False
        """Whether the value has been logged since the latest run was closed."""

    @property
    def state(self) -> dict[str, Any]:
        return {"iterations": self.iterations, "value": self.value}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.iterations, self.value = state.get("iterations", 0), state.get("value")

    @property
    def progress(self) -> int:
        return self.iterations if self.updates is None else self.updates

    @property
    def has_diverged(self) -> bool:
        """Whether the metric's latest value is not finite."""
        return not math.isfinite(self._latest.get(self._metric.name, 0))

    @property
    def result(self) -> float | None:
        """None if it has diverged with nothing to show for itself."""
        return None if self.has_diverged and self._metric.summary == "last" else self.value

    def hear(self, numbers: Mapping[str, float], wrong_type: str | None = None) -> Report | None:
        """What to tell the controller, if anything. `wrong_type` is the metric's, if that was no number."""
        self._remember(numbers)
        self._wrong_type = self._wrong_type or wrong_type
        if not math.isfinite(value := numbers.get(self._metric.name, math.nan)):
            return None
        self.iterations += 1
        self._count(value)
        index = bisect_left(self._steps, self.iterations - 1)
        if index == len(self._steps) or self._steps[index] != self.iterations - 1:
            return None
        finite = {name: number for name, number in self._latest.items() if math.isfinite(number)}
        return Report(step=index, value=value, result=self.value, updates=self.progress, metrics=finite)

    def hear_inherited(self, numbers: Mapping[str, float]) -> None:
        """Take note of the summary that a resumed run starts with, which is not this run's own result."""
        self._inherited = numbers

    def hear_summary(self, numbers: Mapping[str, float]) -> None:
        """Take in the summary of a run that is closing. A value put straight there counts, but is no iteration."""
        name = self._metric.name
        is_stale = numbers.get(name) == self._inherited.get(name) and (self._is_from_this_run or self._has_closed_a_run)
        if name in numbers and not is_stale:
            self._remember({name: numbers[name]})
            if math.isfinite(numbers[name]):
                self._count(numbers[name])
        self._remember({key: value for key, value in numbers.items() if key != name})
        self._has_closed_a_run, self._is_from_this_run = self._has_closed_a_run or self._is_from_this_run, False

    def warnings(self, is_final: bool) -> Iterator[str]:
        """Give what the user should know so far."""
        name = self._metric.name
        if self._wrong_type is not None:
            yield (
                f"Warning: the program logged the sweep's metric {name!r} as a {self._wrong_type}, which does not "
                "count. Log one number, as with float(value)."
            )
        if self._has_several_runs:
            yield (
                f"Warning: the program logs {name!r} in several W&B runs, and only the last of them gives the trial's "
                "value. For k folds, log their mean in a last run."
            )
        if self._left_out and is_final:
            yield (
                f"Warning: a trial's record keeps {_MOST_NAMES} metrics, with names of up to {_LONGEST_NAME} "
                f"characters. W&B gets them all, but the record leaves out {_listed(list(self._left_out))}."
            )
        if doubt := self.doubt(is_final):
            yield doubt

    def _count(self, value: float) -> None:
        """Each run starts afresh, or a script that runs k folds would be scored by its luckiest."""
        starts_afresh = self._has_closed_a_run and not self._is_from_this_run
        self._has_several_runs |= starts_afresh
        self.value = self._metric.result(None if starts_afresh else self.value, value)
        self._is_from_this_run = True

    def doubt(self, is_final: bool) -> str | None:
        """A warning if the metric has not been logged. Before the end, only if the same name is, spelt otherwise."""
        name = self._metric.name
        if not name or name in self._latest or self._wrong_type:
            return None
        if alike := [other for other in self._latest if _letters(other) == _letters(name)]:
            fix = f"Did you mean {alike[0]!r}?"
        elif not is_final:
            return None
        elif self._latest:
            fix = suggest(name, get_close_matches(name, self._latest, n=20, cutoff=0))
        else:
            fix = "Pass it to wandb.log or isosweep.report. If it does, let its Python keep the agent's PYTHONPATH."
        return f"Warning: the sweep's metric is {name!r}, but the program has not logged it. {fix}"

    def _remember(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            has_room = len(self._latest) < _MOST_NAMES and len(name) <= _LONGEST_NAME and name.isprintable()
            if has_room or name in self._latest or name == self._metric.name:
                self._latest[name] = value
            elif len(self._left_out) < _MOST_LEFT_OUT:
                self._left_out[name] = None


def _listed(names: list[str]) -> str:
    """Name the first few and the last few, since a script's own few keys tend to come before or after its many."""
    quoted = [repr(name[:60]) for name in names]
    if len(quoted) <= 10:
        return ", ".join(quoted)
    return f"{', '.join(quoted[:5])}, {', '.join(quoted[-5:])} and others"


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
