"""Random or grid points from the sweep file, then TPE."""

from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from isosweep.search.space import Dimension
from isosweep.sweepfile.schema import Sweep

STARTUP_RESULTS = 3
"""Results that TPE waits for. Optuna's own 10 would leave a sweep of 10 trials unguided."""


class SweepSampler(BaseSampler):
    """Seeded by the trial's number, so that a restarted controller repeats no suggestion."""

    def __init__(self, sweep: Sweep, dimensions: dict[str, Dimension]) -> None:
        self._sweep, self._dimensions = sweep, dimensions
        self._tpe: TPESampler | None = None
        self._point: dict[str, Any] = {}

    def begin(self, study: Study, number: int) -> str:
        """Get ready to sample trial `number`, and say by which method."""
        self._point, self._tpe = self._sweep.sample(number), None
        if self._sweep.method != "bayes":
            return self._sweep.method
        if len(study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))) < STARTUP_RESULTS:
            return "random"
        self._tpe = TPESampler(seed=(self._sweep.seed * 1_000_003 + number) % 2**32, n_startup_trials=STARTUP_RESULTS)
        return "tpe"

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {} if self._tpe is None else self._tpe.infer_relative_search_space(study, trial)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        point = {} if self._tpe is None else self._tpe.sample_relative(study, trial, search_space)
        return {name: self._dimensions[name].snapped(value) for name, value in point.items()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        dimension = self._dimensions[param_name]
        if self._tpe is None:
            return dimension.stored(self._point[param_name])
        return dimension.snapped(self._tpe.sample_independent(study, trial, param_name, param_distribution))
