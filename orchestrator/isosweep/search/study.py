"""Translates a sweep's parameters and trials into Optuna's terms, and writes them to a study in the database.

isosweep's own tables are the record. The stored study is a copy, which plain Optuna and its dashboard can read, and it
holds the exact values that the trials used.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import JsonValue

from isosweep.errors import InputError, suggest
from isosweep.protocol.records import TrialWithCurve
from isosweep.storage.database import Database
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.parameters import TAIL_QUANTILE, Parameter, value_key
from isosweep.sweepfile.schema import Params, Sweep

_STATES_WITH_A_VALUE = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_MAX_INT_RANGE = 100
"""The widest range that TPE searches as integers. It takes a wider one as continuous, in half the time."""


class Space:
    """Converts a sweep's parameter values and trials to and from those that Optuna works with."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        is_grid = sweep.method == "grid"
        self._dimensions = {name: _Dimension(parameter, is_grid) for name, parameter in sweep.parameters.items()}
        self.searched = {name: dimension.sampler_distribution for name, dimension in self._dimensions.items()}
        """The distributions that Optuna's samplers draw from, by parameter name."""

    def params(self, sampled: Mapping[str, Any]) -> Params:
        """Return the parameter values for what a sampler has drawn."""
        return {name: dimension.from_sampler(sampled[name]) for name, dimension in self._dimensions.items()}

    def point(self, params: Params) -> dict[str, Any]:
        """Return parameter values as a sampler sees them."""
        return {name: self._dimensions[name].to_sampler(value) for name, value in params.items()}

    def checked(self, params: Params) -> Params:
        """Return a user's own values for some parameters, each with its parameter's type.

        Raises `InputError` for a name or a value that is not in the search space, since the study cannot hold it.
        """
        for name in params:
            if name not in self._dimensions:
                raise InputError(f"The sweep has no parameter {name!r}. {suggest(name, self._dimensions)}")
        return {name: self._dimensions[name].validate(name, value) for name, value in params.items()}

    def frozen(self, trial: TrialWithCurve) -> FrozenTrial:
        """Return the trial as the stored study has it. A result without a value gets the worst value, infinity."""
        state = TrialState.RUNNING
        if trial.has_ended:
            state = _STATES_WITH_A_VALUE.get(trial.state, TrialState.FAIL)
        value = None
        if trial.state in _STATES_WITH_A_VALUE:
            value = self._sweep.objective.sign * math.inf if trial.value is None else trial.value
        user_attrs = {name: getattr(trial, name) for name in ("sampler", "retry_of", "budget", "repeat_of", "seed")}
        params = dict(trial.params)
        if trial.repeat_of is not None:
            params.pop("seed", None)  # It may lie outside the parameter's distribution, which Optuna refuses.
        if state == TrialState.FAIL:
            user_attrs["failure"] = trial.reason or trial.state
        return create_trial(
            state=state,
            value=value,
            params={name: self._dimensions[name].to_stored(given) for name, given in params.items()},
            distributions={name: self._dimensions[name].stored_distribution for name in params},
            intermediate_values=dict(zip(self._sweep.steps, trial.curve, strict=False)),
            user_attrs={key: attribute for key, attribute in user_attrs.items() if attribute is not None},
        )


class _Dimension:
    """Holds one parameter's two Optuna distributions: the one that is stored, and the one that samplers draw from."""

    def __init__(self, parameter: Parameter, is_grid: bool) -> None:
        self._parameter = parameter
        self._choices = parameter.grid() if is_grid else parameter.choices
        self._is_stored_as_json = _needs_json(self._choices or [])
        stored = self._make_stored_distribution()
        self.stored_distribution = stored

        # Optuna's ranges are uniform or log-uniform, so one of any other shape is searched by its quantile.
        has_optunas_shape = parameter.is_bounded and parameter.is_log == getattr(stored, "log", False)
        self._is_sampled_by_quantile = self._choices is None and not has_optunas_shape
        self.sampler_distribution = stored
        if self._is_sampled_by_quantile:
            self.sampler_distribution = FloatDistribution(TAIL_QUANTILE, 1 - TAIL_QUANTILE)
        elif isinstance(stored, IntDistribution) and stored.high - stored.low > _MAX_INT_RANGE:
            self.sampler_distribution = FloatDistribution(stored.low, stored.high, log=stored.log)

    def to_stored(self, value: JsonValue) -> Any:
        """Return a parameter value as the stored study has it."""
        return json.dumps(self._matching_choice(value)) if self._is_stored_as_json else value

    def to_sampler(self, value: Any) -> Any:
        """Return a parameter value as a sampler sees it."""
        if self._is_sampled_by_quantile:
            quantile = self._parameter.quantile_of(value)
            return min(max(quantile, TAIL_QUANTILE), 1 - TAIL_QUANTILE)
        return self.to_stored(value)

    def from_sampler(self, sampled: Any) -> JsonValue:
        """Return the parameter value for what a sampler has drawn."""
        if self._is_sampled_by_quantile:
            return self._parameter.value_at(sampled)
        if self._choices is None:  # Optuna has no logarithmic range with a step, so the rounding is done here.
            return self._parameter.nearest_value(sampled)
        value: JsonValue = json.loads(sampled) if self._is_stored_as_json else sampled
        return value

    def validate(self, name: str, value: Any) -> JsonValue:
        """Return a user's value with the parameter's type. Raises `InputError` if the parameter cannot have it."""
        if self._choices is not None:
            if value_key(value) not in map(value_key, self._choices):
                raise InputError(f"{name} cannot be {value!r} in this sweep. Use one of: {self._choices[:20]}.")
            return self._matching_choice(value)
        low, high = self._parameter.extremes
        is_integer = isinstance(self.stored_distribution, IntDistribution)
        is_in_range = is_number(value) and low <= value <= high
        if not is_in_range or (is_integer and value % 1 != 0):
            wanted = "a whole number" if is_integer else "a number"
            raise InputError(f"{name} cannot be {value!r} in this sweep. Give {wanted} from {low:g} to {high:g}.")
        return int(value) if is_integer else float(value)

    def _matching_choice(self, value: JsonValue) -> JsonValue:
        """Return the listed value that equals `value`, such as 1 for 1.0."""
        return next(choice for choice in self._choices or () if value_key(choice) == value_key(value))

    def _make_stored_distribution(self) -> BaseDistribution:
        if self._choices is not None:
            choices: list[Any] = list(self._choices)
            if self._is_stored_as_json:
                choices = [json.dumps(choice) for choice in choices]
            return CategoricalDistribution(choices)
        low, high = self._parameter.extremes
        is_log = self._parameter.is_log and low > 0
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, log=is_log)
        return FloatDistribution(low, high, log=is_log)


def _needs_json(choices: Sequence[JsonValue]) -> bool:
    """Return whether Optuna needs the choices as JSON text. It cannot store lists or maps, and takes 1 for true."""
    if any(isinstance(choice, list | dict) for choice in choices):
        return True
    return len(set(choices)) < len(choices)


class Study:
    """Keeps a sweep's Optuna study in the database equal to isosweep's own record of its trials.

    That record is always written first, so after a crash the study can only be behind. The constructor creates the
    study if there is none, and brings it up to date with `trials`.
    """

    def __init__(self, storage: RDBStorage, sweep: Sweep, space: Space, trials: Sequence[StoredTrial]) -> None:
        self._storage = storage
        self._space = space
        if sweep.name not in optuna.get_all_study_names(storage):
            direction = optuna.study.StudyDirection[sweep.objective.goal.upper()]
            storage.create_new_study([direction], sweep.name)
        self._study_id = storage.get_study_id_from_name(sweep.name)

        self._trial_count = len(trials)
        while self._trial_count > 0 and self._find_trial_id(self._trial_count - 1) is None:
            self._trial_count -= 1
        running = storage.get_all_trials(self._study_id, deepcopy=False, states=(TrialState.RUNNING,))
        self._steps = sweep.steps
        self._curves = {trial.number: _curve_of(trial) for trial in running}
        """For each trial that is running in the study, the intermediate values that it has there."""
        for trial in trials:
            self.write(trial)

    def write(self, trial: StoredTrial) -> None:
        """Write what the study lacks of a trial. New trials must come in the order of their numbers."""
        if trial.number >= self._trial_count:
            self._create_trial(trial)
        elif trial.number in self._curves and (trial.has_ended or trial.curve != self._curves[trial.number]):
            self._update_trial(trial)

    def _create_trial(self, trial: StoredTrial) -> None:
        self._storage.create_new_trial(self._study_id, self._space.frozen(trial))
        self._trial_count += 1
        if not trial.has_ended:
            self._curves[trial.number] = trial.curve

    def _update_trial(self, trial: StoredTrial) -> None:
        trial_id = self._find_trial_id(trial.number)
        assert trial_id is not None
        frozen = self._space.frozen(trial)
        # Optuna cannot delete an intermediate value, so one that a rollback has dropped becomes NaN.
        pairs = zip_longest(self._curves[trial.number], trial.curve, fillvalue=math.nan)
        for step, (written, value) in zip(self._steps, pairs, strict=False):
            if value != written:
                self._storage.set_trial_intermediate_value(trial_id, step, value)
        self._curves[trial.number] = trial.curve
        if trial.has_ended:
            if "failure" in frozen.user_attrs:
                self._storage.set_trial_user_attr(trial_id, "failure", frozen.user_attrs["failure"])
            self._storage.set_trial_state_values(trial_id, frozen.state, frozen.values)
            del self._curves[trial.number]

    def _find_trial_id(self, number: int) -> int | None:
        """Return Optuna's id of the trial with that number, or None if the study does not have it."""
        try:
            return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)
        except KeyError:
            return None


def _curve_of(trial: FrozenTrial) -> list[float]:
    return [value for _, value in sorted(trial.intermediate_values.items())]


def study_in_memory(sweep: Sweep, trials: Sequence[TrialWithCurve]) -> optuna.Study:
    """Return a study with the same trials as the stored one, which needs no access to the database."""
    storage = optuna.storages.InMemoryStorage()
    direction = optuna.study.StudyDirection[sweep.objective.goal.upper()]
    study_id = storage.create_new_study([direction], sweep.name)
    space = Space(sweep)
    for trial in trials:
        storage.create_new_trial(study_id, space.frozen(trial))
    return optuna.load_study(study_name=sweep.name, storage=storage)


def open_storage(database: Database) -> RDBStorage:
    """Open Optuna's tables in the database, and silence its progress logs and experimental warnings in this process."""
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return RDBStorage(database.with_password, engine_kwargs=database.options)
