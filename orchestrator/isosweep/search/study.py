"""The sweep's Optuna study in the database, kept equal to our own record of its trials.

A sweep's parameters as Optuna distributions, such that the study holds the very values that trials used.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import JsonValue

from isosweep.errors import InputError, suggest
from isosweep.storage.database import Database
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.parameters import TAIL, Parameter, identity
from isosweep.sweepfile.schema import Params, Sweep

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_MOST_COUNTED = 100
"""TPE searches a wider range of whole numbers as if it were continuous, which takes half the time."""


class Space:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._dimensions = {name: Dimension(p, sweep.method == "grid") for name, p in sweep.parameters.items()}
        self.searched = {name: dimension.searched for name, dimension in self._dimensions.items()}

    def params(self, suggested: Mapping[str, Any]) -> Params:
        """From a point of `searched`."""
        return {name: dimension.value(suggested[name]) for name, dimension in self._dimensions.items()}

    def point(self, params: Params) -> dict[str, Any]:
        return {name: self._dimensions[name].coordinate(value) for name, value in params.items()}

    def checked(self, params: Params) -> Params:
        """A user's choice of some parameters, which must lie in the space, since the study can hold nothing else."""
        for name in params.keys() - self._dimensions.keys():
            raise InputError(f"The sweep has no parameter {name!r}. {suggest(name, self._dimensions)}")
        return {name: self._dimensions[name].checked(name, value) for name, value in params.items()}

    def frozen(self, trial: StoredTrial) -> FrozenTrial:
        """The trial as Optuna has it. One that completed with no value gets the worst that there is."""
        state = _STATES.get(trial.state, TrialState.FAIL) if trial.has_ended else TrialState.RUNNING
        failure = (trial.reason or trial.state) if state == TrialState.FAIL else None
        notes = {"sampler": trial.sampler, "retry_of": trial.retry_of, "failure": failure}
        value = self._sweep.objective.sign * math.inf if trial.value is None else trial.value
        return create_trial(
            state=state,
            value=value if trial.state in _STATES else None,
            params={name: self._dimensions[name].stored(value) for name, value in trial.params.items()},
            distributions={name: self._dimensions[name].distribution for name in trial.params},
            intermediate_values=dict(zip(self._sweep.steps, trial.curve, strict=False)),
            user_attrs={name: note for name, note in notes.items() if note is not None},
        )


class Dimension:
    """The study holds `distribution`, and samplers see `searched`."""

    def __init__(self, parameter: Parameter, on_grid: bool) -> None:
        self._parameter = parameter
        self._choices = parameter.grid() if on_grid else parameter.choices
        # Optuna would confuse 1 with True, and cannot store lists or maps as choices. Those go in as JSON text.
        choices = self._choices or []
        self._as_text = any(isinstance(value, list | dict) for value in choices) or len(set(choices)) < len(choices)
        self.distribution = self.searched = range_ = self._distribution()
        # Optuna has only flat ranges, so any other shape is searched by its quantile.
        is_flat = parameter.is_bounded and parameter.is_log == getattr(range_, "log", False)
        self._by_quantile = self._choices is None and not is_flat
        if self._by_quantile:
            self.searched = FloatDistribution(TAIL, 1 - TAIL)
        elif isinstance(range_, IntDistribution) and range_.high - range_.low > _MOST_COUNTED:
            self.searched = FloatDistribution(range_.low, range_.high, log=range_.log)

    def stored(self, value: JsonValue) -> Any:
        return json.dumps(self._listed(value)) if self._as_text else value

    def coordinate(self, value: Any) -> Any:
        if self._by_quantile:
            return min(max(self._parameter.quantile_of(value), TAIL), 1 - TAIL)
        return self.stored(value)

    def value(self, coordinate: Any) -> JsonValue:
        """Optuna has no logarithmic range with a step, so its suggestions are rounded here."""
        if self._choices is None:
            return self._parameter.at(coordinate) if self._by_quantile else self._parameter.snap(coordinate)
        value: JsonValue = json.loads(coordinate) if self._as_text else coordinate
        return value

    def checked(self, name: str, value: Any) -> JsonValue:
        if self._choices is not None:
            if identity(value) not in map(identity, self._choices):
                raise InputError(f"{name} cannot be {value!r} in this sweep. Use one of: {self._choices[:20]}.")
            return self._listed(value)
        low, high = self._parameter.extremes
        whole = isinstance(self.distribution, IntDistribution)
        if type(value) not in (int, float) or not low <= value <= high or (whole and value % 1):
            kind = "a whole number" if whole else "a number"
            raise InputError(f"{name} cannot be {value!r} in this sweep. Give {kind} from {low:g} to {high:g}.")
        return int(value) if whole else float(value)

    def _listed(self, value: JsonValue) -> JsonValue:
        return next(choice for choice in self._choices or () if identity(choice) == identity(value))

    def _distribution(self) -> BaseDistribution:
        if self._choices is not None:
            return CategoricalDistribution([json.dumps(v) if self._as_text else v for v in self._choices])  # type: ignore[misc]
        low, high = self._parameter.extremes
        log = self._parameter.is_log and low > 0
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, log=log)
        return FloatDistribution(low, high, log=log)


def open_storage(database: Database) -> RDBStorage:
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return RDBStorage(database.with_password, engine_kwargs=database.options)


def study_names(storage: RDBStorage) -> list[str]:
    return optuna.get_all_study_names(storage)


class Study:
    """Our tables change first, so after a crash the study only has to catch up, which opening it does."""

    def __init__(self, storage: RDBStorage, sweep: Sweep, space: Space, trials: Sequence[StoredTrial]) -> None:
        self._storage, self._space = storage, space
        if sweep.name not in study_names(storage):
            storage.create_new_study([optuna.study.StudyDirection[sweep.objective.goal.upper()]], sweep.name)
        self._id = storage.get_study_id_from_name(sweep.name)
        self._length = next((n + 1 for n in reversed(range(len(trials))) if self._trial_id(n) is not None), 0)
        running = storage.get_all_trials(self._id, deepcopy=False, states=(TrialState.RUNNING,))
        self._reported = {trial.number: len(trial.intermediate_values) for trial in running}
        """For each trial that has not ended in the study, how many validations it has there."""
        for trial in trials:
            self.write(trial)

    def write(self, trial: StoredTrial) -> None:
        if trial.number >= self._length:
            self._storage.create_new_trial(self._id, self._space.frozen(trial))
            self._length += 1
            if not trial.has_ended:
                self._reported[trial.number] = len(trial.curve)
        elif trial.number in self._reported and (trial.has_ended or len(trial.curve) > self._reported[trial.number]):
            self._update(trial)

    def _update(self, trial: StoredTrial) -> None:
        trial_id, frozen = self._trial_id(trial.number), self._space.frozen(trial)
        assert trial_id is not None
        for step, value in list(frozen.intermediate_values.items())[self._reported[trial.number] :]:
            self._storage.set_trial_intermediate_value(trial_id, step, value)
        self._reported[trial.number] = len(trial.curve)
        if trial.has_ended:
            if "failure" in frozen.user_attrs:
                self._storage.set_trial_user_attr(trial_id, "failure", frozen.user_attrs["failure"])
            self._storage.set_trial_state_values(trial_id, frozen.state, frozen.values)
            del self._reported[trial.number]

    def _trial_id(self, number: int) -> int | None:
        try:
            return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
        except KeyError:
            return None
