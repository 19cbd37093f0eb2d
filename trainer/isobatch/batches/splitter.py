"""Choosing which rows go in which micro-batch."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from isobatch.batches.batch import Batch
from isobatch.plan import ROUNDING, solve

Cuts = list[list[int]]

_SIMILAR_WIDTH = 0.8


def split_evenly(rows: int, parts: int) -> Cuts:
    """`parts` runs of consecutive rows whose lengths differ by at most one, the longer first. Some may be empty."""
    base, extra = divmod(rows, parts)
    edges = [part * base + min(part, extra) for part in range(parts + 1)]
    return [list(range(start, end)) for start, end in pairwise(edges)]


@dataclass
class BatchSplitter:
    """Cuts one loader's batches so that no micro-batch's rows times its widest row exceeds `maximum`."""

    maximum: float = math.inf
    min_steps: int = 1
    equal: bool = False
    probed_elements: float | None = None
    """`Batch.row_elements` of the batch that `maximum` was measured on; None if it was given by hand."""
    _ceilings: list[tuple[float, float]] = field(default_factory=list)
    """(width, most) from each out-of-memory error. Memory grows faster than width, so narrower rows are exempt."""

    def split(self, batch: Batch) -> Cuts:
        widths = self.widths(batch)
        if not widths:
            return []
        fitting = self._rows_that_fit(max(widths))
        if self.equal or self.min_steps > 1 or min(widths) == max(widths) or fitting >= len(widths):
            most = min(fitting, math.ceil(len(widths) / self.min_steps))
            steps = solve(len(widths), most, equal=self.equal).accumulation_steps
            return split_evenly(len(widths), min(len(widths), max(steps, self.min_steps)))
        # Filling from the widest row down gives the fewest micro-batches, and little padding.
        remaining, cuts = sorted(range(len(widths)), key=lambda row: -widths[row]), []
        while remaining:
            rows = self._rows_that_fit(widths[remaining[0]])
            cuts.append(sorted(remaining[:rows]))
            del remaining[:rows]
        return cuts

    def shrink(self, batch: Batch, failed: list[int], factor: float) -> None:
        """Record that the rows `failed` ran out of memory together, so that later cuts hold `factor` as many."""
        widths = self.widths(batch)
        width = max(widths[row] for row in failed)
        self._ceilings.append((width, width * max(1, math.floor(len(failed) * factor))))

    def most(self, width: float) -> float:
        """The largest micro-batch allowed when its widest row has this width."""
        return min([self.maximum, *(most for failed, most in self._ceilings if width >= failed * _SIMILAR_WIDTH)])

    def widths(self, batch: Batch) -> list[float]:
        """What each row counts for, in the unit of `maximum`."""
        if self.probed_elements is None or (batch.has_sizes and batch.splits_itself):
            return [max(size, ROUNDING) for size in batch.sizes]
        # Rows keep the whole batch's padding, and a measured maximum is about memory, so the padding counts.
        padded = max(batch.sizes, default=0) if batch.has_sizes else batch.row_elements / self.probed_elements
        return [max(padded, ROUNDING)] * len(batch)

    def _rows_that_fit(self, width: float) -> int:
        return max(1, int(min(self.most(width) / width * (1 + ROUNDING), 2**62)))

    cut = split  # OLD NAME


even_cuts = split_evenly  # OLD NAME
