"""Which rows of the notional batch are this rank's."""

import zlib
from dataclasses import dataclass
from typing import Any

from isobatch.batches import tree
from isobatch.batches.batch import Batch
from isobatch.batches.cutter import even_cuts
from isobatch.step.ranks import Ranks


@dataclass
class Share:
    data: Any
    first_row: int = 0
    is_empty: bool = False
    """With fewer rows than ranks, `data` holds another rank's row, for the hooks to see. It is not run."""
    origin: int | None = None
    """A checksum of the whole batch, where each rank drew it by itself."""


def share_of(batch: Batch, ranks: Ranks) -> Share:
    rows = even_cuts(len(batch), ranks.size)[ranks.rank]
    return Share(batch.take(rows or [0]), rows[0] if rows else 0, not rows, _checksum(batch))


def _checksum(batch: Batch) -> int:
    """Shapes and a sample of the integers. Real values are left out: ranks may round or augment them differently."""
    checksum = len(batch)
    for tensor in tree.tensors(batch.data):
        exact = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_sparse)
        sample = tensor.flatten()[:: tensor.numel() // 256 + 1].tolist() if exact else []
        checksum = zlib.crc32(repr((tuple(tensor.shape), sample)).encode(), checksum)
    return checksum
