"""Keeps a search from trying the same parameters twice while there are others to try."""

import random
from collections.abc import Hashable
from typing import Any

from isosweep.sweepfile.parameters import Parameter, value_key
from isosweep.sweepfile.schema import GUIDED_METHODS, Params, Sweep

_CANDIDATES_PER_ROUND = 32
_REDRAWN_PER_ROUND = (1, 2, 4, 16)
"""How many parameters a guided search draws again in each round. It chose them for a reason, so it starts with few."""


class DuplicateFilter:
    """Remembers the parameters of a sweep's trials, and replaces a suggestion that repeats one of them."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tried: set[Hashable] = set()
        self._is_exhausted = False

    def add(self, params: Params) -> None:
        """Record that a trial has these parameters."""
        self._tried.add(_params_key(params))

    def replace_if_tried(self, params: Params, number: int) -> Params:
        """Return `params` if no trial has had them, and otherwise others that none has had.

        A guided search gets the nearest that are found. Once everything has been tried, `params` are returned as they
        are. `number` and the sweep's seed decide the draws.
        """
        if self._is_exhausted or not self._is_tried(params):
            return params
        rng = random.Random(f"{self._sweep.seed}/{number}")  # Any change to this text changes sweeps' trials.
        is_guided = self._sweep.method in GUIDED_METHODS
        varied = [name for name in params if self._sweep.parameters[name].kind != "constant"]
        counts = _REDRAWN_PER_ROUND if is_guided else (len(varied),)
        for count in counts:
            candidates = self._draw_untried(params, varied, min(count, len(varied)), rng)
            if candidates and is_guided:
                return min(candidates, key=lambda candidate: self._distance(params, candidate))
            if candidates:
                return candidates[0]
        return self._find_untried_cell(rng) or params

    def _is_tried(self, params: Params) -> bool:
        return _params_key(params) in self._tried

    def _draw_untried(self, params: Params, varied: list[str], count: int, rng: random.Random) -> list[Params]:
        """Return the untried ones among some copies of `params`, each with `count` of the `varied` drawn again."""
        candidates = []
        for _ in range(_CANDIDATES_PER_ROUND):
            candidate = self._redraw(params, rng.sample(varied, count), rng)
            if not self._is_tried(candidate):
                candidates.append(candidate)
        return candidates

    def _redraw(self, params: Params, names: list[str], rng: random.Random) -> Params:
        """Return `params` with `names` drawn again. A conditional parameter that becomes active is drawn too."""
        redrawn = {}
        for name, parameter in self._sweep.parameters.items():
            is_kept = name in params and name not in names
            redrawn[name] = params[name] if is_kept else parameter.value_at(rng.random())
        return self._sweep.conditions.active(redrawn)

    def _distance(self, first: Params, second: Params) -> float:
        """Return the sum of the distances between the values of the parameters that both have."""
        parameters = self._sweep.parameters
        return sum(_value_distance(parameters[name], first[name], second[name]) for name in first if name in second)

    def _find_untried_cell(self, rng: random.Random) -> Params | None:
        """Search a discrete space cell by cell, from a random start. Return None if it is continuous or used up."""
        grid = self._sweep.grid
        if grid is None:
            return None
        start = rng.randrange(grid.count)
        for number in range(start, start + grid.count):
            if not self._is_tried(grid[number]):
                return grid[number]
        self._is_exhausted = True
        return None


def _value_distance(parameter: Parameter, first: Any, second: Any) -> float:
    """Return a distance from 0 to 1: between quantiles for a range, and 1 for two listed values that differ."""
    if parameter.choices is None:
        return abs(parameter.quantile_of(first) - parameter.quantile_of(second))
    return 0 if value_key(first) == value_key(second) else 1


def _params_key(params: Params) -> Hashable:
    return frozenset((name, value_key(value)) for name, value in params.items())
