"""Ask, report and tell on one sweep's study. Each can be repeated after a crash without harm."""

from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from isosweep.protocol import TrialRecord
from isosweep.search.hyperband import BandPruner
from isosweep.search.sampler import SweepSampler
from isosweep.search.space import Dimension
from isosweep.sweepfile.schema import Params, Sweep


@dataclass(frozen=True)
class Suggestion:
    number: int
    params: Params
    sampler: str


def open_storage(database: str) -> BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.storages.get_storage(database)


def study_names(storage: BaseStorage) -> list[str]:
    return optuna.get_all_study_names(storage)


class Search:
    def __init__(self, storage: BaseStorage, sweep: Sweep) -> None:
        self._storage, self._sweep = storage, sweep
        self._dimensions = {name: Dimension(p, sweep.method == "grid") for name, p in sweep.parameters.items()}
        self._sampler = SweepSampler(sweep, self._dimensions)
        rule = sweep.early_terminate
        self._study = optuna.create_study(
            storage=storage,
            study_name=sweep.name,
            direction=sweep.metric.goal,
            sampler=self._sampler,
            pruner=BandPruner(rule, sweep.metric.sign) if rule else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self._study_id = storage.get_study_id_from_name(sweep.name)

    def suggest(self, number: int) -> Suggestion:
        """Trial `number`, which is the next. If a crash left it half asked for, that trial is completed instead."""
        trial = self._trial(number) if number < self._storage.get_n_trials(self._study_id) else self._study.ask()
        sampler = self._sampler.begin(self._study, trial.number)
        params = {name: d.value(_suggest(trial, name, d.distribution)) for name, d in self._dimensions.items()}
        trial.set_user_attr("sampler", sampler)
        return Suggestion(trial.number, params, sampler)

    def report(self, number: int, step: int, value: float) -> bool:
        """Record a validation, and say whether to stop. A finished budget is never pruned."""
        trial = self._trial(number)
        reported = self._storage.get_trial(self._trial_id(number)).intermediate_values
        if step not in reported:
            trial.report(value, step)
        return max(reported, default=0) <= step < self._sweep.training.validations - 1 and trial.should_prune()

    def tell(self, record: TrialRecord) -> None:
        state = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}.get(record.state, TrialState.FAIL)
        value = record.value if state == TrialState.COMPLETE else None
        self._study.tell(record.number, value, state, skip_if_finished=True)

    def last_reported(self, number: int) -> float | None:
        reported = self._storage.get_trial(self._trial_id(number)).intermediate_values
        return reported[max(reported)] if reported else None

    def unfinished(self) -> set[int]:
        return {trial.number for trial in self._study.get_trials(deepcopy=False, states=(TrialState.RUNNING,))}

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _trial(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._trial_id(number))


def _suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(name, distribution.low, distribution.high, log=distribution.log)
    assert isinstance(distribution, FloatDistribution)
    return trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
