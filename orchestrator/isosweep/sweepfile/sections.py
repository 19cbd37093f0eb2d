"""Defines the `metric`, `limits`, `repeat`, `training`, `early_terminate` and `pruner` sections of a sweep file.

The last two only validate what the file says. The pruners themselves, and the steps for adding one, are in
`isosweep.search.pruners`.
"""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from isosweep.errors import suggest
from isosweep.sweepfile.budget import Budget
from isosweep.sweepfile.fields import Count, Duration, Number, Positive, Section, validation_error
from isosweep.sweepfile.trainer_arguments import TrainerArguments

FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
"""Matches `package.module:function`."""
Precision = Literal["32-true", "64-true", "16-mixed", "bf16-mixed", "bf16-true"]
MAX_REPEATED = 100
"""The most trials that `repeat` takes, and the most seeds."""

_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_LR_SCALING_RULES = ("none", "linear", "sqrt")
_URL_PASSWORD = re.compile(r"://[^/@]*:(?!\$\{envvar:|\w+\}@)[^/@]*@")
"""Matches a URL whose password is written out, and does not come from `${envvar:NAME}`."""
_MAX_BANDS = 100

_PRUNER_OPTIONS = {
    "median": ("n_startup_trials", "n_warmup_steps", "interval_steps", "n_min_trials"),
    "percentile": ("percentile", "n_startup_trials", "n_warmup_steps", "interval_steps", "n_min_trials"),
    "successive_halving": ("min_resource", "reduction_factor", "min_early_stopping_rate", "bootstrap_count"),
    "hyperband": ("min_resource", "max_resource", "reduction_factor", "bootstrap_count"),
    "threshold": ("lower", "upper", "n_warmup_steps", "interval_steps"),
    "patient": ("patience", "min_delta", "wrapped_pruner"),
    "wilcoxon": ("p_threshold", "n_startup_steps"),
    "nop": (),
}
"""The options that each pruner takes. `isosweep.search.pruners` passes them to the pruner's class."""
_REQUIRED_PRUNER_OPTIONS = {"percentile": ("percentile",), "threshold": ("lower", "upper"), "patient": ("patience",)}
"""The options of which a pruner needs at least one."""

_NonNegativeInt = Annotated[int, Field(ge=0, lt=2**31, strict=True)]


class Metric(Section):
    """Names the logged value by which trials are compared."""

    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True, description="The logged key of the metric.")]
    goal: Literal["minimize", "maximize"] = "minimize"
    summary: Literal["last", "best"] | None = Field(
        None, description="Which logged value is a trial's. Default: last for a recipe, best for a program."
    )
    target: Number | None = Field(
        None, description="The value at which the search ends, once a trial completes with it."
    )
    pattern: str | None = Field(
        None, description="For a program that only prints the metric: a regular expression whose group is the value."
    )

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Accept a pattern without a name."""
        return {"name": "value", **values} if isinstance(values, dict) and "pattern" in values else values

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        example = r"as in 'val_loss: (\S+)'"
        if "\b" in pattern or "\n" in pattern or r"\n" in pattern.replace("\\\\", "").replace(r"[^\n", ""):
            raise validation_error(f"this is searched in one line at a time. Write it in single quotes, {example}.")
        try:
            groups = re.compile(pattern).groups
        except (re.error, RecursionError, OverflowError) as error:
            raise validation_error(f"this is no regular expression ({error}). Write one {example}.") from None
        if groups != 1:
            fix = r"Write (?:...) for any other, and \( for a printed bracket" if groups else "Add it"
            raise validation_error(f"this needs one group, around the value, and has {groups}. {fix}, {example}.")
        return pattern

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes a lower value better."""
        return 1 if self.goal == "minimize" else -1

    @property
    def logged_name(self) -> str:
        """The name that a module passes to `self.log`. Lightning adds the rest if there are several loaders."""
        return self.name.partition("/dataloader_idx_")[0]

    def result(self, before: float | None, latest: float) -> float:
        """Return a trial's value once it has logged `latest`, given that its value was `before` until then."""
        if before is None or self.summary != "best":
            return latest
        return min(before, latest, key=lambda value: value * self.sign)

    def result_of(self, values: Iterable[float]) -> float | None:
        """Return the value of a trial that has logged these, or None if there are none."""
        result = None
        for value in values:
            result = self.result(result, value)
        return result


class Limits(Section):
    """Limits what the sweep and its trials use. A duration is in seconds, or written as 10m, 2h or 3d."""

    wall_time: Duration | None = Field(None, description="How long after the first launch trials are still sampled.")
    device_hours: Positive | None = Field(None, description="The device-hours after which no trial is sampled.")
    full_trials: Annotated[Number, Field(ge=1)] | None = Field(
        None, description="The most data that all trials together see, counted in whole trials."
    )
    paused_trials: Count = Field(20, description="How many paused trials keep a checkpoint. Others are pruned.")
    trial_time: Duration | None = Field(None, description="How long a trial may run before it fails.")
    stall_time: Duration = Field(1800.0, description="How long a trial may make no progress before it counts as hung.")


class Repeat(Section):
    """Runs the best trials again over new seeds once the search has ended, and ranks them by the mean."""

    top: Annotated[Count, Field(le=MAX_REPEATED)] = Field(3, description="How many of the best trials to repeat.")
    seeds: Annotated[Count, Field(ge=2, le=MAX_REPEATED)] = Field(5, description="How many new seeds each trial gets.")


class LrScaling(Section):
    """Scales the parameter `lr` by the ratio of `notional_batch` to a reference batch."""

    rule: str = Field(
        "none", description="How lr grows with the batch: none, linear, sqrt, or package.module:function."
    )
    reference_batch: Positive | None = Field(None, description="The notional batch at which lr is used as it is.")

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Accept a bare rule."""
        return {"rule": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.rule not in _LR_SCALING_RULES and not FUNCTION.fullmatch(self.rule):
            fix = suggest(self.rule, [*_LR_SCALING_RULES, "package.module:function"])
            raise validation_error(f"{self.rule!r} is not a rule. {fix}", "rule")
        if self.rule != "none" and self.reference_batch is None:
            message = f"the rule {self.rule} needs the batch that lr was chosen for. Add it."
            raise validation_error(message, "reference_batch")
        return self


def _expand_precision_alias(value: Any) -> Any:
    return _PRECISION_ALIASES.get(str(value), value)


class Training(Section):
    """Holds the training settings that every trial of the sweep shares."""

    budget: Budget | None = Field(None, description="How long a recipe trains.")
    validations: Count = Field(6, description="How many times a recipe validates, evenly spaced in the budget.")
    precision: Annotated[Precision, BeforeValidator(_expand_precision_alias)] = "32-true"
    tf32: StrictBool = Field(False, description="Whether GPUs that have TF32 use it, which changes their results.")
    devices: Count = Field(1, description="How many devices each trial uses.")
    max_micro_batch: Positive | None = Field(None, description="The largest micro-batch. Setting it skips the probe.")
    equal_micro_batches: StrictBool = Field(False, description="Whether a micro-batch must divide the batch evenly.")
    split: Literal["auto", "step", "layers", "offload", "never"] = Field(
        "auto", description="How to run a batch that does not fit."
    )
    require_exact: StrictBool | None = Field(
        None, description="Whether to refuse a split that changes the result. Default: true, or a program's own choice."
    )
    randomness: Literal["keyed", "exact", "native"] = Field(
        "keyed", description="How a step's random numbers are drawn."
    )
    batch_norm_group: Count | None = Field(
        None, description="The rows that BatchNorm normalises together. Default: all."
    )
    lr_scaling: LrScaling = LrScaling()
    trainer: TrainerArguments | None = Field(None, description="Lightning's own arguments, for a recipe's trainer.")
    replace_trainer: StrictBool = Field(
        False,
        description="Whether a program's batches are cut to fit each machine, unedited. It acts on Lightning's Trainer "
        "and Hugging Face's, which then resume exactly too, and on the model's calls in a plain, Accelerate or Fabric "
        "loop.",
    )
    checkpoint_every: Duration = Field(600.0, description="The time between checkpoints, such as 10m.")
    checkpoint_url: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="An fsspec URL at which to keep checkpoints. Default: the controller keeps them."
    )

    @field_validator("checkpoint_url")
    @classmethod
    def _check_no_password(cls, url: str | None) -> str | None:
        if url is not None and _URL_PASSWORD.search(url):
            raise validation_error("a password here would be stored and shown. Write ${envvar:NAME} in its place.")
        return url

    def max_updates(self, notional_batch: Any, rung: float | None = None) -> int | None:
        """Return how many updates the budget gives a trial. `notional_batch` is needed only for a budget in units.

        `rung` is the trial's budget on a ladder. The default is the top one. A budget in epochs gives None, since
        only the trial knows how long its loader is.
        """
        assert self.budget is not None, "a sweep with a recipe has a budget"
        amount = rung or self.budget.rungs[-1]
        if self.budget.key == "epochs":
            return None
        if self.budget.key == "updates":
            return round(amount)
        batches = amount / notional_batch
        return max(1, math.ceil(batches - 1e-9))  # A rounding error in the division must not add an update.

    def validation_updates(self, max_updates: int) -> list[int]:
        """Return the update after which each validation is due. With too few updates, some share one."""
        count = self.validations
        return [(index * max_updates + count - 1) // count for index in range(1, count + 1)]  # Each is rounded up.


class EarlyTerminate(Section):
    """Prunes trials by W&B's Hyperband rule. Give `min_iter`, or `max_iter` and `s`.

    Trials are compared at certain counts of logged values, called bands. About the best 1/eta of them go on.
    """

    type: Literal["hyperband"]
    min_iter: Count | None = Field(None, description="How many values a trial logs before it may first be pruned.")
    max_iter: Count | None = Field(None, description="The bands are max_iter / eta^k, for k to s. It ends no trial.")
    s: Annotated[int, Field(gt=0, strict=True)] | None = Field(None, description="The number of bands below max_iter.")
    eta: Annotated[float, Field(gt=1, le=1000, description="The ratio of one band to the next.")] = 3
    strict: StrictBool = Field(True, description="Whether to judge a trial by its value at the band, not by its best.")

    @model_validator(mode="after")
    def _check_has_bands(self) -> Self:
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
        """The counts of iterations at which trials are compared, in ascending order."""
        if self.max_iter is not None:
            count = min(self.s or 0, _MAX_BANDS)
            bands = [int(self.max_iter / self.eta**power) for power in range(1, count + 1)]
        else:
            first = self.min_iter or 0
            bands = [int(first * self.eta**power) for power in range(_MAX_BANDS)]
        return sorted(set(bands) - {0})


class Pruner(Section):
    """Prunes trials with one of Optuna's pruners.

    The options and their defaults are Optuna's. A step is one logged value of the metric, counted from 0.
    """

    name: Literal["median", "percentile", "successive_halving", "hyperband", "threshold", "patient", "wilcoxon", "nop"]
    n_startup_trials: _NonNegativeInt | None = None
    n_warmup_steps: _NonNegativeInt | None = None
    interval_steps: Count | None = None
    n_min_trials: Count | None = None
    percentile: Annotated[Number, Field(ge=0, le=100)] | None = None
    min_resource: Count | None = None
    max_resource: Count | None = None
    reduction_factor: Annotated[int, Field(ge=2, le=1000, strict=True)] | None = None
    min_early_stopping_rate: Annotated[int, Field(ge=0, le=100, strict=True)] | None = None
    bootstrap_count: _NonNegativeInt | None = None
    lower: Number | None = None
    upper: Number | None = None
    patience: _NonNegativeInt | None = None
    min_delta: Annotated[Number, Field(ge=0)] | None = None
    wrapped_pruner: "Pruner | None" = None
    p_threshold: Annotated[Number, Field(ge=0, le=1)] | None = None
    n_startup_steps: _NonNegativeInt | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The options that the file sets, as keyword arguments of the pruner's class."""
        return {key: value for key, value in self if key != "name" and value is not None}

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Accept a bare name, and `type` in place of `name`, as under `early_terminate`."""
        if isinstance(values, str):
            return {"name": values}
        if isinstance(values, dict) and "name" not in values:
            return {("name" if key == "type" else key): value for key, value in values.items()}
        return values

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        options = self.options
        allowed = _PRUNER_OPTIONS[self.name]
        if unexpected := options.keys() - set(allowed):
            listed = ", ".join(allowed) or "nothing"
            raise validation_error(f"the {self.name} pruner does not take this. It takes: {listed}.", min(unexpected))

        required = _REQUIRED_PRUNER_OPTIONS.get(self.name)
        if required and options.keys().isdisjoint(required):
            listed = " or ".join(required)
            raise validation_error(f"the {self.name} pruner needs {listed}. Add it beside `name: {self.name}`.")

        for low, high in (("lower", "upper"), ("min_resource", "max_resource")):
            if low in options and high in options and options[low] > options[high]:
                raise validation_error(f"this must not be above {high}.", low)

        resource_key = "max_resource" if self.name == "hyperband" else "min_resource"
        if self.bootstrap_count and resource_key not in options:
            raise validation_error(f"this needs {resource_key} too. Add it.", "bootstrap_count")
        return self
