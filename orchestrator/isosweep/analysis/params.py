"""Finds which of a sweep's parameters vary, and which are its batch, its learning rate and its budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from isobatch import scale_lr
from isosweep.analysis.budget_names import find_budget_parameter
from isosweep.errors import InputError, suggest
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.schema import Sweep

# The usual names, with the likeliest first.
_BATCH_NAMES = (
    "notional_batch",
    "batch_size",
    "batchsize",
    "train_batch_size",
    "per_device_train_batch_size",
    "batch",
    "bs",
)
_LR_NAMES = ("lr", "learning_rate", "learningrate", "base_lr", "max_lr", "peak_lr", "init_lr")
_MAX_NAMES_LISTED = 20
_LOG_RATIO = 8


class BatchAndLr(NamedTuple):
    """Holds a trial's batch, and the learning rate that it trained with."""

    batch: float
    lr: float


@dataclass(frozen=True)
class BatchAndLrParams:
    """Names the parameters that are a sweep's batch and learning rate. A name is None if none was found."""

    sweep: Sweep
    batch_name: str | None
    lr_name: str | None
    budget_name: str | None = None
    """The parameter that says how long a trial trains. A recipe has `training.budget` instead."""

    @classmethod
    def find(
        cls, sweep: Sweep, batch_name: str | None = None, lr_name: str | None = None, budget_name: str | None = None
    ) -> "BatchAndLrParams":
        """Take the names that are given, and look for the others among the usual names.

        Raises `InputError` if a given name is no parameter of the sweep, or if two names are the same.
        """
        for name in (batch_name, lr_name, budget_name):
            if name is not None and name not in sweep.parameters:
                raise InputError(f"Sweep {sweep.name} has no parameter {name!r}. {suggest(name, sweep.parameters)}")
        batch_name = batch_name or _find_by_name(sweep, _BATCH_NAMES)
        lr_name = lr_name or _find_by_name(sweep, _LR_NAMES)
        if batch_name is not None and batch_name == lr_name:
            raise InputError(
                f"{batch_name} cannot be both the batch and the rate. Give --batch-name and --lr-name two names."
            )
        if budget_name is not None and budget_name in (batch_name, lr_name):
            raise InputError(f"{budget_name} is the batch or the rate. Give --budget-name another parameter.")
        if budget_name is not None and sweep.recipe:
            raise InputError("A recipe's budget is training.budget, and no parameter. Leave --budget-name out.")
        if budget_name is None and not sweep.recipe:
            budget_name = find_budget_parameter(sweep)
        return cls(sweep, batch_name, lr_name, budget_name)

    def require_names(self, with_budget: bool) -> None:
        """Raise `InputError` unless it is known which parameters are the batch, the rate and, if wanted, the budget."""
        needed = [(self.batch_name, "batch", "--batch-name"), (self.lr_name, "learning rate", "--lr-name")]
        if with_budget and not self.sweep.recipe:
            needed.append((self.budget_name, "budget", "--budget-name"))
        choices = ", ".join(list(self.sweep.parameters)[:_MAX_NAMES_LISTED])
        for name, meaning, flag in needed:
            if name is None:
                raise InputError(
                    f"No parameter of {self.sweep.name} looks like a {meaning}. Give {flag} one of: {choices}."
                )

    @property
    def budget_unit(self) -> str | None:
        """What a budget is counted in: `units` or `updates` for a recipe, and else the name of its parameter."""
        budget = self.sweep.training.budget
        return budget.key if self.sweep.recipe and budget else self.budget_name

    def describe_budget(self, budget: float) -> str:
        """Return a budget in words, as in "a budget of 4,000 units" or "epochs 10"."""
        amount = f"{budget:,.10g}"
        return f"a budget of {amount} {self.budget_unit}" if self.sweep.recipe else f"{self.budget_name} {amount}"

    def budget_of(self, trial: TrialRecord) -> float | None:
        """Return the trial's budget, or None unless that is known and is a number above 0."""
        if self.sweep.recipe and self.sweep.training.budget:
            return trial.budget or self.sweep.training.budget.rungs[-1]
        budget = trial.params.get(self.budget_name or "")
        return budget if is_number(budget) and budget > 0 else None

    def rounded_batch(self, batch: float, tried: Iterable[float]) -> int | float:
        """Return a batch that a trial can use: a multiple of the parameter's `q`, or whole if the tried ones were."""
        step = self.sweep.parameters[self.batch_name or ""].q
        if step is None and any(size % 1 for size in tried):
            return float(f"{batch:.3g}")
        rounded = max(1, round(batch / (step or 1))) * (step or 1)
        return int(rounded) if rounded % 1 == 0 else rounded

    @property
    def is_lr_scaled(self) -> bool:
        """Whether `training.lr_scaling` changes the rate, so that a trial does not train with the sampled value."""
        return bool(self.sweep.recipe) and self.lr_name == "lr" and self.sweep.training.lr_scaling.rule != "none"

    def values_of(self, trial: TrialRecord) -> BatchAndLr | None:
        """Return the trial's batch and its rate after any scaling, or None unless both are numbers above 0."""
        batch = trial.params.get(self.batch_name or "")
        lr = trial.params.get(self.lr_name or "")
        if self.is_lr_scaled:
            lr = trial.applied_lr or self._scale_lr(trial)
        if is_number(batch) and is_number(lr) and batch > 0 and lr > 0:
            return BatchAndLr(batch, lr)
        return None

    def _scale_lr(self, trial: TrialRecord) -> float | None:
        """Work out the applied rate of a trial that has not reported it."""
        scaling = self.sweep.training.lr_scaling
        if ":" in scaling.rule:  # A rule of the user's own is code, which is not run here.
            return None
        params: dict[str, Any] = trial.params
        return scale_lr(params["lr"], params["notional_batch"], scaling.reference_batch or 0, scaling.rule)


def varied_params(trials: Sequence[TrialRecord]) -> list[str]:
    """Return the names of the parameters that differ between the trials, or that only some of them have."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    varied = []
    for name in names:
        values = {repr(trial.params.get(name)) for trial in trials}
        if len(values) > 1:
            varied.append(name)
    return varied


def has_log_scale(parameter: Parameter, numbers: Sequence[float]) -> bool:
    """Return whether a parameter's values compare by their ratios: in a logarithmic range, or in a wide list."""
    if not numbers or min(numbers) <= 0:
        return False
    return parameter.is_log or (parameter.choices is not None and max(numbers) >= _LOG_RATIO * min(numbers))


def _find_by_name(sweep: Sweep, usual_names: tuple[str, ...]) -> str | None:
    """Return the parameter whose name, after its last dot, is one of `usual_names`.

    Of several, a searched one comes before a constant, then the likelier name, and then the shorter.
    """
    ranks = {}
    for name, parameter in sweep.parameters.items():
        last_part = name.rpartition(".")[2].lower().replace("-", "_")
        is_numeric = parameter.choices is None or any(map(is_number, parameter.choices))
        if last_part in usual_names and is_numeric:
            ranks[name] = (parameter.kind == "constant", usual_names.index(last_part), len(name))
    return min(ranks, key=lambda name: ranks[name], default=None)
