"""Optuna's pruners by name, and W&B's `early_terminate` rule as one more."""

from optuna import Study, pruners
from optuna.trial import FrozenTrial

from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import EarlyTerminate, Pruner


class WandbHyperbandPruner(pruners.BasePruner):
    """Stop a trial that, at the highest band it has reached, is worse than the best 1/eta of all that reached it."""

    def __init__(self, rule: EarlyTerminate, sign: int) -> None:
        self._rule, self._sign, self._bands = rule, sign, rule.bands

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        own = {step: self._sign * value for step, value in trial.intermediate_values.items()}
        step = max((band - 1 for band in self._bands if band - 1 in own), default=None)
        if step is None:
            return False
        curves = (other.intermediate_values for other in study.get_trials(deepcopy=False))
        rivals = sorted(self._sign * curve[step] for curve in curves if step in curve)
        threshold = rivals[int(1 / self._rule.eta * len(rivals))]
        return (own[step] if self._rule.strict else min(own.values())) > threshold


def make_pruner(sweep: Sweep) -> pruners.BasePruner | None:
    if sweep.early_terminate is not None:
        return WandbHyperbandPruner(sweep.early_terminate, sweep.objective.sign)
    return None if sweep.pruner is None else _named(sweep.pruner, sweep)


def _named(spec: Pruner, sweep: Sweep) -> pruners.BasePruner:
    options = spec.options
    if spec.name == "patient":
        options["wrapped_pruner"] = spec.wrapped_pruner and _named(spec.wrapped_pruner, sweep)
    if spec.name == "hyperband" and sweep.recipe is not None:
        options.setdefault("max_resource", max(sweep.training.validations, spec.min_resource or 1))
    pruner: pruners.BasePruner = getattr(pruners, f"{spec.name.title().replace('_', '')}Pruner")(**options)
    return pruner
