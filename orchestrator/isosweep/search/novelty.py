"""Keeping a search from trying a discrete point twice."""

import random
from collections.abc import Hashable
from typing import Any

from isosweep.sweepfile.parameters import Parameter, identity
from isosweep.sweepfile.schema import GUIDED, Params, Sweep

_REDRAWS = 32
_CHANGES = (1, 2, 4, 16)
"""How many parameters are drawn again, in each round."""


class Novelty:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tried: set[Hashable] = set()
        self._is_spent = False

    def note(self, params: Params) -> None:
        self._tried.add(_key(params))

    def untried(self, params: Params, number: int) -> Params:
        """`params`, or a point that no trial has had. Once there is none, points are repeated."""
        if self._is_spent or _key(params) not in self._tried:
            return params
        rng, is_guided = random.Random(f"{self._sweep.seed}/{number}"), self._sweep.method in GUIDED
        varied = [name for name in params if self._sweep.parameters[name].kind != "constant"]
        for count in _CHANGES if is_guided else [len(varied)]:  # a guided search had a reason, so little is changed
            redrawn = (self._redrawn(params, rng.sample(varied, min(count, len(varied))), rng) for _ in range(_REDRAWS))
            if fresh := [other for other in redrawn if _key(other) not in self._tried]:
                return min(fresh, key=lambda other: self._distance(params, other)) if is_guided else fresh[0]
        return self._next_cell(rng) or params

    def _redrawn(self, params: Params, names: list[str], rng: random.Random) -> Params:
        """A parameter that this switches on is drawn too."""
        drawn = {
            name: params[name] if name in params and name not in names else parameter.at(rng.random())
            for name, parameter in self._sweep.parameters.items()
        }
        return self._sweep.conditions.active(drawn)

    def _distance(self, one: Params, other: Params) -> float:
        def apart(parameter: Parameter, first: Any, second: Any) -> float:
            if parameter.choices is None:
                return abs(parameter.quantile_of(first) - parameter.quantile_of(second))
            return identity(first) != identity(second)

        return sum(apart(self._sweep.parameters[name], one[name], other[name]) for name in one if name in other)

    def _next_cell(self, rng: random.Random) -> Params | None:
        if (cells := self._sweep.cells) is None:
            return None
        start = rng.randrange(cells.count)
        for index in range(start, start + cells.count):
            if _key(cells[index]) not in self._tried:
                return cells[index]
        self._is_spent = True
        return None


def _key(params: Params) -> Hashable:
    return frozenset((name, identity(value)) for name, value in params.items())
