"""W&B's `early_terminate` rule as an Optuna pruner."""

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from isosweep.sweepfile.schema import EarlyTerminate


class BandPruner(BasePruner):
    """Stop a trial that, at the highest band it has reached, is worse than the best 1/eta of all that reached it."""

    def __init__(self, rule: EarlyTerminate, sign: int) -> None:
        self._rule, self._sign, self._bands = rule, sign, rule.bands

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        own = [self._sign * value for _, value in sorted(trial.intermediate_values.items())]
        band = max((band for band in self._bands if band <= len(own)), default=None)
        if band is None:
            return False
        curves = (other.intermediate_values for other in study.get_trials(deepcopy=False))
        rivals = sorted(self._sign * curve[band - 1] for curve in curves if band - 1 in curve)
        threshold = rivals[int(1 / self._rule.eta * len(rivals))]
        return (own[band - 1] if self._rule.strict else min(own)) > threshold
