"""A sweep's parameters as Optuna distributions, such that the study holds the very values that trials used."""

import json
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import JsonValue

from isosweep.sweepfile.parameters import Parameter


class Dimension:
    def __init__(self, parameter: Parameter, on_grid: bool) -> None:
        self._parameter = parameter
        self._choices = parameter.grid() if on_grid else parameter.choices
        # Optuna would confuse 1 with True, and cannot store lists or maps as choices. Those go in as JSON text.
        choices = self._choices or []
        self._as_text = any(isinstance(value, list | dict) for value in choices) or len(set(choices)) < len(choices)
        self.distribution = self._distribution()

    def stored(self, value: JsonValue) -> Any:
        return json.dumps(value) if self._as_text else value

    def value(self, stored: Any) -> JsonValue:
        value: JsonValue = json.loads(stored) if self._as_text else stored
        return value

    def snapped(self, stored: Any) -> Any:
        """Optuna has no logarithmic range with a step, so its suggestions are rounded before they are stored."""
        return stored if self._choices is not None else self._parameter.snap(stored)

    def _distribution(self) -> BaseDistribution:
        if self._choices is not None:
            return CategoricalDistribution([self.stored(value) for value in self._choices])
        low, high = self._parameter.extremes
        log = self._parameter.is_log and low > 0
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, log=log)
        return FloatDistribution(low, high, log=log)
