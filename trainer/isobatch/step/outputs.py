"""Merges what a step returned for each micro-batch into what it would have returned for the whole batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.batches import containers
from isobatch.batches.batch import LOSS
from isobatch.batches.splitter import Split
from isobatch.step.loss import weighted_mean
from isobatch.step.runner import MicroBatchResult
from isobatch.transfer import to_device


def merge_outputs(results: list[MicroBatchResult]) -> Any:
    """Return the micro-batches' outputs as one, or None if no step returned anything.

    Per-row values are joined in the batch's order, real scalars are averaged over the targets, and integer scalars are
    summed. Each term of a loss is averaged over its own targets. Anything else, such as tensors whose padding differs,
    comes back as a list with an entry for each micro-batch.
    """
    results = [result for result in results if result.output is not None]
    if not results:
        return None
    has_one_term = LOSS in results[0].targets
    if len(results) == 1 or has_one_term or not all(isinstance(result.output, dict) for result in results):
        return _merge_term(LOSS, [result.output for result in results], results)

    merged = {}
    names = dict.fromkeys(name for result in results for name in result.output)
    for name in names:
        results_with_name = [result for result in results if name in result.output]
        values = [result.output[name] for result in results_with_name]
        merged[name] = _merge_term(name, values, results_with_name)
    return merged


def _merge_term(name: str, values: list[Any], results: list[MicroBatchResult]) -> Any:
    """Merge a value from each of `results`, weighted by the targets of the term `name`, or else by rows."""
    weights = [result.targets.get(name, len(result.rows)) for result in results]
    split = [result.rows for result in results]
    return _merge_values(values, split, weights)


def _merge_values(values: Sequence[Any], split: Split, weights: Sequence[float]) -> Any:
    """Merge one value from each micro-batch. Containers with the same keys are merged key by key."""
    first = values[0]
    if len(values) == 1:
        return first
    if all(isinstance(value, str | bool | None) and value == first for value in values):
        return first
    if all(_has_one_item_per_row(value, rows, first) for value, rows in zip(values, split, strict=True)):
        return _join_rows(values, split)
    if all(_is_scalar(value) for value in values):
        if torch.as_tensor(first).is_floating_point():
            return weighted_mean(values, weights)
        return sum(values)

    items_by_micro_batch = [containers.children(value) or {} for value in values]
    keys = list(items_by_micro_batch[0])
    if not keys or any(list(items) != keys for items in items_by_micro_batch):
        return list(values)
    merged_items = []
    for key in keys:
        values_of_key = [items[key] for items in items_by_micro_batch]
        merged_items.append(_merge_values(values_of_key, split, weights))
    return containers.rebuild(first, merged_items)


def _join_rows(values: Sequence[Any], split: Split) -> Any:
    """Concatenate tensors, lists or tuples, and put their rows back into the batch's order."""
    rows_as_run = [row for rows in split for row in rows]
    order = torch.tensor(rows_as_run).argsort()
    if isinstance(values[0], Tensor):
        joined = torch.cat(list(values))
        return joined if rows_as_run == sorted(rows_as_run) else joined[to_device(order, joined.device)]
    items = [item for value in values for item in value]
    sequence_type = type(values[0])
    return sequence_type(items[index] for index in order.tolist())


def _has_one_item_per_row(value: Any, rows: list[int], first: Any) -> bool:
    """Return whether `value` has an item for each of `rows`, and can be joined to `first`."""
    if isinstance(value, Tensor):
        return isinstance(first, Tensor) and value.shape == (len(rows), *first.shape[1:])
    if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
        return False  # These are fields, such as (logits, labels), even if there are as many as rows.
    return containers.is_plain_sequence(value) and type(value) is type(first) and len(value) == len(rows)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
