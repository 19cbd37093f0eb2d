"""The `early_terminate` and `pruner` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from isosweep.sweepfile.base import Count, Number, Section, mistake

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
            raise mistake("max_iter needs s, the number of bands. Add s, or give min_iter alone.", "s")
        if self.max_iter is not None and not self.bands:
            raise mistake(f"this gives no band. Raise it to at least eta, which is {self.eta:g}.", "max_iter")
        if not self.bands:
            raise mistake("add min_iter, the first iteration at which a trial may be stopped, as in min_iter: 2.")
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
            raise mistake(f"the {self.name} pruner does not take this. It takes: {', '.join(known) or 'nothing'}.", key)
        if (needed := _NEEDS_ONE.get(self.name)) and not options.keys() & set(needed):
            raise mistake(f"the {self.name} pruner needs {' or '.join(needed)}. Add it beside `name: {self.name}`.")
        for low, high in (("lower", "upper"), ("min_resource", "max_resource")):
            if low in options and high in options and options[low] > options[high]:
                raise mistake(f"this must not be above {high}.", low)
        fixed = "max_resource" if self.name == "hyperband" else "min_resource"
        if self.bootstrap_count and fixed not in options:
            raise mistake(f"this needs {fixed} too. Add it.", "bootstrap_count")
        return self

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "name" and value is not None}
