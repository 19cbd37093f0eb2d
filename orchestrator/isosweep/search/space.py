"""A sweep's parameters as Optuna distributions, such that the study holds the very values that trials used."""

import json
import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import JsonValue

from isosweep.errors import InputError, suggest
from isosweep.store.rows import StoredTrial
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
