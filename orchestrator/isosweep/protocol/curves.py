"""Defines the curves of a trial's other metrics, as an attempt sends them and as the report reads them."""

from bisect import bisect_left
from typing import Literal, Self

from pydantic import Field, model_validator

from isosweep.protocol.records import Message, NonNegativeInt64

MAX_CURVE_POINTS = 128
CurveAxis = Literal["updates", "step", "values"]
"""What a curve is drawn against: optimizer updates, the step that the script gave, or the count of its own values."""


class MetricCurve(Message):
    """Holds the values of one logged metric in one trial. A long series has been averaged over neighbouring values."""

    axis: CurveAxis
    x: list[float]
    y: list[float]


class MetricCurves(Message):
    """Holds the curves of what some trials have logged, apart from the sweep's own metric."""

    curves: dict[str, dict[int, MetricCurve]]
    """The curves by the metric's name, and then by the trial's number."""


class AttemptCurve(MetricCurve):
    """Holds all that one attempt has logged of one metric so far."""

    starts_at: float = 0
    """The `x` of the first value. On the axis `values`, where each attempt counts from 1, it is its iteration."""
    iterations: list[NonNegativeInt64] = Field(default_factory=list)
    """On the axis `values`, how many values of the sweep's metric the trial had given by each point."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.x) == len(self.y) <= MAX_CURVE_POINTS:
            raise ValueError(f"a curve needs an x for each y, and may have at most {MAX_CURVE_POINTS}")
        return self

    def after(self, earlier: "AttemptCurve") -> "AttemptCurve":
        """Return this curve behind the earlier attempts' one, without the points of those that this one has redone."""
        if earlier.axis != self.axis:
            return self
        positions = earlier.iterations if self.axis == "values" else earlier.x
        kept = bisect_left(positions, self.starts_at)
        offset = earlier.x[:kept][-1] if self.axis == "values" and kept and earlier.x else 0
        joined = {
            "x": earlier.x[:kept] + [offset + x for x in self.x],
            "y": earlier.y[:kept] + self.y,
            "iterations": earlier.iterations[:kept] + self.iterations,
        }
        return self.model_copy(update=joined)
