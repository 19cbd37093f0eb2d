"""What the ranks of one trial say to each other. With one rank, nothing is sent.

Keeps a rank's loader workers from hanging as they start, on Python 3.11.

After a collective has returned, gloo's thread enters the interpreter to free its tensors. A child forked just then
inherits the interpreter's list of threads locked, and Python before 3.12 waits for that lock before it resets it.

Which rows of the notional batch are this rank's.
"""

import os
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from isobatch.batches import containers
from isobatch.batches.batch import Batch
from isobatch.batches.splitter import split_evenly

T = TypeVar("T")

_BUCKET_BYTES = 32 * 2**20
_LONGEST_WAIT_SECONDS = 5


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


@cache
def wait_for_gloo_before_forks() -> None:
    if sys.version_info < (3, 12) and sys.platform == "linux":
        os.register_at_fork(before=_settle)


def _settle() -> None:
    """Return once gloo's threads have slept through a pause in which the interpreter was free for them."""
    deadline, now = time.monotonic() + _LONGEST_WAIT_SECONDS, _activity()
    while now and time.monotonic() < deadline:
        time.sleep(0.001)
        before, now = now, _activity()
        if before == now and not any("running" in line for line in now):
            return


def _activity() -> list[str]:
    """Each gloo thread's state, and how often it has been switched out."""
    lines = []
    for status in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):  # the thread has ended
            if (text := status.read_text(errors="replace")).startswith("Name:\tpt_gloo"):
                lines += [line for line in text.splitlines() if line.startswith("State:") or "ctxt_switches" in line]
    return lines


@dataclass
class Shard:
    data: Any
    first_row: int = 0
    is_empty: bool = False
    """With fewer rows than ranks, `data` holds another rank's row, for the hooks to see. It is not run."""
    origin: int | None = None
    """A checksum of the whole batch, where each rank drew it by itself."""


def shard_of(batch: Batch, ranks: Ranks) -> Shard:
    rows = split_evenly(len(batch), ranks.size)[ranks.rank]
    return Shard(batch.take(rows or [0]), rows[0] if rows else 0, not rows, _checksum(batch))


def _checksum(batch: Batch) -> int:
    """Shapes and a sample of the integers. Real values are left out: ranks may round or augment them differently."""
    checksum = len(batch)
    for tensor in containers.tensors(batch.data):
        exact = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_sparse)
        sample = tensor.flatten()[:: tensor.numel() // 256 + 1].tolist() if exact else []
        checksum = zlib.crc32(repr((tuple(tensor.shape), sample)).encode(), checksum)
    return checksum
