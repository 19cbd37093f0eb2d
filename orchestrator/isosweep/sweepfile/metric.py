"""The `metric` section."""

from typing import Annotated, Literal

from pydantic import Field

from isosweep.sweepfile.base import Number, Section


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
