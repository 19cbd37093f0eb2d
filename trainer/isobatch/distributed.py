"""Shares out a batch's rows among the ranks of one run, and exchanges their gradients and objects."""

import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from isobatch import one_device
from isobatch.batches import containers
from isobatch.batches.batch import Batch
from isobatch.batches.rows import copy_fields
from isobatch.batches.splitter import split_evenly
from isobatch.dependence import ModeRejected
from isobatch.errors import DoesNotFitError, LateAuditError, UsageError
from isobatch.memory import is_out_of_memory, total_bytes

T = TypeVar("T")

_BUCKET_BYTES = 32 * 2**20
_CHECKSUM_SAMPLES = 256
"""The most elements of each tensor that a batch's checksum reads."""
_MAX_FORK_WAIT_SECONDS = 5
_FATAL = 2
"""The severity of an error that ends the run."""


@dataclass(frozen=True)
class Ranks:
    """Holds this process's rank and the world size, and runs collectives. With one rank, nothing is sent."""

    rank: int = 0
    size: int = 1

    def gather(self, item: T) -> list[T]:
        """Return every rank's item, in rank order, on every rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        # gloo writes the result from another thread, which is not in inference mode.
        with torch.inference_mode(False), one_device.suspended():
            distributed.all_gather_object(items, item)
        return items

    def exchange(self, item: T) -> list[T]:
        """Return every rank's item, inside `failing_together`. Raises if another rank has failed instead."""
        items = self.gather(item)
        if failures := [each for each in items if isinstance(each, _Failure)]:
            raise _OtherRankFailed(max(failures, key=lambda failure: failure.severity))
        return items

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Make all ranks raise the same kind of error if any fails in the block, so that none is left waiting.

        Every collective in the block must come straight after an `exchange`, and the block must end with one.
        """
        try:
            yield
        except _OtherRankFailed as signal:
            raise signal.failure.error from None
        except Exception as error:
            if self.size == 1:
                raise
            own = _Failure.of(error, self.rank)
            failures = [each for each in self.gather(own) if isinstance(each, _Failure)]
            worst = max(failures, key=lambda failure: failure.severity)
            if own.severity == _FATAL:
                raise
            raise worst.error from None

    def sum_with_gradient(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor. In backward, its gradient is summed over the ranks in turn."""
        total: Tensor = _SumOverRanks.apply(self, tensor)
        return total

    def broadcast(self, item: T) -> T:
        """Return rank 0's item on every rank."""
        items = [item]
        if self.size > 1:
            with torch.inference_mode(False):
                distributed.broadcast_object_list(items, src=0)
        return items[0]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        if self.size == 1:
            return
        for flat in _flat_buckets(tensors):
            distributed.broadcast(flat, src=0)

    def allocate_buffers(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        """Make NCCL allocate now what it needs to sum gradients. It does so outside torch, at first use."""
        if self.size > 1 and device.type == "cuda":
            size = min(_BUCKET_BYTES, total_bytes(parameters))
            distributed.all_reduce(torch.zeros(size // 4 + 1, dtype=torch.float32, device=device))

    def sum_gradients(self, parameters: Sequence[Tensor], kinds: Sequence[Sequence[str]]) -> None:
        """Replace each parameter's gradient with the sum over all ranks. `kinds` holds each rank's `gradient_kinds`.

        A parameter that no rank has used keeps no gradient at all. A sum is sparse unless a rank's gradient is dense.
        """
        if self.size == 1:
            return
        used = []
        gradients = []
        for parameter, *rank_kinds in zip(parameters, *kinds, strict=True):
            if any(rank_kinds):
                used.append((parameter, "dense" in rank_kinds))
                gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense())
        for flat in _flat_buckets(gradients):
            distributed.all_reduce(flat)
        for (parameter, is_dense), gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient if is_dense else gradient.to_sparse(1)


@dataclass
class _Failure:
    """Stands for one rank's error in an exchange. All ranks act on the most severe."""

    severity: int
    error: Exception

    @classmethod
    def of(cls, error: Exception, rank: int) -> "_Failure":
        if is_out_of_memory(error):
            return cls(0, torch.OutOfMemoryError(f"Rank {rank} is out of memory."))
        if isinstance(error, ModeRejected):
            return cls(1, ModeRejected(error.dependence, error.shortage))
        if isinstance(error, LateAuditError):
            return cls(_FATAL, error)
        error_class = type(error) if isinstance(error, UsageError | DoesNotFitError) else RuntimeError
        return cls(_FATAL, error_class(f"Rank {rank} failed: {error}"))


class _OtherRankFailed(BaseException):
    """Unwinds a rank whose peer has failed. It is no `Exception`, so that the module's own handlers let it pass."""

    def __init__(self, failure: _Failure) -> None:
        super().__init__()
        self.failure = failure


class _SumOverRanks(torch.autograd.Function):
    """Sums a tensor over the ranks. That operation is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, tensor: Tensor) -> Tensor:
        ctx.ranks = ranks
        with torch.inference_mode(False), torch.no_grad(), one_device.suspended():
            wire_type = torch.uint8 if tensor.dtype == torch.bool else tensor.dtype
            total = tensor.to(wire_type, copy=True, memory_format=torch.contiguous_format)
            ranks.exchange(None)
            distributed.all_reduce(total)
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.ranks.sum_with_gradient(gradient)


@dataclass
class Shard:
    """Holds one rank's rows of a notional batch."""

    data: Any
    first_row: int = 0
    """The index in the notional batch of this rank's first row."""
    is_empty: bool = False
    """Whether the rank has no rows. `data` then holds another rank's row for the hooks to see, and it is not run."""
    origin: int | None = None
    """A checksum of the whole batch, if each rank has loaded all of it by itself."""
    load_whole: Callable[[], Any] | None = None
    """Returns the whole notional batch, on several ranks."""
    is_whole: bool = False
    """Whether `data` is the whole batch on every rank, because it cannot be cut."""


def shard_of(batch: Batch, ranks: Ranks, group: int) -> Shard:
    """Return this rank's consecutive rows of a whole notional batch, in whole groups of `group` rows."""
    if batch.why_unsplittable:
        return Shard(batch.data, origin=_checksum(batch), is_whole=True)
    rows = split_evenly(len(batch), ranks.size, group)[ranks.rank]
    taken = rows or [0]
    return Shard(batch.take(taken), taken[0], not rows, _checksum(batch), lambda: batch.data)


def join_shards(shard: Shard, batch: Batch, ranks: Ranks) -> Batch:
    """Return the whole notional batch on every rank, given each one's rows as `batch`. All ranks must call this."""
    own = None if shard.is_empty else copy_fields(batch.data, copies_tensors=True)  # A view pickles its base.
    return batch.joined([part for part in ranks.gather(own) if part is not None])


def gradient_kinds(parameters: Sequence[Tensor]) -> list[str]:
    """Return "dense" or "sparse" for each parameter's gradient, or "" if it has none."""
    kinds = []
    for parameter in parameters:
        if parameter.grad is None:
            kinds.append("")
        else:
            kinds.append("sparse" if parameter.grad.is_sparse else "dense")
    return kinds


@cache
def wait_for_gloo_before_forks() -> None:
    """Keep a rank's loader workers from hanging as they start, on Python 3.11.

    After a collective has returned, gloo's thread enters the interpreter to free its tensors. A child forked just then
    inherits the interpreter's list of threads locked, and Python before 3.12 waits for that lock before it resets it.
    """
    if sys.version_info < (3, 12) and sys.platform == "linux":
        os.register_at_fork(before=_wait_until_gloo_is_idle)


def _checksum(batch: Batch) -> int:
    """Hash the batch's shapes and a sample of its integers. Ranks may round or augment real values differently."""
    checksum = len(batch)
    for tensor in containers.tensors(batch.data):
        sample = []
        if not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_sparse):
            stride = tensor.numel() // _CHECKSUM_SAMPLES + 1
            sample = tensor.flatten()[::stride].tolist()
        checksum = zlib.crc32(repr((tuple(tensor.shape), sample)).encode(), checksum)
    return checksum


def _flat_buckets(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors joined into a few flat ones. What the caller writes into those is copied back."""
    for bucket in _group_into_buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            yield bucket[0]
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        yield flat
        pieces = flat.split([tensor.numel() for tensor in bucket])
        for tensor, piece in zip(bucket, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))


def _group_into_buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the tensors by dtype into lists of at most `_BUCKET_BYTES`. A larger tensor has a list of its own."""
    buckets: dict[torch.dtype, list[list[Tensor]]] = {}
    bytes_in_last: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if 0 in tensor.stride():  # It is an expanded constant, which cannot be written to.
            continue
        dtype_buckets = buckets.setdefault(tensor.dtype, [[]])
        filled = bytes_in_last.get(tensor.dtype, 0)
        if filled and filled + tensor.nbytes > _BUCKET_BYTES:
            dtype_buckets.append([])
            filled = 0
        dtype_buckets[-1].append(tensor.detach())
        bytes_in_last[tensor.dtype] = filled + tensor.nbytes
    return [bucket for dtype_buckets in buckets.values() for bucket in dtype_buckets]


def _wait_until_gloo_is_idle() -> None:
    """Return once gloo's threads have slept through a pause in which the interpreter was free for them."""
    deadline = time.monotonic() + _MAX_FORK_WAIT_SECONDS
    activity = _gloo_activity()
    while activity and time.monotonic() < deadline:
        time.sleep(0.001)
        previous = activity
        activity = _gloo_activity()
        if activity == previous and not any("running" in line for line in activity):
            return


def _gloo_activity() -> list[str]:
    """Return the lines in /proc that give each gloo thread's state, and how often it has been switched out."""
    lines = []
    for file in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):  # The thread has ended.
            status = file.read_text(errors="replace")
            if status.startswith("Name:\tpt_gloo"):
                lines += [line for line in status.splitlines() if line.startswith("State:") or "ctxt_switches" in line]
    return lines
