"""Defines `training.budget`, which may be a ladder of budgets, and says how many trials each rung gets."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from isosweep.sweepfile.fields import Count, Positive, Section, validation_error

_MAX_RUNGS = 10
_MAX_EXACT_COUNT = 10**12
"""More trials than any sweep runs. Beyond it, floats could not count them one by one."""


def _one_or_ladder(number_type: Any) -> BeforeValidator:
    """Return a validator that takes one number, or sorts a list of them. A union would report each error twice."""
    one: TypeAdapter[Any] = TypeAdapter(number_type)
    several: TypeAdapter[Any] = TypeAdapter(list[number_type])

    def validate(value: Any) -> Any:
        if not isinstance(value, list):
            return value if value is None else one.validate_python(value)
        if not 1 <= len(value) <= _MAX_RUNGS:
            raise validation_error(f"a ladder has 1 to {_MAX_RUNGS} budgets, as in [1000, 4000, 16000].")
        rungs = sorted(several.validate_python(value))
        if len(set(rungs)) < len(rungs):
            raise validation_error("a budget is listed twice. Remove one, and write numbers without commas in them.")
        return rungs if len(rungs) > 1 else rungs[0]

    return BeforeValidator(validate)


class Budget(Section):
    """Says how long each of a recipe's trials trains. Give `units`, `updates` or `epochs`. A list is a ladder."""

    units: Annotated[Positive | list[Positive] | None, _one_or_ladder(Positive)] = Field(
        None, description="How much data a trial sees, in the unit of notional_batch."
    )
    updates: Annotated[Count | list[Count] | None, _one_or_ladder(Count)] = Field(
        None, description="How many optimizer steps a trial makes."
    )
    epochs: Annotated[Count | list[Count] | None, _one_or_ladder(Count)] = Field(
        None, description="How many passes a trial makes over its training loader."
    )

    @model_validator(mode="after")
    def _check_exactly_one(self) -> Self:
        if [self.units, self.updates, self.epochs].count(None) != 2:
            raise validation_error(
                "give either units (data seen, in the notional batch's unit), updates or epochs, as in {units: 4000}."
            )
        return self

    @property
    def key(self) -> Literal["units", "updates", "epochs"]:
        """The unit in which the budget is given, which is its key in the sweep file."""
        if self.epochs is not None:
            return "epochs"
        return "updates" if self.units is None else "units"

    @property
    def rungs(self) -> list[float]:
        """The budgets in ascending order. Without a ladder there is one."""
        given = getattr(self, self.key)
        return given if isinstance(given, list) else [given]

    def single(self, amount: float) -> "Budget":
        """Return a budget of that amount in the same unit, with no ladder."""
        if self.key == "units":
            return Budget(units=amount)
        return Budget.model_validate({self.key: max(1, round(amount))})


def share_trials(rungs: Sequence[float], total: int) -> list[int]:
    """Return how many of `total` trials each rung gets. There must be at least as many trials as rungs."""
    counts = []
    trials_above = 0
    for index in range(len(rungs) - 1, 0, -1):
        count = max(1, math.floor(total * _share_of_trials(rungs, index) + 0.5))
        count = min(count, total - trials_above - index)  # Each rung below needs one.
        counts.append(count)
        trials_above += count
    return [total - trials_above, *reversed(counts)]


def trials_for_lowest(rungs: Sequence[float], lowest_count: int) -> int:
    """Return the smallest total of trials that gives the lowest rung that many."""
    lowest_count = min(lowest_count, _MAX_EXACT_COUNT)
    estimate = int((lowest_count - len(rungs)) / _share_of_trials(rungs, 0))
    total = max(len(rungs), estimate)
    while share_trials(rungs, total)[0] < lowest_count:
        total += 1
    return total


def trials_for_data(rungs: Sequence[float], full_trials: float) -> int:
    """Return the largest total of trials that see no more than that many times the top rung's data, or 0."""
    data = full_trials * rungs[-1] * (1 + 1e-9)

    def is_too_many(total: int) -> bool:
        return sum(count * rung for count, rung in zip(share_trials(rungs, total), rungs, strict=True)) > data

    totals = range(len(rungs), _MAX_EXACT_COUNT)
    # The data nearly always rises with the total. Where rounding makes it fall, a few larger totals may fit too.
    end = bisect_left(totals, True, key=is_too_many) + len(rungs)
    return next((total for total in reversed(totals[:end]) if not is_too_many(total)), 0)


def _share_of_trials(rungs: Sequence[float], index: int) -> float:
    """Return a rung's share, which goes as one over the square root of its budget.

    Giving each rung the same amount of data would leave the top one too few trials to show where its best lies.
    """
    return (1 / math.sqrt(rungs[index])) / sum(1 / math.sqrt(rung) for rung in rungs)
