"""A batch on the host, seen through the methods that its module may add."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from isobatch.batches import tree
from isobatch.batches.layout import Layout
from isobatch.errors import UsageError

Counts = dict[str, float]
"""Targets per loss term. A loss of one term has the single key `LOSS`."""

LOSS = "loss"


class Batch:
    """`data` with the module's `example_sizes`, `split_batch` and `count_targets`, or their defaults."""

    def __init__(self, data: Any, module: Any, layout: Layout) -> None:
        self.data = data
        self._module = module
        self._layout = layout
        self.has_sizes = hasattr(module, "example_sizes")
        self.splits_itself = hasattr(module, "split_batch")
        self.sizes = self._read_sizes()

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: list[int]) -> Any:
        """Those rows as a batch. All the rows in order are the batch itself, untouched."""
        if rows == list(range(len(self))):
            return self.data
        if not self.splits_itself:
            return self._layout.take(self.data, rows)
        part = self._module.split_batch(self.data, rows)
        if not self.has_sizes and self._layout.first_length(part) != len(rows):
            raise UsageError(
                f"split_batch was asked for {len(rows)} rows, but the first field of its result has another length. "
                "If examples do not lie along that field's first dimension, add example_sizes(batch) to the module, "
                "returning a 1 for each example."
            )
        return part

    def like(self, data: Any) -> "Batch":
        return Batch(data, self._module, self._layout)

    def count_targets(self, data: Any, rows: int) -> Counts:
        """The targets in `data`, which is this batch or a part of it with that many rows."""
        if not hasattr(self._module, "count_targets"):
            return {LOSS: rows}
        counted = self._module.count_targets(data)
        try:
            counts = {k: float(v) for k, v in (counted if isinstance(counted, Mapping) else {LOSS: counted}).items()}
        except (TypeError, ValueError, RuntimeError):
            counts = {}
        if not counts or not all(0 <= count < math.inf for count in counts.values()):
            raise UsageError(f"count_targets must return a count, or a dict of counts, but it returned {counted!r}.")
        return counts

    @cached_property
    def row_elements(self) -> float:
        """Tensor elements per row, padding included: how wide the batch is when the module does not say."""
        return max(1.0, sum(tensor.numel() for tensor in tree.tensors(self.data)) / max(1, len(self)))

    def widest_row(self) -> int:
        if self.has_sizes or not self.splits_itself:
            return self.sizes.index(max(self.sizes))
        return max(range(len(self)), key=lambda row: sum(t.numel() for t in tree.tensors(self.take([row]))))

    def _read_sizes(self) -> list[float]:
        rows = None if self.splits_itself else self._layout.count(self.data)
        if not self.has_sizes:
            rows = self._layout.first_length(self.data) if rows is None else rows
            if rows is None:
                raise UsageError("Cannot count the batch's examples. Add example_sizes(batch) to the module.")
            return [1] * rows
        given = self._module.example_sizes(self.data)
        sizes: list[float] = given.tolist() if hasattr(given, "tolist") else [float(size) for size in given]
        if not isinstance(sizes, list) or rows not in (None, len(sizes)) or not all(0 <= s < math.inf for s in sizes):
            raise UsageError(f"example_sizes must return one size, 0 or more, for each example; it returned {given!r}.")
        return sizes
