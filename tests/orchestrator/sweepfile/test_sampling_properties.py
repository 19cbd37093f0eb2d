"""Compares a grid's numbered cells with a list of all combinations of its values."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.sampling import Conditions, Grid
from support.properties import seeded

NAMES = st.permutations("abcde")
VALUES = st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True)


@st.composite
def search_spaces(draw):
    """Return each parameter's values and its `when`, by name. A condition names only earlier parameters."""
    values, conditions = {}, {}
    for name in draw(NAMES)[: draw(st.integers(1, 5))]:
        parents = [earlier for earlier in values if draw(st.booleans())]
        conditions[name] = {parent: draw(VALUES) for parent in parents}
        values[name] = draw(VALUES)
    return values, conditions


def make_grid(values, conditions, order):
    """Return the grid of a sweep file that lists the parameters in that order."""
    names = [name for name in order if name in values]
    parameters = {name: Parameter(values=values[name], when=conditions.get(name, {})) for name in names}
    return Grid({name: values[name] for name in names}, Conditions(parameters))


def all_distinct_cells(values, conditions):
    cells = set()
    for combination in product(*values.values()):
        cell = {}
        for name, value in zip(values, combination, strict=True):
            if all(cell.get(parent) in wanted for parent, wanted in conditions[name].items()):
                cell[name] = value
        cells.add(frozenset(cell.items()))
    return cells


@seeded(80)
@given(search_spaces(), NAMES)
def test_a_grid_with_conditions_has_each_distinct_cell_once_and_then_starts_again(space, order):
    expected = all_distinct_cells(*space)

    grid = make_grid(*space, order)
    cells = [grid[number] for number in range(grid.count)]

    assert grid.count == len(expected)
    assert {frozenset(cell.items()) for cell in cells} == expected
    assert [grid[grid.count + number] for number in range(grid.count)] == cells


@seeded(30)
@given(st.dictionaries(st.sampled_from("abcde"), VALUES, min_size=1), NAMES)
def test_without_conditions_the_last_name_in_the_alphabet_varies_fastest(values, order):
    names = sorted(values)
    expected = [dict(zip(names, cell, strict=True)) for cell in product(*(values[name] for name in names))]

    grid = make_grid(values, {}, order)

    assert [grid[number] for number in range(grid.count)] == expected
