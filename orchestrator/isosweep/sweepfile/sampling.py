"""Gives the parameters of a grid, random or quasi-random search, and applies their `when` conditions.

These follow from a seed and a number alone. The searches that learn from results are in `isosweep.search.samplers`.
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
from isosweep.sweepfile.parameters import Parameter, value_key

Params = dict[str, JsonValue]
"""A trial's parameter values, by dotted name."""

_MAX_PARENT_COMBINATIONS = 10_000
_SOBOL_BLOCK_SIZE = 256
_MAX_SOBOL_POINTS = 2**30


def sample_random(parameters: Mapping[str, Parameter], seed: int, number: int) -> Params:
    """Return the random draw with that number, before conditions are applied.

    Each parameter has its own generator, so that pinning one changes no other's draw.
    """
    params = {}
    for name, parameter in parameters.items():
        rng = random.Random(f"{seed}/{number}/{name}")  # Any change to this text changes every sweep's trials.
        params[name] = parameter.value_at(rng.random())
    return params


def sample_sobol(parameters: Mapping[str, Parameter], seed: int, number: int) -> Params:
    """Return the point of a scrambled Sobol sequence with that number, before conditions are applied.

    The quantiles are those of Optuna's `QMCSampler`, and each goes through its parameter's own distribution.
    """
    varied = sorted(name for name, parameter in parameters.items() if parameter.kind != "constant")
    if not varied or number >= _MAX_SOBOL_POINTS:
        return sample_random(parameters, seed, number)
    block_index, row = divmod(number, _SOBOL_BLOCK_SIZE)
    block = _sobol_block(len(varied), seed, block_index)
    quantiles = dict(zip(varied, block[row], strict=True))
    return {name: parameter.value_at(quantiles.get(name, 0)) for name, parameter in parameters.items()}


@lru_cache(8)
def _sobol_block(dimensions: int, seed: int, block_index: int) -> Any:
    """Return one block of consecutive Sobol points, each a list of quantiles."""
    from scipy.stats.qmc import Sobol  # SciPy is slow to import.

    sequence = Sobol(dimensions, seed=seed)
    if block_index > 0:
        sequence.fast_forward(block_index * _SOBOL_BLOCK_SIZE)
    return sequence.random(_SOBOL_BLOCK_SIZE).tolist()


class Conditions:
    """Decides which conditional parameters a trial has. A parameter that some `when` names is called a parent.

    The constructor raises a validation error if a parent is missing or is a range, if conditions form a cycle, or if
    the parents have too many combinations.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._when = {name: parameter.when for name, parameter in parameters.items() if parameter.when}
        self._check_parents(parameters)
        self._order = self._sort_parents_first()
        parent_names = {parent for when in self._when.values() for parent in when}
        self.parents = [name for name in self._order if name in parent_names]
        """The parameters that others depend on, each after those that it depends on itself."""

        combinations = math.prod(len(parameters[name].choices or ()) for name in self.parents)
        if combinations > _MAX_PARENT_COMBINATIONS:
            raise validation_error(
                f"the parameters that are named under `when` may have at most {_MAX_PARENT_COMBINATIONS} combinations.",
                "parameters",
            )

    def is_active(self, name: str, params: Params) -> bool:
        """Return whether the parameter's condition holds for `params`. It always does if there is none."""
        when = self._when.get(name, {})
        return all(parent in params and matches_condition(params[parent], wanted) for parent, wanted in when.items())

    def active(self, params: Params) -> Params:
        """Return `params` without the parameters whose condition does not hold."""
        kept = dict(params)
        for name in self._order:
            if not self.is_active(name, kept):
                kept.pop(name, None)
        return kept

    def _check_parents(self, parameters: Mapping[str, Parameter]) -> None:
        for name, when in self._when.items():
            for parent in when:
                location = ("parameters", name, "when", parent)
                if parent not in parameters:
                    fix = suggest(parent, sorted(parameters.keys() - {name}))
                    raise validation_error(f"there is no such parameter. {fix}", *location)
                if parameters[parent].choices is None:
                    message = "a condition needs a parameter with listed values, and this is a range."
                    raise validation_error(message, *location)

    def _sort_parents_first(self) -> list[str]:
        """Return the conditional parameters and their parents, each after its own parents."""
        parents_by_name = {name: sorted(when) for name, when in self._when.items()}
        try:
            return list(TopologicalSorter(parents_by_name).static_order())
        except CycleError as error:
            cycle = error.args[1]
            message = f"these depend on each other: {', '.join(cycle[1:])}. Remove a condition."
            raise validation_error(message, "parameters", cycle[0], "when") from None


def matches_condition(value: JsonValue, wanted: JsonValue) -> bool:
    """Return whether `value` is what a `when` asks for, or is in the list that it asks for."""
    accepted = [wanted, *wanted] if isinstance(wanted, list) else [wanted]
    return value_key(value) in map(value_key, accepted)


class Grid:
    """Numbers every distinct combination of the parameters' values, in W&B's order, without listing them.

    Names are sorted and the last varies fastest. The parents of conditional parameters vary slowest of all. Each
    combination of their values is a branch, which is a plain grid of the other parameters that are active in it.
    """

    def __init__(self, values: Mapping[str, Sequence[JsonValue]], conditions: Conditions) -> None:
        self._values = values
        fastest_first = sorted(values.keys() - set(conditions.parents), reverse=True)
        self._branches: list[tuple[Params, list[str]]] = []
        sizes = []
        for parent_params in _parent_combinations(values, conditions):
            active_names = [name for name in fastest_first if conditions.is_active(name, parent_params)]
            self._branches.append((parent_params, active_names))
            sizes.append(math.prod(len(values[name]) for name in active_names))
        self._branch_starts = list(accumulate(sizes, initial=0))
        self.count = self._branch_starts[-1]
        """The number of cells, which may be too large for `len`."""

    def __getitem__(self, number: int) -> Params:
        """Return the cell with that number. Past the last cell, the grid starts again."""
        number %= self.count
        branch_index = bisect_right(self._branch_starts, number) - 1
        parent_params, active_names = self._branches[branch_index]
        offset = number - self._branch_starts[branch_index]
        cell = dict(parent_params)
        for name in active_names:
            offset, value_index = divmod(offset, len(self._values[name]))
            cell[name] = self._values[name][value_index]
        return {name: cell[name] for name in self._values if name in cell}


def _parent_combinations(values: Mapping[str, Sequence[JsonValue]], conditions: Conditions) -> list[Params]:
    """Return every combination of the parents' values. A parent is left out where its own condition does not hold."""
    combinations: list[Params] = [{}]
    for name in conditions.parents:
        extended = []
        for combination in combinations:
            if conditions.is_active(name, combination):
                extended += [combination | {name: value} for value in values[name]]
            else:
                extended.append(combination)
        combinations = extended
    return combinations
