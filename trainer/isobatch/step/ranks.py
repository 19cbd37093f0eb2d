"""What the ranks of one trial say to each other. With one rank, nothing is sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")

_BUCKET_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def gather(self, item: T) -> list[T]:
        """Every rank's item, in rank order, on every rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        with torch.inference_mode(False):  # gloo writes the result from another thread, which is not in that mode
            distributed.all_gather_object(items, item)
        return items

    def broadcast(self, item: T) -> T:
        """Rank 0's item, on every rank."""
        box = [item]
        if self.size > 1:
            with torch.inference_mode(False):
                distributed.broadcast_object_list(box, src=0)
        return box[0]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for flat in _buckets(tensors) if self.size > 1 else ():
            distributed.broadcast(flat, src=0)

    def sum_gradients(self, parameters: Sequence[Tensor], kinds: Sequence[Sequence[str]]) -> None:
        """Sum over ranks. `kinds` holds each rank's `gradient_kinds`: what no rank used keeps no gradient at all."""
        if self.size == 1:
            return
        used = [(parameter, kind) for parameter, *kind in zip(parameters, *kinds, strict=True) if any(kind)]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
        for flat in _buckets(gradients):
            distributed.all_reduce(flat)
        for (parameter, kind), gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient if "dense" in kind else gradient.to_sparse(1)


def gradient_kinds(parameters: Sequence[Tensor]) -> list[str]:
    return ["" if p.grad is None else "sparse" if p.grad.is_sparse else "dense" for p in parameters]


def _buckets(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors joined into a few flat ones. What the caller writes into those is copied back."""
    groups: dict[torch.dtype, list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if 0 in tensor.stride():  # an expanded constant, which cannot be written to
            continue
        if filled[tensor.dtype] and filled[tensor.dtype] + tensor.nbytes > _BUCKET_BYTES:
            groups[tensor.dtype].append([])
            filled[tensor.dtype] = 0
        groups[tensor.dtype][-1].append(tensor.detach())
        filled[tensor.dtype] += tensor.nbytes
    for bucket in (bucket for buckets in groups.values() for bucket in buckets):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            yield bucket[0]
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        yield flat
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(values.view(tensor.shape))
