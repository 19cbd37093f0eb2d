"""Keeping a search from trying a discrete point twice."""

import random
from collections.abc import Hashable

from isosweep.sweepfile import draws
from isosweep.sweepfile.parameters import identity
from isosweep.sweepfile.schema import GUIDED, Params, Sweep

_REDRAWS = 100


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
        sweep = self._sweep
        rng = random.Random(f"{sweep.seed}/{number}")
        varied = [name for name in params if sweep.parameters[name].kind != "constant"]
        for attempt in range(_REDRAWS):
            other = draws.independent(sweep.parameters, sweep.seed, f"{number}.{attempt}")
            if sweep.method in GUIDED:  # it was chosen for a reason, so as little as possible is changed
                changed = rng.sample(varied, min(len(varied), 1 + attempt // 20))
                other |= {name: value for name, value in params.items() if name not in changed}
            if _key(other := sweep.conditions.active(other)) not in self._tried:
                return other
        if (cells := sweep.cells) is not None:
            start = rng.randrange(cells.count)
            for index in range(start, start + cells.count):
                if _key(cells[index]) not in self._tried:
                    return cells[index]
            self._is_spent = True
        return params


def _key(params: Params) -> Hashable:
    return frozenset((name, identity(value)) for name, value in params.items())
