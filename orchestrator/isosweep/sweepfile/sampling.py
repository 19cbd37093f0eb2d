"""Conditional parameters, and the points of a discrete space in W&B's order.

Points that follow from a seed and a number alone.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any

from pydantic import JsonValue

from isosweep.errors import suggest
from isosweep.sweepfile.fields import validation_error
from isosweep.sweepfile.parameters import Parameter, identity

Params = dict[str, JsonValue]
MAX_BRANCHES = 10_000
_BLOCK = 256
_SOBOL_POINTS = 2**30


class Conditions:
    """Raises a validation error if a `when` cannot be judged."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._when = {name: parameter.when for name, parameter in parameters.items() if parameter.when}
        for name, when in self._when.items():
            for other in when:
                where = ("parameters", name, "when", other)
                if other not in parameters:
                    raise validation_error(
                        f"there is no such parameter. {suggest(other, sorted(parameters.keys() - {name}))}", *where
                    )
                if parameters[other].choices is None:
                    raise validation_error(
                        "a condition needs a parameter with listed values, and this is a range.", *where
                    )
        try:
            self._order = list(
                TopologicalSorter({name: sorted(self._when[name]) for name in self._when}).static_order()
            )
        except CycleError as error:
            circle = error.args[1]
            message = f"these depend on each other: {', '.join(circle[1:])}. Remove a condition."
            raise validation_error(message, "parameters", circle[0], "when") from None
        self.switches = [name for name in self._order if any(name in when for when in self._when.values())]
        """The parameters that others depend on, each after those that it depends on itself."""
        if math.prod(len(parameters[name].choices or ()) for name in self.switches) > MAX_BRANCHES:
            message = f"the parameters that are named under `when` may have at most {MAX_BRANCHES} combinations."
            raise validation_error(message, "parameters")

    def holds(self, name: str, params: Params) -> bool:
        when = self._when.get(name, {})
        return all(other in params and matches(params[other], wanted) for other, wanted in when.items())

    def active(self, params: Params) -> Params:
        """Without those whose condition does not hold."""
        kept = dict(params)
        for name in self._order:
            if not self.holds(name, kept):
                kept.pop(name, None)
        return kept


def matches(value: JsonValue, wanted: JsonValue) -> bool:
    return identity(value) in map(identity, [wanted, *wanted] if isinstance(wanted, list) else [wanted])


class Grid:
    """Each distinct point once. Names are sorted and the last varies fastest, but switches vary slowest of all."""

    def __init__(self, axes: Mapping[str, Sequence[JsonValue]], conditions: Conditions) -> None:
        self._axes = axes
        branches: list[Params] = [{}]
        for name in conditions.switches:
            branches = [
                branch | extra
                for branch in branches
                for extra in ([{name: value} for value in axes[name]] if conditions.holds(name, branch) else [{}])
            ]
        rest = sorted(axes.keys() - set(conditions.switches), reverse=True)
        self._branches = [(branch, [name for name in rest if conditions.holds(name, branch)]) for branch in branches]
        sizes = (math.prod(len(axes[name]) for name in names) for _, names in self._branches)
        self._starts = list(accumulate(sizes, initial=0))
        self.count = self._starts[-1]

    def __getitem__(self, number: int) -> Params:
        number %= self.count
        index = bisect_right(self._starts, number) - 1
        (branch, names), number = self._branches[index], number - self._starts[index]
        cell = dict(branch)
        for name in names:
            number, place = divmod(number, len(self._axes[name]))
            cell[name] = self._axes[name][place]
        return {name: cell[name] for name in self._axes if name in cell}


def independent(parameters: Mapping[str, Parameter], seed: int, number: int | str) -> Params:
    """Pinning one parameter changes no other's draw."""
    return {name: p.at(random.Random(f"{seed}/{number}/{name}").random()) for name, p in parameters.items()}


def sobol(parameters: Mapping[str, Parameter], seed: int, number: int) -> Params:
    """The quantiles of Optuna's scrambled `QMCSampler`, through each parameter's own distribution."""
    varied = sorted(name for name, parameter in parameters.items() if parameter.kind != "constant")
    if not varied or number >= _SOBOL_POINTS:
        return independent(parameters, seed, number)
    quantiles = dict(zip(varied, _block(len(varied), seed, number // _BLOCK)[number % _BLOCK], strict=True))
    return {name: parameter.at(quantiles.get(name, 0)) for name, parameter in parameters.items()}


@lru_cache(8)
def _block(dimensions: int, seed: int, index: int) -> Any:
    from scipy.stats.qmc import Sobol  # slow to import

    sequence = Sobol(dimensions, seed=seed)
    return (sequence.fast_forward(index * _BLOCK) if index else sequence).random(_BLOCK).tolist()
