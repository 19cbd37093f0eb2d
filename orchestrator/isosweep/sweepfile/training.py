"""The `training` section: what every trial of a sweep shares."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from isosweep.errors import suggest
from isosweep.sweepfile.base import Count, Duration, Positive, Section, mistake

FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
Precision = Literal["32-true", "64-true", "16-mixed", "bf16-mixed", "bf16-true"]

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_RULES = ("none", "linear", "sqrt")


class Budget(Section):
    units: Positive | None = Field(None, description="Data seen, in the notional batch's unit.")
    updates: Count | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if (self.units is None) == (self.updates is None):
            raise mistake(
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
            raise mistake(
                f"{self.rule!r} is not a rule. {suggest(self.rule, [*_RULES, 'package.module:function'])}", "rule"
            )
        if self.rule != "none" and self.reference_batch is None:
            raise mistake(f"the rule {self.rule} needs the batch that lr was chosen for. Add it.", "reference_batch")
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
            raise mistake("a password here would be stored and shown. Write ${envvar:NAME} in its place.")
        return url

    def max_updates(self, notional_batch: Any) -> int:
        assert self.budget is not None, "a sweep with a recipe has one"
        return self.budget.updates or max(1, math.ceil((self.budget.units or 0) / notional_batch - 1e-9))

    def validation_updates(self, max_updates: int) -> list[int]:
        """The update after which each validation is due. With fewer updates than validations, some share one."""
        return [-(-index * max_updates // self.validations) for index in range(1, self.validations + 1)]
