"""Defines one parameter of a sweep: the keys that it takes, and the values that it gives, as in W&B.

A parameter is either a list of values or a numeric range. `distributions` has the formulas of the ranges.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator

from isosweep.sweepfile.distributions import NUMERIC_DISTRIBUTIONS, NumericDistribution
from isosweep.sweepfile.fields import Number, Section, Value, validation_error

DistributionName = Literal[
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
TAIL_QUANTILE = 0.001
"""A guided search keeps this far, as a quantile, from the ends of a normal or beta distribution."""

_LIST_KEYS = {
    "constant": {"value"},
    "categorical": {"values"},
    "categorical_w_probabilities": {"values", "probabilities"},
}
_MIN_QUANTILE = 1e-12
"""Stands for the quantile 0, at which a normal is infinite, and a value of probability 0 would be drawn."""
_MAX_GRID_VALUES = 1_000_000
_MAX_DISCRETE_VALUES = 100_000


class Parameter(Section):
    """Says which values to try for one parameter: a `value`, a list of `values`, or a distribution."""

    distribution: DistributionName | None = Field(
        None, description="How values are drawn. By default it follows from value, values, or min and max."
    )
    value: Value = None
    values: list[Value] | None = None
    probabilities: list[Annotated[Number, Field(ge=0)]] | None = None
    min: Number | None = None
    max: Number | None = None
    q: Number | None = Field(None, description="The step to which drawn values are rounded. Default: 1.")
    mu: Number | None = None
    sigma: Number | None = None
    a: Number | None = None
    b: Number | None = None
    when: dict[str, Value] | None = Field(
        None, description="The parameter exists only if each one named here has the given value, or one in the list."
    )

    @property
    def kind(self) -> DistributionName:
        """The distribution's name, which is inferred from the other keys if the file does not give it."""
        if self.distribution is not None:
            return self.distribution
        if "value" in self.model_fields_set:
            return "constant"
        if self.values is not None:
            return "categorical" if self.probabilities is None else "categorical_w_probabilities"
        return "int_uniform" if isinstance(self.min, int) and isinstance(self.max, int) else "uniform"

    @property
    def is_log(self) -> bool:
        """Whether the values are spread on a logarithmic scale."""
        return "log" in self.kind

    @property
    def is_quantised(self) -> bool:
        """Whether the values are rounded to multiples of `q`."""
        return self.kind.startswith("q_")

    @property
    def is_bounded(self) -> bool:
        """Whether this is a range with `min` and `max`."""
        return "uniform" in self.kind

    @property
    def bounds_are_exponents(self) -> bool:
        """Whether `min` and `max` are natural logarithms of the values."""
        return self.kind.endswith("log_uniform")

    @property
    def choices(self) -> list[JsonValue] | None:
        """The listed values that can be drawn, each once, or None for a range."""
        if self.kind == "constant":
            return [self.value]
        if self.values is None:
            return None
        distinct: dict[Hashable, JsonValue] = {}
        for value, weight in zip(self.values, self._weights, strict=True):
            if weight:
                distinct.setdefault(value_key(value), value)
        return list(distinct.values())

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value of a range. Rounding to `q` can take them past `min` and `max`."""
        return self.number_at(0), self.number_at(1)

    def value_at(self, quantile: float) -> JsonValue:
        """Return the value at a quantile from 0 to 1. A uniform random quantile gives a draw from the distribution."""
        if self.values is None:
            return self.value if self.kind == "constant" else self.number_at(quantile)
        cumulative = list(accumulate(self._weights))
        index = bisect_left(cumulative, max(quantile, _MIN_QUANTILE) * cumulative[-1])
        return self.values[index]

    def number_at(self, quantile: float) -> float:
        """Return a range's value at a quantile from 0 to 1."""
        first, second = self._arguments
        if self.kind == "int_uniform":
            count = second - first + 1
            index = max(math.ceil(quantile * count) - 1, 0)
            return min(int(first) + index, int(second))
        if not self.is_bounded:
            quantile = min(max(quantile, _MIN_QUANTILE), 1 - _MIN_QUANTILE)
        value = self._numeric_distribution.value_at(quantile, first, second)
        if self.is_bounded and not self.bounds_are_exponents:
            # The range ends exactly at max, whichever way the arithmetic has rounded.
            value = second if quantile == 1 else min(value, second)
        return self._round(value)

    def quantile_of(self, value: float) -> float:
        """Return the quantile, from 0 to 1, at which a range has `value`."""
        quantile = self._numeric_distribution.quantile_of(value, *self._arguments)
        return min(max(quantile, 0), 1)

    def nearest_value(self, value: float) -> float:
        """Return the value of a range that is nearest to `value`."""
        low, high = self.extremes
        return self._round(min(max(value, low), high))

    def discrete_values(self) -> Sequence[JsonValue] | None:
        """Return every value that can be drawn, far tails aside, or None if the range is continuous or nearly so."""
        choices = self.choices
        if choices is not None:
            return choices
        if not self.is_quantised and self.kind != "int_uniform":
            return None
        tail = 0 if self.is_bounded else TAIL_QUANTILE
        first = round(self.number_at(tail) / self._step)
        last = round(self.number_at(1 - tail) / self._step)
        if last - first >= _MAX_DISCRETE_VALUES:
            return None
        return [self._times_step(count) for count in range(first, last + 1)]

    def grid(self) -> Sequence[JsonValue] | None:
        """Return the values that a grid search tries, or None if they cannot be listed or are too many.

        As in W&B, `q_uniform` steps from `min` and stops short of `max`.
        """
        if self.kind not in ("int_uniform", "q_uniform"):
            return self.choices
        low, high = self._arguments
        step = self._step
        count = math.ceil((high - low) / step - 1e-9)
        if self.kind == "int_uniform":
            count += 1
        if count > _MAX_GRID_VALUES:
            return None
        if low % 1 == 0 and isinstance(step, int):
            low = int(low)
        return [round(low + index * step, 12) for index in range(count)]

    @property
    def _given_keys(self) -> set[str]:
        """The distribution's keys that the file sets. Only for `value` does null count as set."""
        keys = self.model_fields_set - {"distribution", "when"}
        return {key for key in keys if key == "value" or getattr(self, key) is not None}

    @property
    def _weights(self) -> Sequence[float]:
        return self.probabilities or [1] * len(self.values or ())

    @property
    def _numeric_distribution(self) -> NumericDistribution:
        return NUMERIC_DISTRIBUTIONS[self.kind.removeprefix("q_")]

    @property
    def _arguments(self) -> list[float]:
        """A range's two arguments, such as `min` and `max`, with defaults filled in."""
        distribution = self._numeric_distribution
        arguments = []
        for key in distribution.keys:
            given = getattr(self, key)
            arguments.append(distribution.defaults[key] if given is None else given)
        return arguments

    @property
    def _step(self) -> int | float:
        """The value of `q`. It is an int if it is whole, which makes the values ints too."""
        step = self.q or 1
        return int(step) if step % 1 == 0 else step

    def _round(self, value: float) -> float:
        if self.kind == "int_uniform":
            return round(value)
        if self.is_quantised:
            return self._times_step(round(value / self._step))
        return float(value)

    def _times_step(self, count: int) -> float:
        """Return `count` times `q` in decimal arithmetic, so that 3 times 0.1 is 0.3."""
        step = self._step
        return count * step if isinstance(step, int) else float(count * Decimal(repr(step)))

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Refuse the two shorter forms that people try, a bare value and a group without `parameters`."""
        if isinstance(values, cls):
            return values
        if not isinstance(values, dict):
            missing_key = "values" if isinstance(values, list) else "value"
            raise validation_error(f"a parameter needs a key for its value. Write {{{missing_key}: {values}}}.")
        members = [value for key, value in values.items() if key not in cls.model_fields]
        if members and all(isinstance(member, dict) for member in members):
            raise validation_error("a group's members go under a `parameters:` key. Add it, and indent them.")
        return values

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Write only the keys that are set. An absent `value` must stay absent, since `value: null` is a constant."""
        keys = self._given_keys
        if self.when:
            keys.add("when")
        given = {key: value for key, value in handler(self).items() if key in keys}
        return {"distribution": self.kind} | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_distribution_is_known()
        self._check_keys_fit_distribution()
        if self.kind in _LIST_KEYS:
            self._check_list()
        else:
            self._check_range()
        return self

    def _check_distribution_is_known(self) -> None:
        given = self._given_keys
        if self.distribution is not None or given & {"value", "values", "min", "max"}:
            return
        if given & {"a", "b"}:
            raise validation_error("say which distribution, as in distribution: beta.")
        if given & {"mu", "sigma"}:
            raise validation_error("say which distribution, as in distribution: normal.")
        raise validation_error("say what to try: {value: X}, {values: [X, Y]}, or {min: A, max: B}.")

    def _check_keys_fit_distribution(self) -> None:
        given = self._given_keys
        required, optional = distribution_keys(self.kind)
        if unexpected := given - required - optional:
            key = min(unexpected)
            fitting = [name for name in get_args(DistributionName) if given <= set.union(*distribution_keys(name))]
            if "values" in given:
                fitting = fitting[:1]
            fix = f"Remove it, or set distribution to {' or '.join(fitting)}." if fitting else "Remove it."
            raise validation_error(f"{self.kind} does not take {key}. {fix}", key)
        if missing := required - given:
            key = min(missing)
            raise validation_error(f"{self.kind} needs {key}. Add it.", key)

    def _check_list(self) -> None:
        if self.values == []:
            raise validation_error("the list is empty. Give at least one value.", "values")
        if self.probabilities is None:
            return
        count = len(self.values or ())
        if len(self.probabilities) != count:
            raise validation_error(f"give one for each of the {count} values.", "probabilities")
        total = sum(self.probabilities)
        if not math.isclose(total, 1, abs_tol=1.001e-5):
            raise validation_error(f"these must add up to 1, not {total:g}.", "probabilities")

    def _check_range(self) -> None:
        first, second = self._arguments
        if self.is_bounded and first >= second:
            message = f"min ({first}) must be below max ({second}). Swap them, or write {{value: {first}}}."
            raise validation_error(message, "min")
        if self.kind.endswith("_values") and first <= 0:
            raise validation_error(f"a logarithmic range must start above 0, not at {first}. Raise min.", "min")
        if self.kind == "int_uniform" and not (isinstance(first, int) and isinstance(second, int)):
            raise validation_error("int_uniform needs whole numbers. Drop the decimals, or use uniform.", "min")
        if self.sigma is not None and self.sigma < 0:
            raise validation_error(f"this must be 0 or more, not {self.sigma}.", "sigma")
        for key in ("q", "a", "b"):
            number = getattr(self, key)
            if number is not None and number <= 0:
                raise validation_error(f"this must be above 0, not {number}.", key)
        if not self._has_finite_width():
            fix = "Narrow the range."
            if self.bounds_are_exponents:
                fix = f"Its bounds are exponents of e: for values, use {self.kind}_values."
            second_key = self._numeric_distribution.keys[1]
            raise validation_error(f"this {self.kind} gives numbers too large to hold. {fix}", second_key)

    def _has_finite_width(self) -> bool:
        try:
            low, high = self.extremes
            return math.isfinite(high - low)
        except (OverflowError, ValueError):
            return False


def distribution_keys(name: str) -> tuple[set[str], set[str]]:
    """Return the keys that a distribution requires, and those that are optional."""
    if name in _LIST_KEYS:
        return _LIST_KEYS[name], set()
    distribution = NUMERIC_DISTRIBUTIONS[name.removeprefix("q_")]
    optional = set(distribution.defaults)
    if name.startswith("q_"):
        optional.add("q")
    return set(distribution.keys) - optional, optional


def value_key(value: JsonValue) -> Hashable:
    """Return a hashable key by which parameter values are compared. As in W&B, 1 equals 1.0, but not true."""
    comparable = value if isinstance(value, int | float) else repr(value)
    return isinstance(value, bool), comparable
