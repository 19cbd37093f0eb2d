"""Which of a sweep's parameters are the batch and the learning rate, and each trial's values of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from isobatch.scaling import scale_lr
from isosweep.errors import InputError, suggest
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import Sweep

_BATCH = ("notional_batch", "batch_size", "batchsize", "train_batch_size", "per_device_train_batch_size", "batch", "bs")
_RATE = ("lr", "learning_rate", "learningrate", "base_lr", "max_lr", "peak_lr", "init_lr")


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def varied(trials: Sequence[TrialRecord]) -> list[str]:
    """The parameters that differ between the trials."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    return [name for name in names if len({repr(trial.params.get(name)) for trial in trials}) > 1]


@dataclass(frozen=True)
class Axes:
    sweep: Sweep
    batch: str | None
    rate: str | None

    @classmethod
    def of(cls, sweep: Sweep, batch: str | None = None, rate: str | None = None) -> "Axes":
        for name in (batch, rate):
            if name is not None and name not in sweep.parameters:
                raise InputError(f"Sweep {sweep.name} has no parameter {name!r}. {suggest(name, sweep.parameters)}")
        batch, rate = batch or _usual(sweep, _BATCH), rate or _usual(sweep, _RATE)
        if batch is not None and batch == rate:
            raise InputError(
                f"{batch} cannot be both the batch and the rate. Give --batch-name and --lr-name two names."
            )
        return cls(sweep, batch, rate)

    @property
    def is_scaled(self) -> bool:
        return bool(self.sweep.recipe) and self.rate == "lr" and self.sweep.training.lr_scaling.rule != "none"

    def point(self, trial: TrialRecord) -> tuple[float, float] | None:
        """Its batch, and the rate that it trained with. None unless both are known, and above 0."""
        batch, rate = trial.params.get(self.batch or ""), trial.params.get(self.rate or "")
        if self.is_scaled:
            rate = trial.applied_lr or self._scaled(trial)
        return (batch, rate) if is_number(batch) and is_number(rate) and batch > 0 and rate > 0 else None

    def _scaled(self, trial: TrialRecord) -> float | None:
        """For a trial that has not said. A rule of the user's own is code, which is not run here."""
        scaling, params = self.sweep.training.lr_scaling, dict[str, Any](trial.params)
        if ":" in scaling.rule:
            return None
        return scale_lr(params["lr"], params["notional_batch"], scaling.reference_batch or 0, scaling.rule)


def _usual(sweep: Sweep, words: tuple[str, ...]) -> str | None:
    """One that is searched comes before one that is fixed."""
    last = {name: name.rpartition(".")[2].lower().replace("-", "_") for name in sweep.parameters}
    found = [name for name, word in last.items() if word in words]
    ranks = {name: (sweep.parameters[name].kind == "constant", words.index(last[name]), len(name)) for name in found}
    return min(found, key=ranks.__getitem__, default=None)
