"""Conditional parameters, and the points of a discrete space in W&B's order."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate

from pydantic import JsonValue

from isosweep.errors import suggest
from isosweep.sweepfile.base import mistake
from isosweep.sweepfile.parameters import Parameter, identity

Params = dict[str, JsonValue]
MAX_BRANCHES = 10_000


class Conditions:
    """Raises a validation error if a `when` cannot be judged."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._when = {name: parameter.when for name, parameter in parameters.items() if parameter.when}
        for name, when in self._when.items():
            for other in when:
                where = ("parameters", name, "when", other)
                if other not in parameters:
                    raise mistake(
                        f"there is no such parameter. {suggest(other, sorted(parameters.keys() - {name}))}", *where
                    )
                if parameters[other].choices is None:
                    raise mistake("a condition needs a parameter with listed values, and this is a range.", *where)
        try:
            self._order = list(
                TopologicalSorter({name: sorted(self._when[name]) for name in self._when}).static_order()
            )
        except CycleError as error:
            circle = error.args[1]
            message = f"these depend on each other: {', '.join(circle[1:])}. Remove a condition."
            raise mistake(message, "parameters", circle[0], "when") from None
        self.switches = [name for name in self._order if any(name in when for when in self._when.values())]
        """The parameters that others depend on, each after those that it depends on itself."""
        if math.prod(len(parameters[name].choices or ()) for name in self.switches) > MAX_BRANCHES:
            message = f"the parameters that are named under `when` may have at most {MAX_BRANCHES} combinations."
            raise mistake(message, "parameters")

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


class Cells:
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
