"""Chooses which rows of a batch go into which micro-batch.

A row's width is what it counts for in memory, in the notional batch's unit. Rows are padded to the widest one, so a
micro-batch's size is its number of rows times the width of its widest row.
"""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

from isobatch.batches.batch import Batch
from isobatch.plan import ROUNDING, solve

Split = list[list[int]]
"""The indices of the rows in each micro-batch."""

_SIMILAR_WIDTH = 0.8
"""An out-of-memory error limits later micro-batches whose width is at least this share of the one that failed."""
_MAX_ROWS = 2**62
"""The number of rows that stands for no limit, since infinity is not an integer."""


@dataclass
class BatchSplitter:
    """Splits one loader's batches into micro-batches that are no larger than `max_size`."""

    max_size: float = math.inf
    min_steps: int = 1
    """The fewest micro-batches to make, if the batch has that many rows."""
    equal: bool = False
    """Whether all the micro-batches of a batch must have the same number of rows."""
    probed_row_elements: float | None = None
    """`Batch.row_elements` of the batch on which `max_size` was measured. None if the user chose the split."""
    group: int = 1
    """The rows of a BatchNorm group, which no cut may divide."""
    counts_rows: bool = False
    """Whether `max_size` is a number of rows, even if the examples have sizes."""
    shuffle_key: int | None = None
    """If set, the rows are shuffled by this key, and cut otherwise than they would be without it."""
    oom_limits: tuple[tuple[float, float], ...] = ()
    """For each out-of-memory error, the width that failed and the largest size that is allowed since."""

    def split(self, batch: Batch) -> Split:
        """Return the rows of each micro-batch. A row that is larger than the limit gets a micro-batch to itself."""
        split = self._split_in_order(batch)
        if self.shuffle_key is None or not split:
            return split
        widths = self.widths(batch)
        if min(widths) != max(widths) and self.group == 1:
            return self._fill_in_random_order(widths, max(map(len, split)) if len(split) > 1 else len(widths) - 1)
        return split_otherwise(len(widths), len(split), self.group, self.shuffle_key, may_pair=not self.oom_limits)

    def _split_in_order(self, batch: Batch) -> Split:
        widths = self.widths(batch)
        if not widths:
            return []
        row_count = len(widths)
        widest = max(widths)
        max_rows = self._rows_that_fit(widest)
        if self.group > 1:
            groups_per_part = max(1, max_rows // self.group)
            group_count = math.ceil(row_count / self.group)
            steps = max(math.ceil(group_count / groups_per_part), self.min_steps)
            return split_evenly(row_count, min(group_count, steps), self.group)
        must_be_even = self.equal or self.min_steps > 1
        if not must_be_even and max_rows < row_count and min(widths) != widest:
            return self._split_by_width(widths)
        rows_per_step = max(1, row_count // self.min_steps) if self.equal else math.ceil(row_count / self.min_steps)
        max_rows = min(max_rows, rows_per_step)
        steps = solve(row_count, max_rows, equal=self.equal).accumulation_steps
        steps = max(steps, self.min_steps)
        return split_evenly(row_count, min(row_count, steps))

    def max_rows(self, batch: Batch) -> int:
        """Return how many rows may run together if all keep the padding of the batch's widest."""
        max_rows = self._rows_that_fit(max(self.widths(batch)))
        return min(max_rows, math.ceil(len(batch) / self.min_steps)) if self.min_steps > 1 else max_rows

    def shrink(self, batch: Batch, failed_rows: list[int], factor: float) -> None:
        """Record that `failed_rows` ran out of memory together, so that later micro-batches hold `factor` as many."""
        widths = self.widths(batch)
        width = max(widths[row] for row in failed_rows)
        max_rows = max(1, math.floor(len(failed_rows) * factor))
        self.oom_limits += ((width, width * max_rows),)

    def max_size_at(self, width: float) -> float:
        """Return the largest size that is allowed for a micro-batch whose widest row has this width.

        Memory grows faster than width, so an out-of-memory error does not limit rows that are much narrower.
        """
        max_size = self.max_size
        for failed_width, limit in self.oom_limits:
            if width >= failed_width * _SIMILAR_WIDTH:
                max_size = min(max_size, limit)
        return max_size

    def widths(self, batch: Batch) -> list[float]:
        """Return each row's width, in the unit of `max_size`. No width is 0."""
        if self.counts_rows:
            return [1] * len(batch)
        trims_padding = batch.has_example_sizes and batch.has_split_batch
        if self.probed_row_elements is None or trims_padding:
            return [max(size, ROUNDING) for size in batch.sizes]
        # Each row keeps the whole batch's padding. A measured limit is about memory, so that padding counts.
        if batch.has_example_sizes:
            padded_width = max(batch.sizes, default=0)
        else:
            padded_width = batch.row_elements / self.probed_row_elements
        return [max(padded_width, ROUNDING)] * len(batch)

    def _split_by_width(self, widths: list[float]) -> Split:
        """Fill micro-batches from the widest row down, which gives the fewest of them and little padding."""
        remaining = sorted(range(len(widths)), key=lambda row: -widths[row])
        split = []
        while remaining:
            row_count = self._rows_that_fit(widths[remaining[0]])
            split.append(sorted(remaining[:row_count]))
            del remaining[:row_count]
        return split

    def _fill_in_random_order(self, widths: list[float], max_rows: int) -> Split:
        """Fill each micro-batch with rows of any widths, as far as the limit allows."""
        order = random.Random(self.shuffle_key).sample(range(len(widths)), len(widths))
        split: Split = [[]]
        widest = 0.0
        for row in order:
            widest = max(widest, widths[row])
            if split[-1] and len(split[-1]) >= min(max_rows, self._rows_that_fit(widest)):
                split.append([])
                widest = widths[row]
            split[-1].append(row)
        return [sorted(rows) for rows in split]

    def _rows_that_fit(self, width: float) -> int:
        rows = self.max_size_at(width) / width * (1 + ROUNDING)
        return max(1, int(min(rows, _MAX_ROWS)))


def split_evenly(row_count: int, part_count: int, group: int = 1) -> Split:
    """Return `part_count` runs of consecutive rows whose lengths differ by at most one group of `group` rows.

    The longer runs come first. If there are fewer groups than parts, the last runs are empty.
    """
    groups_per_part, remainder = divmod(math.ceil(row_count / group), part_count)
    edges = [group * (part * groups_per_part + min(part, remainder)) for part in range(part_count + 1)]
    return [list(range(start, min(stop, row_count))) for start, stop in pairwise(edges)]


def split_otherwise(row_count: int, part_count: int, group: int, key: int | None, may_pair: bool) -> Split:
    """Return a split that differs from `split_evenly`'s, and has no larger part. With a `key`, the rows are shuffled.

    It has one more part, unless that would leave a row alone, which some code refuses. Groups stay whole, and each part
    keeps its rows in order. Parts of one row can differ only from pairs, which `may_pair` allows.
    """
    groups = [list(range(start, min(start + group, row_count))) for start in range(0, row_count, group)]
    if key is not None:
        random.Random(key).shuffle(groups)
    if part_count == row_count and may_pair:
        part_count = math.ceil(row_count / 2)
    elif len(groups) > part_count and (part_count == 1 or row_count >= 2 * (part_count + 1)):
        part_count += 1
    parts = split_evenly(len(groups), min(part_count, len(groups)))
    return [sorted(row for index in part for row in groups[index]) for part in parts]


def split_in_two(rows: list[int]) -> Split:
    """Split `rows` into two parts, unless there is only one row.

    With enough rows the parts are unequal, since equal ones would hide a wrong weighting.
    """
    min_first_rows = min(2, len(rows) // 2)  # Some code refuses a single row.
    first_rows = max(len(rows) * 3 // 8, min_first_rows)
    return [part for part in (rows[:first_rows], rows[first_rows:]) if part]
