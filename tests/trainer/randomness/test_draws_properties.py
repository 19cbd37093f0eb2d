"""Compares the random numbers that any part of a batch gets with those that its rows get in the whole batch."""

from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from isobatch.randomness.draws import Draws, Part, find_row_axes
from isobatch.randomness.hashing import HashedDraw
from support.properties import seeded

SEEDS = st.integers(0, 99)
HASHED_KINDS = {
    "mask": lambda draw: draw.mask(0.5, out=torch.empty([len(axis) for axis in draw.positions])),
    "uniform": HashedDraw.uniform,
    "normal": HashedDraw.normal,
    "integers": HashedDraw.integers,
}
OPERATORS = {
    "dropout": lambda shape: functional.dropout(torch.ones(shape), 0.5),
    "rand": torch.rand,
    "randn": torch.randn,
    "randint": lambda shape: torch.randint(-5, 1000, shape),
    "bernoulli": lambda shape: torch.bernoulli(torch.full(shape, 0.5)),
    "normal": lambda shape: torch.normal(torch.ones(shape), 2.0),
    "exponential": lambda shape: torch.empty(shape).exponential_(),
    "gamma": lambda shape: torch.distributions.Gamma(2.0, 1.0).sample(shape),
}
HEADS = 2
# Each lays a draw out as some layers do, and returns it with the rows first and the time last.
LAYOUTS = {
    "rows, time": lambda draw, rows, time: draw((rows, time)),
    "time, rows": lambda draw, rows, time: draw((time, rows)).T,
    "heads, rows, time": lambda draw, rows, time: draw((HEADS, rows, time)).transpose(0, 1),
    "rows x heads, time": lambda draw, rows, time: draw((rows * HEADS, time)).view(rows, HEADS, time),
    "time x rows": lambda draw, rows, time: draw((time * rows,)).view(time, rows).T,
    "once for all rows": lambda draw, rows, time: draw((time,)).expand(rows, time),
}


def some_of(length):
    """Return a strategy for some of the indices along an axis, in any order."""
    return st.lists(st.integers(0, length - 1), min_size=1, max_size=length, unique=True)


def assert_same(found, expected):
    """Allow only for the last bits, in which torch's vectorized functions may differ from its plain ones."""
    torch.testing.assert_close(found, expected, rtol=1e-6 if found.is_floating_point() else 0, atol=0)


@seeded(50)
@given(SEEDS, st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_a_hashed_draw_at_some_positions_is_that_part_of_the_whole_draw(key, shape, data):
    chosen = [data.draw(some_of(length)) for length in shape]
    whole = HashedDraw(key, tuple(map(range, shape)), torch.device("cpu"))
    part = HashedDraw(key, tuple(map(tuple, chosen)), torch.device("cpu"))

    for numbers_of in HASHED_KINDS.values():
        expected = numbers_of(whole)
        for axis, indices in enumerate(chosen):
            expected = expected.index_select(axis, torch.tensor(indices))
        assert_same(numbers_of(part), expected)


def run_step(operators, layout, row_count, time, seed, part=None):
    """Return what a layer draws with each of the operators in turn."""
    torch.manual_seed(seed)
    draws = Draws(lambda: "layer", Counter())
    draws.part = part
    with draws.active():
        return [LAYOUTS[layout](OPERATORS[name], row_count, time) for name in operators]


def learn_row_axes(operators, layout):
    """Find each draw's rows as the trainer does, from two passes of different sizes."""
    parts = [Part(range(row_count), total_rows=3) for row_count in (3, 2)]
    for part in parts:
        run_step(operators, layout, len(part.rows), time=3, seed=0, part=part)
    return find_row_axes(parts, rows_vary_fastest=layout == "time x rows")


@seeded(80)
@given(
    operators=st.lists(st.sampled_from(list(OPERATORS)), min_size=1, max_size=3),
    layout=st.sampled_from(list(LAYOUTS)),
    total_rows=st.integers(2, 12),
    time=st.integers(1, 8),
    padding=st.integers(0, 3),
    seed=SEEDS,
    data=st.data(),
)
def test_any_rows_draw_what_they_do_in_the_whole_padded_batch(operators, layout, total_rows, time, padding, seed, data):
    rows = data.draw(some_of(total_rows), label="rows")
    part = Part(rows, total_rows, learn_row_axes(operators, layout))

    in_part = run_step(operators, layout, len(rows), time, seed, part)
    in_whole = run_step(operators, layout, total_rows, time + padding, seed)

    assert not part.has_unknown_draw
    for found, whole in zip(in_part, in_whole, strict=True):
        assert_same(found, whole[rows][..., :time])
