"""Which audio goes in which update. A batch follows from (seed, update) alone, never from memory or world size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobatch.keyed import mix
from isobatch.recipes.hubert.audio import FRAME_RATE, Clip
from isobatch.recipes.hubert.corpus import Labelled

_JITTER = 0.2
"""Lengths are sorted after being scaled by up to this much, so that batch-mates change from epoch to epoch."""
_VALIDATION_FRAMES = 240 * FRAME_RATE


@dataclass(frozen=True)
class Example:
    """One row of a batch."""

    source: Labelled
    key: int
    """What its masks and dropout follow from."""
    update_key: int | None = None
    """What layer drop follows from, shared by the whole update. None keeps every layer."""


class UpdateSampler(Sequence[list[Example]]):
    """Batches of clips of similar length, cropped so that each holds exactly the notional batch."""

    def __init__(self, clips: Sequence[Labelled], seconds: float, updates: int, seed: int) -> None:
        self._frames, self._updates, self._seed = round(seconds * FRAME_RATE), updates, seed
        total = sum(item.clip.frames for item in clips)
        repeats = math.ceil(self._frames / total)  # a corpus smaller than one batch appears in it more than once
        self._clips = list(clips) * repeats
        self._lengths = np.array([item.clip.frames for item in self._clips])
        self.per_epoch = math.ceil(total * repeats / self._frames)
        self._epoch: tuple[int, list[NDArray[np.intp]]] = (-1, [])

    def __len__(self) -> int:
        return self._updates

    def __getitem__(self, update: Any) -> Any:
        """Being a sequence makes resuming a seek."""
        return self.batch(range(self._updates)[update])

    def batch(self, update: int) -> list[Example]:
        epoch, position = divmod(update, self.per_epoch)
        members = self._members(epoch)[position]
        rng, update_key = np.random.default_rng([self._seed, 1, update]), mix(self._seed % 2**32, update)
        examples = []
        for row, (index, frames) in enumerate(
            zip(members, _cropped(self._lengths[members], self._frames), strict=True)
        ):
            whole = self._clips[index]
            skip = int(rng.integers(whole.clip.frames - frames + 1))
            source = Labelled(Clip(whole.clip.file, whole.clip.start + skip, frames), whole.offset + skip)
            examples.append(Example(source, mix(update_key, row), update_key))
        return examples

    def worst_case(self) -> list[Example]:
        """The longest possible row, as many times as covers the most padded batch of the first epoch."""
        longest = self._clips[int(self._lengths.argmax())]
        frames = min(longest.clip.frames, self._frames)
        padded = max(len(rows) * max(_cropped(self._lengths[rows], self._frames)) for rows in self._members(0))
        source = Labelled(Clip(longest.clip.file, longest.clip.start, frames), longest.offset)
        return [Example(source, 0)] * math.ceil(padded / frames)

    def _members(self, epoch: int) -> list[NDArray[np.intp]]:
        """Lay the clips end to end by length, and start a batch at evenly spaced points along them."""
        if self._epoch[0] != epoch:
            rng = np.random.default_rng([self._seed, 0, epoch])
            order = np.argsort(self._lengths * rng.uniform(1 - _JITTER, 1 + _JITTER, len(self._lengths)), kind="stable")
            ends = np.cumsum(self._lengths[order])
            points = np.arange(self.per_epoch) * (ends[-1] - self._frames) // max(1, self.per_epoch - 1)
            firsts = np.searchsorted(ends, points, side="right")
            lasts = np.searchsorted(ends, ends[firsts] - self._lengths[order[firsts]] + self._frames)
            lasts[-1] = len(order) - 1
            self._epoch = (
                epoch,
                [order[firsts[batch] : lasts[batch] + 1] for batch in rng.permutation(self.per_epoch)],
            )
        return self._epoch[1]


def validation_batches(clips: Sequence[Labelled], seed: int) -> list[list[Example]]:
    """Every clip once, uncropped, with masks that never change. The longest come first, for the probe to see."""
    batches: list[list[Example]] = []
    for position, item in sorted(enumerate(clips), key=lambda pair: -pair[1].clip.frames):
        if not batches or (len(batches[-1]) + 1) * batches[-1][0].source.clip.frames > _VALIDATION_FRAMES:
            batches.append([])
        batches[-1].append(Example(item, mix(mix(seed, -1), position)))
    return batches


def _cropped(lengths: NDArray[np.int64], total: int) -> list[int]:
    """Lengths that sum to `total`, taken off the longest, which also lessens the padding."""
    cropped = [0] * len(lengths)
    for done, index in enumerate(np.argsort(lengths, kind="stable").tolist()):
        cropped[index] = min(int(lengths[index]), total // (len(lengths) - done))
        total -= cropped[index]
    return cropped
