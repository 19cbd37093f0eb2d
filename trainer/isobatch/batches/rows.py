"""Counts, takes and joins the rows of one field: an array, a packed sequence or a batch of graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence

from isobatch.batches import containers


def is_graph_batch(node: Any) -> bool:
    """Return whether the node is a `Batch` of PyTorch Geometric, whose rows are its graphs."""
    return hasattr(type(node), "from_data_list") and hasattr(type(node), "num_graphs")


def has_rows(node: Any) -> bool:
    """Return whether the functions here can cut it."""
    return containers.is_array(node) or isinstance(node, PackedSequence) or is_graph_batch(node)


def lengths_of(node: Any) -> tuple[int, ...]:
    """Return the length of each axis along which the field could be cut."""
    if isinstance(node, PackedSequence):
        return (int(node.batch_sizes[0]),)
    if is_graph_batch(node):
        return (node.num_graphs,)
    return tuple(node.shape) if containers.is_array(node) else (len(node),)


def take(node: Any, rows: Sequence[int], axis: int = 0) -> Any:
    """Return the given rows of the field. A row may be repeated."""
    if isinstance(node, PackedSequence):
        padded, lengths = pad_packed_sequence(node)
        is_sorted = node.sorted_indices is None and list(rows) == sorted(rows)
        return pack_padded_sequence(padded[:, list(rows)], lengths[list(rows)], enforce_sorted=is_sorted)
    if is_graph_batch(node):
        return _collate_graphs(node, node.index_select(list(rows)))
    is_run = list(rows) == list(range(rows[0], rows[-1] + 1))
    index = slice(rows[0], rows[-1] + 1) if is_run else list(rows)  # A slice copies nothing.
    return node[(slice(None),) * axis + (index,)]


def join(parts: Sequence[Any], axis: int = 0) -> Any:
    """Return the field that has the rows of all the parts, in order."""
    first = parts[0]
    if isinstance(first, PackedSequence):
        sequences = []
        for part in parts:
            padded, lengths = pad_packed_sequence(part, batch_first=True)
            sequences += [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]
        is_sorted = all(part.sorted_indices is None for part in parts)
        return pack_sequence(sequences, enforce_sorted=is_sorted)
    if is_graph_batch(first):
        return _collate_graphs(first, [graph for part in parts for graph in part.to_data_list()])
    return torch.cat(list(parts), axis) if isinstance(first, Tensor) else np.concatenate(parts, axis)


def copy_fields(data: Any, copies_tensors: bool) -> Any:
    """Return a batch in new containers, so that a step can change it. Without `copies_tensors`, those are shared."""

    def copy_field(node: Any) -> Any:
        if is_graph_batch(node):  # Moving it to a device changes it in place.
            return node.clone()
        return node.clone() if copies_tensors and isinstance(node, Tensor) else node

    return containers.map_leaves(data, copy_field)


def _collate_graphs(like: Any, graphs: Sequence[Any]) -> Any:
    """Return a batch of the graphs, with the same extra assignment vectors as `like`."""
    followed = [key.removesuffix("_batch") for key in like.keys() if isinstance(key, str) and key.endswith("_batch")]  # noqa: SIM118
    return type(like).from_data_list(graphs, follow_batch=followed)
