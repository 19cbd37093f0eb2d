"""Finds a batch's padding, for a loss whose making cannot be seen, such as a compiled model's or a fused kernel's.

Such a loss is a mean over something. If that is not the rows, it is most often the labels that are not padding.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from isobatch.batches import containers

_MAX_GUESSES = 6


class TargetGuess(NamedTuple):
    """Says that the targets are the elements of one of the batch's tensors that are not its padding."""

    field: int
    padding: int
    skips_first: bool
    """Whether each row's first element is no target, as when the next token is predicted."""

    def count(self, data: Any) -> int:
        """Return the number of targets in a batch, or in a part of one."""
        tensor = list(containers.tensors(data))[self.field]
        return int(((tensor[:, 1:] if self.skips_first else tensor) != self.padding).sum())


def guess_targets(data: Any) -> list[TargetGuess]:
    """Return what a loss on this batch may be a mean over, the likeliest first."""
    guesses = []
    for index, tensor in enumerate(containers.tensors(data)):
        if _is_dense(tensor) and not tensor.is_floating_point() and (least := int(tensor.min())) <= 0:
            guesses += [TargetGuess(index, least, skips) for skips in ((True, False) if tensor.ndim == 2 else (False,))]
    return sorted(guesses, key=lambda guess: guess.padding)[:_MAX_GUESSES]


def unequal_padding(parts: Sequence[Any]) -> Iterator[tuple[int, float | None]]:
    """Yield each tensor's index with its padding value, if the parts of a batch hold unequal shares of that.

    A tensor's least value counts as its padding if it is 0, or a negative whole number. Whole numbers may also be
    lengths, so their index comes with None if their means differ.
    """
    for index, all_pieces in enumerate(zip(*(containers.tensors(part) for part in parts), strict=False)):
        pieces = [piece.nan_to_num(0) for piece in all_pieces if _is_dense(piece)]
        least = min((float(piece.min()) for piece in pieces), default=1)
        if least == 0 or (least < 0 and not pieces[0].is_floating_point()):
            shares = {int((piece == least).sum()) / piece.numel() for piece in pieces}
            if len(shares) > 1:
                yield index, least
        if len({int(piece.sum()) / piece.numel() for piece in pieces if not piece.is_floating_point()}) > 1:
            yield index, None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and not (tensor.is_nested or tensor.is_sparse or tensor.is_complex()) and tensor.numel() > 0
