"""The `training` section: what every trial of a sweep shares.

The `metric` section.

The `early_terminate` and `pruner` sections.

Which of a program's logged values the controller hears of, so that logging at every step costs it little.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from isosweep.errors import suggest
from isosweep.sweepfile.fields import Count, Duration, Number, Positive, Section, validation_error

FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
Precision = Literal["32-true", "64-true", "16-mixed", "bf16-mixed", "bf16-true"]

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_RULES = ("none", "linear", "sqrt")
_Whole = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
_Rate = Annotated[int, Field(ge=2, le=1000, strict=True)]
_BY_RANK = ("n_startup_trials", "n_warmup_steps", "interval_steps", "n_min_trials")
_OPTIONS = {
    "median": _BY_RANK,
    "percentile": ("percentile", *_BY_RANK),
    "successive_halving": ("min_resource", "reduction_factor", "min_early_stopping_rate", "bootstrap_count"),
    "hyperband": ("min_resource", "max_resource", "reduction_factor", "bootstrap_count"),
    "threshold": ("lower", "upper", "n_warmup_steps", "interval_steps"),
    "patient": ("patience", "min_delta", "wrapped_pruner"),
    "wilcoxon": ("p_threshold", "n_startup_steps"),
    "nop": (),
}
_NEEDS_ONE = {"percentile": ("percentile",), "threshold": ("lower", "upper"), "patient": ("patience",)}
_ALL_UP_TO = 256
_PER_DOUBLING = 16


class Budget(Section):
    units: Positive | None = Field(None, description="Data seen, in the notional batch's unit.")
    updates: Count | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if (self.units is None) == (self.updates is None):
            raise validation_error(
                "give either units (data seen, in the notional batch's unit) or updates, as in {units: 4000}."
            )
        return self


class LrScaling(Section):
    rule: str = "none"
    reference_batch: Positive | None = None

    @classmethod
    def _spelt_out(cls, values: Any) -> Any:
        return {"rule": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.rule not in _RULES and not FUNCTION.fullmatch(self.rule):
            raise validation_error(
                f"{self.rule!r} is not a rule. {suggest(self.rule, [*_RULES, 'package.module:function'])}", "rule"
            )
        if self.rule != "none" and self.reference_batch is None:
            raise validation_error(
                f"the rule {self.rule} needs the batch that lr was chosen for. Add it.", "reference_batch"
            )
        return self


class Training(Section):
    budget: Budget | None = Field(None, description="How long a recipe trains.")
    validations: Count = Field(6, description="Evenly spaced in the budget.")
    precision: Annotated[Precision, BeforeValidator(lambda value: _PRECISIONS.get(str(value), value))] = "32-true"
    tf32: StrictBool = False
    devices: Count = Field(1, description="Per trial.")
    max_micro_batch: Positive | None = Field(None, description="Skips the probe.")
    equal_micro_batches: StrictBool = False
    lr_scaling: LrScaling = LrScaling()
    checkpoint_every: Duration = 600.0
    checkpoint_url: Annotated[str, Field(min_length=1)] | None = None

    @field_validator("checkpoint_url")
    @classmethod
    def _holds_no_password(cls, url: str | None) -> str | None:
        if url is not None and re.search(r"://[^/@]*:(?!\$\{envvar:|\w+\}@)[^/@]*@", url):
            raise validation_error("a password here would be stored and shown. Write ${envvar:NAME} in its place.")
        return url

    def max_updates(self, notional_batch: Any) -> int:
        assert self.budget is not None, "a sweep with a recipe has one"
        return self.budget.updates or max(1, math.ceil((self.budget.units or 0) / notional_batch - 1e-9))

    def validation_updates(self, max_updates: int) -> list[int]:
        """The update after which each validation is due. With fewer updates than validations, some share one."""
        return [-(-index * max_updates // self.validations) for index in range(1, self.validations + 1)]


class Metric(Section):
    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True, description="A key that trials log.")]
    goal: Literal["minimize", "maximize"] = "minimize"
    summary: Literal["last", "best"] | None = Field(
        None, description="Which logged value is a trial's. Default: last for a recipe, best for a program."
    )
    target: Number | None = Field(None, description="No trial starts once one has completed with this.")

    @property
    def sign(self) -> int:
        """Multiply a value by this to make lower better."""
        return 1 if self.goal == "minimize" else -1

    def result(self, before: float | None, latest: float) -> float:
        """A trial's value once it has logged `latest`, if it was `before` until then."""
        if before is None or self.summary != "best":
            return latest
        return min(before, latest, key=lambda value: value * self.sign)


class EarlyTerminate(Section):
    type: Literal["hyperband"]
    min_iter: Count | None = Field(None, description="The first band, in logged values of the metric.")
    max_iter: Count | None = Field(None, description="With s, the bands are max_iter / eta^k. It ends no trial.")
    s: Annotated[int, Field(gt=0, strict=True)] | None = Field(None, description="The number of bands below max_iter.")
    eta: Annotated[float, Field(gt=1, le=1000, description="The ratio of one band to the next.")] = 3
    strict: StrictBool = Field(True, description="Judge a trial by its value at the band, not by its best so far.")

    @model_validator(mode="after")
    def _has_bands(self) -> Self:
        if self.max_iter is not None and self.s is None:
            raise validation_error("max_iter needs s, the number of bands. Add s, or give min_iter alone.", "s")
        if self.max_iter is not None and not self.bands:
            raise validation_error(f"this gives no band. Raise it to at least eta, which is {self.eta:g}.", "max_iter")
        if not self.bands:
            raise validation_error(
                "add min_iter, the first iteration at which a trial may be stopped, as in min_iter: 2."
            )
        return self

    @property
    def bands(self) -> list[int]:
        """The counts of iterations at which trials are compared."""
        if self.max_iter is not None:
            bands = [int(self.max_iter / self.eta**k) for k in range(1, min(self.s or 0, 100) + 1)]
        else:
            bands = [int((self.min_iter or 0) * self.eta**k) for k in range(100)]
        return sorted(set(bands) - {0})


class Pruner(Section):
    """One of Optuna's pruners. The options and their defaults are Optuna's, and a step is an iteration, from 0."""

    name: Literal["median", "percentile", "successive_halving", "hyperband", "threshold", "patient", "wilcoxon", "nop"]
    n_startup_trials: _Whole | None = None
    n_warmup_steps: _Whole | None = None
    interval_steps: Count | None = None
    n_min_trials: Count | None = None
    percentile: Annotated[Number, Field(ge=0, le=100)] | None = None
    min_resource: Count | None = None
    max_resource: Count | None = None
    reduction_factor: _Rate | None = None
    min_early_stopping_rate: Annotated[int, Field(ge=0, le=100, strict=True)] | None = None
    bootstrap_count: _Whole | None = None
    lower: Number | None = None
    upper: Number | None = None
    patience: _Whole | None = None
    min_delta: Annotated[Number, Field(ge=0)] | None = None
    wrapped_pruner: "Pruner | None" = None
    p_threshold: Annotated[Number, Field(ge=0, le=1)] | None = None
    n_startup_steps: _Whole | None = None

    @classmethod
    def _spelt_out(cls, values: Any) -> Any:
        """A bare name, or `type` as under early_terminate."""
        if isinstance(values, dict) and "name" not in values:
            return {"name" if key == "type" else key: value for key, value in values.items()}
        return {"name": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _usable(self) -> Self:
        options, known = self.options, _OPTIONS[self.name]
        for key in sorted(options.keys() - set(known)):
            raise validation_error(
                f"the {self.name} pruner does not take this. It takes: {', '.join(known) or 'nothing'}.", key
            )
        if (needed := _NEEDS_ONE.get(self.name)) and not options.keys() & set(needed):
            raise validation_error(
                f"the {self.name} pruner needs {' or '.join(needed)}. Add it beside `name: {self.name}`."
            )
        for low, high in (("lower", "upper"), ("min_resource", "max_resource")):
            if low in options and high in options and options[low] > options[high]:
                raise validation_error(f"this must not be above {high}.", low)
        fixed = "max_resource" if self.name == "hyperband" else "min_resource"
        if self.bootstrap_count and fixed not in options:
            raise validation_error(f"this needs {fixed} too. Add it.", "bootstrap_count")
        return self

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "name" and value is not None}


@lru_cache(16)
def reported_steps(bands: tuple[int, ...]) -> Sequence[int]:
    """Steps, from 0. They are the same for every trial, since pruners compare trials at equal steps."""
    counts, count = {*bands, *range(1, _ALL_UP_TO)}, _ALL_UP_TO
    while count < 2**31:
        counts.update(range(count, 2 * count, count // _PER_DOUBLING))
        count *= 2
    return tuple(sorted(count - 1 for count in counts if count < 2**31))
