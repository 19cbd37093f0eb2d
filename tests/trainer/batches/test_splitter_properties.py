"""Checks the splitter's micro-batches against its limits, and against a search of all ways to cut a batch.

Widths and limits are in tenths of a second here, so that the checks are exact while the splitter works with floats.
"""

from itertools import chain

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from isobatch.batches.batch import Batch
from isobatch.batches.layout import Layout
from isobatch.batches.splitter import BatchSplitter
from support.properties import seeded

WIDTH = st.integers(1, 12)
EQUAL_WIDTHS = st.builds(lambda width, row_count: [width] * row_count, WIDTH, st.integers(1, 24))
WIDTHS = st.lists(WIDTH, min_size=1, max_size=24) | EQUAL_WIDTHS
LIMITS = st.integers(1, 60)
GROUPS = st.sampled_from([1, 1, 2, 3, 4])
MIN_STEPS = st.integers(1, 6)
SHUFFLE_KEYS = st.integers(0, 99)


class TrimsPadding:
    """Is a module whose batch is a tensor of lengths, and whose micro-batches are only as wide as their widest row."""

    def example_sizes(self, batch):
        return batch

    def split_batch(self, batch, rows):
        return batch[rows]


def batch_of(widths):
    return Batch(torch.tensor(widths, dtype=torch.float64) / 10, TrimsPadding(), Layout())


def padded_size(rows, widths):
    return len(rows) * max(widths[row] for row in rows)


def fits(rows, widths, limit, smallest_part=1):
    """Return whether the rows are within the limit, or are too few to be cut further."""
    return len(rows) <= smallest_part or padded_size(rows, widths) <= limit


def all_splits(row_count):
    """Yield every way to put the rows into micro-batches."""
    if row_count == 0:
        yield []
        return
    last_row = row_count - 1
    for split in all_splits(last_row):
        yield [*split, [last_row]]
        for chosen in split:
            yield [[*rows, last_row] if rows is chosen else rows for rows in split]


@seeded(100)
@given(WIDTHS, LIMITS, GROUPS, MIN_STEPS, st.booleans(), st.none() | SHUFFLE_KEYS)
def test_each_row_runs_once_in_order_and_with_its_whole_group(widths, limit, group, min_steps, equal, shuffle_key):
    splitter = BatchSplitter(limit / 10, min_steps, equal, group=group, shuffle_key=shuffle_key)

    split = splitter.split(batch_of(widths))

    assert sorted(chain(*split)) == list(range(len(widths)))
    for rows in split:
        groups = {row // group for row in rows}
        assert rows and rows == [row for row in range(len(widths)) if row // group in groups]


@seeded(100)
@given(WIDTHS, LIMITS, GROUPS, MIN_STEPS, st.booleans())
def test_micro_batches_fit_and_are_as_many_as_was_asked(widths, limit, group, min_steps, equal):
    group_count = len({row // group for row in range(len(widths))})

    split = BatchSplitter(limit / 10, min_steps, equal, group=group).split(batch_of(widths))

    assert all(fits(rows, widths, limit, smallest_part=group) for rows in split)
    assert len(split) >= min(min_steps, group_count)


@seeded(60)
@given(st.lists(WIDTH, min_size=1, max_size=7), st.integers(1, 36))
@example(widths=[1, 1, 1], limit=3)  # In floats, 0.3 / 0.1 is less than 3.
def test_no_split_that_fits_has_fewer_micro_batches(widths, limit):
    fitting = [split for split in all_splits(len(widths)) if all(fits(rows, widths, limit) for rows in split)]

    split = BatchSplitter(limit / 10).split(batch_of(widths))

    assert len(split) == min(map(len, fitting))


@seeded(60)
@given(WIDTHS, LIMITS, MIN_STEPS)
@example(widths=[1] * 6, limit=6, min_steps=4)
def test_equal_micro_batches_have_the_most_rows_that_divide_the_batch(widths, limit, min_steps):
    row_count = len(widths)
    divisors = [rows for rows in range(1, row_count + 1) if row_count % rows == 0]
    allowed = [rows for rows in divisors if rows * max(widths) <= limit and row_count // rows >= min_steps]

    split = BatchSplitter(limit / 10, min_steps, equal=True).split(batch_of(widths))

    assert {len(rows) for rows in split} == {max(allowed, default=1)}


@seeded(100)
@given(WIDTHS, LIMITS, GROUPS, SHUFFLE_KEYS)
def test_a_shuffled_split_fits_too_unless_it_pairs_single_rows(widths, limit, group, shuffle_key):
    batch = batch_of(widths)
    has_only_single_rows = len(BatchSplitter(limit / 10, group=group).split(batch)) == len(widths)
    smallest_part = 2 if has_only_single_rows else group

    split = BatchSplitter(limit / 10, group=group, shuffle_key=shuffle_key).split(batch)

    assert all(fits(rows, widths, limit, smallest_part) for rows in split)


@seeded(60)
@given(WIDTHS, LIMITS, st.none() | SHUFFLE_KEYS)
def test_after_running_out_of_memory_rows_as_wide_run_half_as_many_at_a_time(widths, limit, shuffle_key):
    batch = batch_of(widths)
    splitter = BatchSplitter(limit / 10, shuffle_key=shuffle_key)
    failed_rows = splitter.split(batch)[0]
    failed_width = max(widths[row] for row in failed_rows)

    splitter.shrink(batch, failed_rows, factor=0.5)

    for rows in splitter.split(batch):
        if any(widths[row] >= failed_width for row in rows):
            assert fits(rows, widths, limit=padded_size(failed_rows, widths) / 2)
