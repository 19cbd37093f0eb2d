"""One parameter's distribution, with W&B's meaning."""

import math
import random
from decimal import Decimal
from typing import Any, Literal, Self

from pydantic import JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator

from isosweep.sweepfile.base import Number, Section, mistake

Distribution = Literal[
    "constant", "categorical", "int_uniform", "uniform", "q_uniform", "log_uniform_values", "q_log_uniform_values"
]
_MAX_GRID = 1_000_000


class Parameter(Section):
    distribution: Distribution | None = None
    value: JsonValue = None
    values: list[JsonValue] | None = None
    min: Number | None = None
    max: Number | None = None
    q: Number | None = None

    @model_serializer(mode="wrap")
    def _as_written(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """`value: null` is a constant, so absent keys must stay absent."""
        return {"distribution": self.kind} | {k: v for k, v in handler(self).items() if k in self._given}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self._given:
            raise mistake("say what to try: {value: X}, {values: [X, Y]}, or {min: A, max: B}.")
        needed = {"constant": {"value"}, "categorical": {"values"}}.get(self.kind, {"min", "max"})
        for key in sorted(self._given - needed - ({"q"} if self.is_quantised else set())):
            fix = "Use q_uniform or q_log_uniform_values." if key == "q" and "min" in needed else "Remove it."
            raise mistake(f"a {self.kind} parameter does not take {key}. {fix}", key)
        for key in sorted(needed - self._given):
            raise mistake(f"a {self.kind} parameter needs {key}. Add it.", key)
        if self.values == []:
            raise mistake("the list is empty. Give at least one value.", "values")
        if "min" in needed:
            self._check_range()
        return self

    def _check_range(self) -> None:
        low, high = self._range
        if low >= high:
            raise mistake(f"min ({low}) must be below max ({high}). Swap them, or write {{value: {low}}}.", "min")
        if self.is_log and low <= 0:
            raise mistake(f"a logarithmic range must start above 0, not at {low}. Raise min.", "min")
        if self.kind == "int_uniform" and not (isinstance(low, int) and isinstance(high, int)):
            raise mistake("int_uniform needs whole numbers. Drop the decimals, or use uniform.", "min")
        if self.q is not None and self.q <= 0:
            raise mistake(f"q is the step between values and must be above 0, not {self.q}.", "q")

    @property
    def _given(self) -> set[str]:
        keys = self.model_fields_set - {"distribution"}
        return {key for key in keys if key == "value" or getattr(self, key) is not None}

    @property
    def _range(self) -> tuple[float, float]:
        return self.min or 0, self.max or 0

    @property
    def kind(self) -> Distribution:
        if self.distribution is not None:
            return self.distribution
        if self._given & {"value", "values"}:
            return "constant" if "value" in self._given else "categorical"
        return "int_uniform" if isinstance(self.min, int) and isinstance(self.max, int) else "uniform"

    @property
    def is_log(self) -> bool:
        return "log" in self.kind

    @property
    def is_quantised(self) -> bool:
        return self.kind.startswith("q_")

    @property
    def choices(self) -> list[JsonValue] | None:
        """The listed values; None for a range."""
        return [self.value] if self.kind == "constant" else self.values

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and greatest value of a range. Rounding to q can take them past min and max."""
        return self.snap(self._range[0]), self.snap(self._range[1])

    def snap(self, value: float) -> float:
        """The value of the range that is nearest to `value`. It is an int if q, or both bounds, were written so."""
        value = min(max(value, self._range[0]), self._range[1])
        if self.kind == "int_uniform":
            return round(value)
        if not self.is_quantised:
            return float(value)
        q = self.q or 1.0
        return round(value / q) * q if isinstance(q, int) else float(round(value / q) * Decimal(repr(q)))

    def draw(self, rng: random.Random) -> JsonValue:
        quantile, (low, high) = rng.random(), self._range
        if self.choices is not None:
            return self.choices[int(quantile * len(self.choices))]
        if self.kind == "int_uniform":
            return int(low) + int(quantile * (high - low + 1))
        return self.snap(low * (high / low) ** quantile if self.is_log else low + quantile * (high - low))

    def grid(self) -> list[JsonValue] | None:
        """What a grid search tries; None if that is not a short list. As in W&B, q_uniform stops short of max."""
        if self.choices is not None:
            return list(
                {(isinstance(v, bool), v if isinstance(v, int | float) else repr(v)): v for v in self.choices}.values()
            )
        (low, high), step = self._range, (self.q or 1.0) if self.is_quantised else 1
        count = math.ceil((high - low) / step - 1e-9) + (self.kind == "int_uniform")
        if self.kind not in ("int_uniform", "q_uniform") or count > _MAX_GRID:
            return None
        return [round(low + index * step, 12) for index in range(count)]
