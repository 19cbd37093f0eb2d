"""One parameter, with W&B's meaning."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator

from isosweep.sweepfile.distributions import SHAPES, Shape
from isosweep.sweepfile.fields import Number, Section, Value, validation_error

Distribution = Literal[
    "constant",
    "categorical",
    "categorical_w_probabilities",
    "int_uniform",
    "uniform",
    "q_uniform",
    "log_uniform",
    "log_uniform_values",
    "q_log_uniform",
    "q_log_uniform_values",
    "inv_log_uniform",
    "inv_log_uniform_values",
    "normal",
    "q_normal",
    "log_normal",
    "q_log_normal",
    "beta",
    "q_beta",
]
TAIL = 0.001
"""A guided search keeps this far, as a quantile, from the ends of a normal or beta distribution."""

_LISTS = {"constant": {"value"}, "categorical": {"values"}, "categorical_w_probabilities": {"values", "probabilities"}}
_FAR_TAIL = 1e-12
_MAX_GRID = 1_000_000


def keys_of(kind: str) -> tuple[set[str], set[str]]:
    """The keys that a distribution needs, and those that it may have too."""
    if kind in _LISTS:
        return _LISTS[kind], set()
    shape = SHAPES[kind.removeprefix("q_")]
    return set(shape.keys) - set(shape.defaults), set(shape.defaults) | ({"q"} if kind.startswith("q_") else set())


def identity(value: JsonValue) -> Hashable:
    """As in W&B, 1 is 1.0, but not true."""
    return isinstance(value, bool), value if isinstance(value, int | float) else repr(value)


class Parameter(Section):
    distribution: Distribution | None = Field(None, description="Inferred from value, values, or min and max.")
    value: Value = None
    values: list[Value] | None = None
    probabilities: list[Annotated[Number, Field(ge=0)]] | None = None
    min: Number | None = None
    max: Number | None = None
    q: Number | None = Field(None, description="Values are rounded to a multiple of this. Default: 1.")
    mu: Number | None = None
    sigma: Number | None = None
    a: Number | None = None
    b: Number | None = None
    when: dict[str, Value] | None = Field(
        None, description="It exists only if each of these parameters has this value, or one in this list."
    )

    @classmethod
    def _spelt_out(cls, values: Any) -> Any:
        if not isinstance(values, dict | cls):
            form = "values" if isinstance(values, list) else "value"
            raise validation_error(f"a parameter needs a key for its value. Write {{{form}: {values}}}.")
        members = [values[key] for key in values if key not in cls.model_fields] if isinstance(values, dict) else []
        if members and all(isinstance(member, dict) for member in members):
            raise validation_error("a group's members go under a `parameters:` key. Add it, and indent them.")
        return values

    @model_serializer(mode="wrap")
    def _as_written(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """`value: null` is a constant, so absent keys must stay absent."""
        kept = self._given | ({"when"} if self.when else set())
        return {"distribution": self.kind} | {key: value for key, value in handler(self).items() if key in kept}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.distribution is None and not self._given & {"value", "values", "min", "max"}:
            raise validation_error(self._what_to_write())
        needed, optional = keys_of(self.kind)
        for key in sorted(self._given - needed - optional):
            fitting = [kind for kind in get_args(Distribution) if self._given <= set.union(*keys_of(kind))]
            fix = (
                f"Remove it, or set distribution to {' or '.join(fitting[:1] if 'values' in self._given else fitting)}."
                if fitting
                else "Remove it."
            )
            raise validation_error(f"{self.kind} does not take {key}. {fix}", key)
        for key in sorted(needed - self._given):
            raise validation_error(f"{self.kind} needs {key}. Add it.", key)
        if self.kind in _LISTS:
            self._check_list()
        else:
            self._check_range()
        return self

    def _what_to_write(self) -> str:
        if self._given & {"mu", "sigma", "a", "b"}:
            return f"say which distribution, as in distribution: {'beta' if self._given & {'a', 'b'} else 'normal'}."
        return "say what to try: {value: X}, {values: [X, Y]}, or {min: A, max: B}."

    def _check_list(self) -> None:
        if self.values == []:
            raise validation_error("the list is empty. Give at least one value.", "values")
        if (odds := self.probabilities) is not None and len(odds) != len(self.values or ()):
            raise validation_error(f"give one for each of the {len(self.values or ())} values.", "probabilities")
        if odds is not None and not math.isclose(sum(odds), 1, abs_tol=1.001e-5):
            raise validation_error(f"these must add up to 1, not {sum(odds):g}.", "probabilities")

    def _check_range(self) -> None:
        first, second = self._arguments
        if self.is_bounded and first >= second:
            raise validation_error(
                f"min ({first}) must be below max ({second}). Swap them, or write {{value: {first}}}.", "min"
            )
        if self.kind.endswith("_values") and first <= 0:
            raise validation_error(f"a logarithmic range must start above 0, not at {first}. Raise min.", "min")
        if self.kind == "int_uniform" and not (isinstance(first, int) and isinstance(second, int)):
            raise validation_error("int_uniform needs whole numbers. Drop the decimals, or use uniform.", "min")
        if self.sigma is not None and self.sigma < 0:
            raise validation_error(f"this must be 0 or more, not {self.sigma}.", "sigma")
        for key in ("q", "a", "b"):
            if (number := getattr(self, key)) is not None and number <= 0:
                raise validation_error(f"this must be above 0, not {number}.", key)
        try:
            is_finite = math.isfinite(self.extremes[1] - self.extremes[0])
        except (OverflowError, ValueError):
            is_finite = False
        if not is_finite:
            exponents = f"Its bounds are exponents of e: for values, use {self.kind}_values."
            fix = exponents if self.has_exponents else "Narrow the range."
            raise validation_error(f"this {self.kind} gives numbers too large to hold. {fix}", self._shape.keys[1])

    @property
    def _given(self) -> set[str]:
        keys = self.model_fields_set - {"distribution", "when"}
        return {key for key in keys if key == "value" or getattr(self, key) is not None}

    @property
    def _shape(self) -> Shape:
        return SHAPES[self.kind.removeprefix("q_")]

    @property
    def _arguments(self) -> list[float]:
        shape = self._shape
        return [shape.defaults[key] if getattr(self, key) is None else getattr(self, key) for key in shape.keys]

    @property
    def _step(self) -> int | float:
        """An int if it is whole, for then so are the values."""
        return int(self.q or 1) if (self.q or 1) % 1 == 0 else self.q or 1

    @property
    def kind(self) -> Distribution:
        if self.distribution is not None:
            return self.distribution
        if "value" in self.model_fields_set:
            return "constant"
        if self.values is not None:
            return "categorical" if self.probabilities is None else "categorical_w_probabilities"
        return "int_uniform" if isinstance(self.min, int) and isinstance(self.max, int) else "uniform"

    @property
    def is_log(self) -> bool:
        return "log" in self.kind

    @property
    def is_quantised(self) -> bool:
        return self.kind.startswith("q_")

    @property
    def is_bounded(self) -> bool:
        return "uniform" in self.kind

    @property
    def has_exponents(self) -> bool:
        """Whether min and max are natural logarithms."""
        return self.kind.endswith("log_uniform")

    @property
    def choices(self) -> list[JsonValue] | None:
        """The listed values that can come up, each once; None for a range."""
        if self.kind == "constant":
            return [self.value]
        if self.values is None:
            return None
        distinct: dict[Hashable, JsonValue] = {}
        for value, odds in zip(self.values, self.probabilities or [1] * len(self.values), strict=True):
            if odds:
                distinct.setdefault(identity(value), value)
        return list(distinct.values())

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and greatest value of a range. Rounding to q can take them past min and max."""
        return self.number_at(0), self.number_at(1)

    def at(self, quantile: float) -> JsonValue:
        if self.values is None:
            return self.value if self.kind == "constant" else self.number_at(quantile)
        sums = list(accumulate(self.probabilities or [1] * len(self.values)))
        return self.values[bisect_left(sums, max(quantile, _FAR_TAIL) * sums[-1])]

    def number_at(self, quantile: float) -> float:
        first, second = self._arguments
        if self.kind == "int_uniform":
            return min(int(first) + max(math.ceil(quantile * (second - first + 1)) - 1, 0), int(second))
        if not self.is_bounded:
            quantile = min(max(quantile, _FAR_TAIL), 1 - _FAR_TAIL)
        value = self._shape.at(quantile, first, second)
        if self.is_bounded and not self.has_exponents:
            value = second if quantile == 1 else min(value, second)  # whatever the arithmetic's rounding
        return self._rounded(value)

    def quantile_of(self, value: float) -> float:
        return min(max(self._shape.quantile(value, *self._arguments), 0), 1)

    def snap(self, value: float) -> float:
        """The value of the range that is nearest to `value`."""
        low, high = self.extremes
        return self._rounded(min(max(value, low), high))

    def _rounded(self, value: float) -> float:
        if self.kind == "int_uniform":
            return round(value)
        return self._multiple(round(value / self._step)) if self.is_quantised else float(value)

    def _multiple(self, count: int) -> float:
        step = self._step
        return count * step if isinstance(step, int) else float(count * Decimal(repr(step)))

    def points(self) -> Sequence[JsonValue] | None:
        """Every value that it takes, but for far tails; None if it is continuous, or nearly."""
        if (choices := self.choices) is not None:
            return choices
        if not self.is_quantised and self.kind != "int_uniform":
            return None
        ends = (0, 1) if self.is_bounded else (TAIL, 1 - TAIL)
        first, last = (round(self.number_at(end) / self._step) for end in ends)
        return [self._multiple(count) for count in range(first, last + 1)] if last - first < _MAX_GRID // 10 else None

    def grid(self) -> Sequence[JsonValue] | None:
        """What a grid search tries; None if that is not a short list. As in W&B, q_uniform stops short of max."""
        if self.kind not in ("int_uniform", "q_uniform"):
            return self.choices
        (low, high), step = self._arguments, self._step
        count = math.ceil((high - low) / step - 1e-9) + (self.kind == "int_uniform")
        low = int(low) if low % 1 == 0 and isinstance(step, int) else low
        return [round(low + index * step, 12) for index in range(count)] if count <= _MAX_GRID else None
