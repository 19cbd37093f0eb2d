"""Builds the pruner that a sweep asks for: one of Optuna's, or W&B's `early_terminate` rule.

To add a pruner:

1. Put its class in `_PRUNER_CLASSES` below. It is one of Optuna's, or a `BasePruner` that is written in this file.
2. Let sweep files name it: add the name and the options to `Pruner` and `_PRUNER_OPTIONS` in
   `isosweep.sweepfile.sections`, and run `sweep schema > sweeps/sweep.schema.json`.

`Search.ask_pruner` in `isosweep.search.samplers` asks the pruner after each value that a trial reports. A pruner should
keep what it must remember in the trial's system attributes, which are stored and outlast a restart of the controller.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optuna import Study, pruners
from optuna.trial import FrozenTrial

from isosweep.search.large_values import compress
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import EarlyTerminate, Pruner

_PRUNER_CLASSES: dict[str, Callable[..., pruners.BasePruner]] = {
    "median": pruners.MedianPruner,
    "percentile": pruners.PercentilePruner,
    "successive_halving": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
    "threshold": pruners.ThresholdPruner,
    "patient": pruners.PatientPruner,
    "wilcoxon": pruners.WilcoxonPruner,
    "nop": pruners.NopPruner,
}


def make_pruner(sweep: Sweep) -> pruners.BasePruner | None:
    """Return the sweep's pruner, or None if it prunes nothing."""
    if sweep.early_terminate is not None:
        return WandbHyperbandPruner(sweep.early_terminate, sweep.objective.sign)
    if sweep.pruner is not None:
        return _make_named_pruner(sweep.pruner, sweep)
    return None


def without_dropped_rungs(memo: Mapping[str, Any], curve: Sequence[float]) -> dict[str, Any]:
    """Return a trial's system attributes without the rungs of successive halving whose values have left its curve."""
    seen = [compress(value) for value in curve]
    return {key: value for key, value in memo.items() if not key.startswith("completed_rung_") or value in seen}


def _make_named_pruner(section: Pruner, sweep: Sweep) -> pruners.BasePruner:
    options = section.options
    if section.name == "threshold":  # A pruner sees compressed values.
        options |= {bound: compress(options[bound]) for bound in ("lower", "upper") if bound in options}
    if section.name == "patient":
        wrapped = section.wrapped_pruner
        options["wrapped_pruner"] = None if wrapped is None else _make_named_pruner(wrapped, sweep)
    if section.name == "hyperband" and sweep.has_known_length:
        options.setdefault("max_resource", max(sweep.training.validations, section.min_resource or 1))
    return _PRUNER_CLASSES[section.name](**options)


class WandbHyperbandPruner(pruners.BasePruner):
    """Prunes a trial that, at the highest band it has reached, is worse than the best 1/eta of all that reached it.

    `sign` is the factor, 1 or -1, that makes a lower value better.
    """

    def __init__(self, rule: EarlyTerminate, sign: int) -> None:
        self._rule = rule
        self._sign = sign
        self._band_steps = [band - 1 for band in rule.bands]  # Bands count from 1, and Optuna's steps from 0.

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        losses = {step: self._sign * value for step, value in trial.intermediate_values.items()}
        reached = [step for step in self._band_steps if step in losses]
        if not reached:
            return False
        step = max(reached)
        curves = [other.intermediate_values for other in study.get_trials(deepcopy=False)]
        ranked = sorted(self._sign * curve[step] for curve in curves if step in curve)
        threshold = ranked[int(1 / self._rule.eta * len(ranked))]
        loss = losses[step] if self._rule.strict else min(losses.values())
        return loss > threshold
