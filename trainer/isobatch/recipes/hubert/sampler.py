"""Which audio goes in which update. A batch follows from (seed, update) alone, never from memory or world size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobatch.keyed import mix
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE

_JITTER = 0.02
"""Lengths are sorted after being scaled by up to this much, so that batch-mates change from epoch to epoch."""
_VALIDATION_FRAMES = 240 * FRAME_RATE
_SURVEYED = 200
"""The batches that the worst case is taken from."""

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Example:
    """One row of a batch: a stretch of a clip, in frames."""

    clip: int
    start: int
    frames: int
    key: int
    """What its masks and dropout follow from."""
    update_key: int | None = None
    """What layer drop follows from, shared by the whole update. None keeps every layer."""


class UpdateSampler(Sequence[list[Example]]):
    """Batches of clips of similar length, cropped to at most `longest`, and so that each holds the notional batch."""

    def __init__(self, lengths: NDArray[Any], longest: int, seconds: float, updates: int, seed: int) -> None:
        self._frames, self._updates, self._seed, self._whole = round(seconds * FRAME_RATE), updates, seed, lengths
        usable = np.minimum(lengths, longest).astype(np.int64)
        repeats = math.ceil(self._frames / usable.sum())  # a corpus smaller than one batch appears in it more than once
        self._lengths = np.tile(usable, repeats)
        self.per_epoch = math.ceil(self._lengths.sum() / self._frames)
        self._epoch: tuple[int, Indices, Indices] | None = None

    def __len__(self) -> int:
        return self._updates

    def __getitem__(self, update: Any) -> Any:
        """Being a sequence makes resuming a seek."""
        return self.batch(range(self._updates)[update])

    def batch(self, update: int) -> list[Example]:
        members = self._members(*divmod(update, self.per_epoch))
        clips, frames = members % len(self._whole), _cropped(self._lengths[members], self._frames)
        starts = np.random.default_rng([self._seed, 1, update]).integers(self._whole[clips] - np.array(frames) + 1)
        key, rows = mix(self._seed % 2**32, update), zip(clips.tolist(), starts.tolist(), frames, strict=True)
        return [Example(*stretch, mix(key, row), key) for row, stretch in enumerate(rows) if stretch[2]]

    def worst_case(self) -> list[Example]:
        """The longest possible row, as many times as covers the most padded of the first batches."""
        longest = int(self._lengths.argmax())
        frames = min(int(self._lengths[longest]), self._frames)
        batches = (self._lengths[self._members(0, position)] for position in range(min(self.per_epoch, _SURVEYED)))
        padded = max(len(lengths) * max(_cropped(lengths, self._frames)) for lengths in batches)
        return [Example(longest, 0, frames, 0)] * math.ceil(padded / frames)

    def _members(self, epoch: int, position: int) -> Indices:
        """Lay the clips end to end by length, and start a batch at evenly spaced points along them."""
        if self._epoch is None or self._epoch[0] != epoch:
            rng = np.random.default_rng([self._seed, 0, epoch])
            order = np.argsort(self._lengths * rng.uniform(1 - _JITTER, 1 + _JITTER, len(self._lengths)), kind="stable")
            ends = np.cumsum(self._lengths[order])
            points = np.arange(self.per_epoch) * (ends[-1] - self._frames) // max(1, self.per_epoch - 1)
            firsts = np.searchsorted(ends, points, side="right")
            lasts = np.searchsorted(ends, ends[firsts] - self._lengths[order[firsts]] + self._frames)
            lasts[-1] = len(order) - 1
            self._epoch = epoch, order, np.stack([firsts, lasts + 1], 1)[rng.permutation(self.per_epoch)]
        _, order, bounds = self._epoch
        return order[slice(*bounds[position])]


def validation_batches(lengths: NDArray[Any], longest: int, seed: int) -> list[list[Example]]:
    """The start of every clip, with masks that never change. The longest come first, for the probe to see."""
    batches: list[list[Example]] = []
    for clip, frames in sorted(enumerate(np.minimum(lengths, longest).tolist()), key=lambda pair: -pair[1]):
        if not batches or (len(batches[-1]) + 1) * batches[-1][0].frames > _VALIDATION_FRAMES:
            batches.append([])
        batches[-1].append(Example(clip, 0, frames, mix(mix(seed, -1), clip)))
    return batches


def _cropped(lengths: NDArray[np.int64], total: int) -> list[int]:
    """Lengths that sum to `total`, taken off the longest, which also lessens the padding."""
    cropped = [0] * len(lengths)
    for done, index in enumerate(np.argsort(lengths, kind="stable").tolist()):
        cropped[index] = min(int(lengths[index]), total // (len(lengths) - done))
        total -= cropped[index]
    return cropped
