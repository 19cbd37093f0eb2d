"""A program's value, from what it logs."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from isosweep.errors import suggest
from isosweep.protocol.agents import Report
from isosweep.sweepfile.schema import Sweep

_MOST_NAMES, _LONGEST_NAME = 500, 200


class Score:
    """As in W&B, an iteration is one finite logged value of the metric."""

    def __init__(self, sweep: Sweep) -> None:
        self._metric, self._steps = sweep.objective, sweep.steps
        self.iterations = 0
        self.value: float | None = None
        self.updates: int | None = None
        """Known only if it trains with our trainer."""
        self._latest: dict[str, float] = {}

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

    def hear(self, numbers: Mapping[str, float]) -> Report | None:
        """What to tell the controller, if anything."""
        self._remember(numbers)
        if not math.isfinite(value := numbers.get(self._metric.name, math.nan)):
            return None
        self.iterations, self.value = self.iterations + 1, self._metric.result(self.value, value)
        index = bisect_left(self._steps, self.iterations - 1)
        if index == len(self._steps) or self._steps[index] != self.iterations - 1:
            return None
        finite = {name: number for name, number in self._latest.items() if math.isfinite(number)}
        return Report(step=index, value=value, result=self.value, updates=self.progress, metrics=finite)

    def hear_summary(self, numbers: Mapping[str, float]) -> None:
        """A value that was put straight into W&B's summary counts, but is no iteration."""
        self._remember(numbers)
        if math.isfinite(value := numbers.get(self._metric.name, math.nan)):
            self.value = self._metric.result(self.value, value)

    def doubt(self, is_final: bool) -> str | None:
        """A warning if the metric has not been logged. Before the end, only if the same name is, spelt otherwise."""
        name = self._metric.name
        if not name or name in self._latest:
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


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
