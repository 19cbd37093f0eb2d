"""Places a sweep's parameter values in the unit cube, where the model of the learning curves measures distances."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.parameters import Parameter, value_key
from isosweep.sweepfile.schema import Params, Sweep

Array = NDArray[np.float64]

_MIDDLE = 0.5


class UnitCube:
    """Gives each parameter that varies one coordinate from 0 to 1, or one for each value if those have no order.

    A range's coordinate is its quantile, so a logarithmic range is measured in ratios. Listed numbers are evenly spaced
    in the order of their size. A conditional parameter that a trial does not have lies in the middle.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._axes: dict[str, _Axis] = {}
        for name, parameter in sweep.parameters.items():
            if parameter.choices is None or len(parameter.choices) > 1:
                self._axes[name] = _Axis(parameter)

    @property
    def parameter_count(self) -> int:
        """The number of parameters that vary."""
        return len(self._axes)

    def position(self, params: Params) -> Array:
        """Return the coordinates of a trial's parameters."""
        coordinates = []
        for name, axis in self._axes.items():
            coordinates += axis.coordinates(params[name]) if name in params else [_MIDDLE] * axis.width
        return np.array(coordinates or [_MIDDLE])


class _Axis:
    """Gives the coordinates of one parameter."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        choices: list[Any] = parameter.choices or []
        are_numbers = all(is_number(choice) for choice in choices)
        if are_numbers:
            choices = sorted(choices)
        self._index_by_key = {value_key(choice): index for index, choice in enumerate(choices)}
        self.width = 1 if are_numbers or len(choices) == 2 else len(choices)

    def coordinates(self, value: Any) -> list[float]:
        if not self._index_by_key:
            return [self._parameter.quantile_of(value)]
        index = self._index_by_key[value_key(value)]
        if self.width == 1:
            return [index / (len(self._index_by_key) - 1)]
        one_hot = [0.0] * self.width
        one_hot[index] = math.sqrt(0.5)  # Any two values are then as far apart as the ends of a range.
        return one_hot
