"""Holds a batch on the host, counts its rows and targets, and takes some of its rows as a smaller batch."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from isobatch.batches import containers
from isobatch.batches import rows as field_rows
from isobatch.batches.layout import Layout
from isobatch.errors import UsageError

TargetCounts = dict[str, float]
"""How many targets (examples, tokens, frames) each term of the loss is a mean over, by the term's name."""

LOSS = "loss"
"""The key of the whole loss in a step's output, and the only key in the `TargetCounts` of a loss with one term."""


class Batch:
    """Holds a batch on the host, and gives access to its rows. A row is one example.

    It calls the module's optional `example_sizes`, `split_batch` and `count_targets`, and has a default for each.

    Attributes:
        data: The batch as the loader made it.
        sizes: Each row's size in the notional batch's unit, which is 1 unless the module has `example_sizes`.
        why_unsplittable: Why the batch cannot be cut into rows, if it cannot.
        longest_shared_field: If that is only because some fields have lengths of their own that never change, the
            longest of those. `take` gives them to every part, which is right for a table of class weights, say.
    """

    def __init__(self, data: Any, module: Any, layout: Layout) -> None:
        self.data = data
        self._module = module
        self._layout = layout
        self.has_example_sizes = hasattr(module, "example_sizes")
        self.has_split_batch = hasattr(module, "split_batch")
        self.why_unsplittable: str | None = None
        self.longest_shared_field: int | None = None
        self.sizes = self._read_sizes()

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: list[int]) -> Any:
        """Return the data of those rows, in the loader's format. All the rows in order give `data` itself."""
        if rows == list(range(len(self))):
            return self.data
        if not self.has_split_batch:
            return self._layout.take(self.data, rows)
        part = self._module.split_batch(self.data, rows)
        if not self.has_example_sizes and self._layout.first_field_length(part) != len(rows):
            raise UsageError(
                f"split_batch was asked for {len(rows)} rows, but the first field of its result has another length. "
                "If examples do not lie along that field's first dimension, add example_sizes(batch) to the model, "
                "returning a 1 for each example."
            )
        return part

    def subset(self, rows: list[int]) -> "Batch":
        """Return the given rows as a `Batch` of their own. A row may be repeated."""
        return self.with_data(self.take(rows))

    def with_data(self, data: Any) -> "Batch":
        """Return a `Batch` of other data, for the same module and loader."""
        return Batch(data, self._module, self._layout)

    def joined(self, parts: list[Any]) -> "Batch":
        """Return the `Batch` that has the rows of all the parts, which are the data of such batches as this one."""
        return self.with_data(self._layout.join(parts))

    @property
    def has_graphs(self) -> bool:
        """Return whether the batch holds graphs, whose nodes and edges only the batch itself can cut."""
        return any(map(field_rows.is_graph_batch, containers.leaves(self.data)))

    @property
    def counts_targets(self) -> bool:
        """Return whether the module says itself what its loss is a mean over."""
        return hasattr(self._module, "count_targets")

    def count_targets(self, data: Any, row_count: int) -> TargetCounts:
        """Count the targets in `data`, which is this batch or a part of it. By default, each row is one target."""
        if not self.counts_targets:
            return {LOSS: row_count}
        returned = self._module.count_targets(data)
        by_term = returned if isinstance(returned, Mapping) else {LOSS: returned}
        try:
            counts = {term: float(count) for term, count in by_term.items()}
        except (TypeError, ValueError, RuntimeError):
            counts = {}
        if not counts or not all(0 <= count < math.inf for count in counts.values()):
            raise UsageError(f"count_targets must return a count, or a dict of counts, but it returned {returned!r}.")
        return counts

    @cached_property
    def row_elements(self) -> float:
        """Return the tensor elements per row, padding included, which stand in for `example_sizes` as a width."""
        return max(1.0, _count_elements(self.data) / max(1, len(self)))

    def widest_row(self) -> int:
        """Return the index of the row that is likely to need the most memory."""
        if self.has_split_batch and not self.has_example_sizes:
            # All the sizes are 1, but split_batch may trim the padding, and then the rows differ.
            return max(range(len(self)), key=lambda row: _count_elements(self.take([row])))
        return self.sizes.index(max(self.sizes))

    def _read_sizes(self) -> list[float]:
        # A module that splits its own batches may lay them out in any way, so their fields are not compared.
        row_count = None
        if not self.has_split_batch:
            try:
                row_count = self._layout.count_rows(self.data)
            except UsageError as error:
                self.why_unsplittable = str(error)
                self.longest_shared_field = self._layout.longest_shared_field(self.data)
        if self.has_example_sizes:
            return self._call_example_sizes(row_count)
        if self.why_unsplittable:
            row_count = self._layout.estimate_rows(self.data)
        elif row_count is None:
            row_count = self._layout.first_field_length(self.data)
        if row_count is None:
            raise UsageError("Cannot count the batch's examples. Add example_sizes(batch) to the model.")
        return [1] * row_count

    def _call_example_sizes(self, row_count: int | None) -> list[float]:
        """Return the module's sizes, after checking them against the number of rows if that is known."""
        returned = self._module.example_sizes(self.data)
        sizes: list[float] = returned.tolist() if hasattr(returned, "tolist") else [float(size) for size in returned]
        has_one_per_row = isinstance(sizes, list) and row_count in (None, len(sizes))
        if not has_one_per_row or not all(0 <= size < math.inf for size in sizes):
            raise UsageError(
                f"example_sizes must return one size, 0 or more, for each example; it returned {returned!r}."
            )
        return sizes


def _count_elements(data: Any) -> int:
    fields = [node.to_dict() if field_rows.is_graph_batch(node) else node for node in containers.leaves(data)]
    return sum(tensor.numel() for tensor in containers.tensors(fields))
