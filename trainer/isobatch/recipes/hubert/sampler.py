"""Chooses the audio of each update from the seed and the update's number alone, never from memory or devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobatch.keyed import mix
from isobatch.recipes.hubert.batch import NO_LAYER_DROP
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE

_LENGTH_JITTER = 0.02
"""The share by which lengths are scaled at random before sorting, so that each epoch has other batches."""
_VALIDATION_BATCH_FRAMES = 240 * FRAME_RATE
_WORST_CASE_BATCHES = 200
"""The number of batches that the worst case is taken from."""


@dataclass(frozen=True)
class Example:
    """Describes one row of a batch, which is a stretch of a clip, in frames."""

    clip: int
    start: int
    frames: int
    key: int
    """The seed of the row's masks and dropout."""
    update_key: int = NO_LAYER_DROP
    """The seed of layer drop, which the whole update shares."""


@dataclass(frozen=True)
class _Epoch:
    """Holds the batches of one pass over the clips."""

    number: int
    order: NDArray[np.intp]
    """The clips, roughly from the shortest to the longest."""
    bounds: NDArray[np.intp]
    """Each batch's start and end in `order`. The batches are shuffled."""


class UpdateSampler(Sequence[list[Example]]):
    """Gives batches of clips of similar length, cropped so that each batch holds exactly `seconds` of audio.

    `lengths` are the clips' lengths in frames, and no row is longer than `max_frames`. This is a sequence, so that a
    resumed run can go straight to its batch.
    """

    def __init__(self, lengths: NDArray[Any], max_frames: int, seconds: float, updates: int, seed: int) -> None:
        self._clip_lengths = lengths
        self._batch_frames = round(seconds * FRAME_RATE)
        self._updates = updates
        self._seed = seed
        usable_lengths = np.minimum(lengths, max_frames).astype(np.int64)
        # A corpus that is smaller than one batch appears in it more than once.
        repeats = math.ceil(self._batch_frames / usable_lengths.sum())
        self._lengths = np.tile(usable_lengths, repeats)
        self._batches_per_epoch = math.ceil(self._lengths.sum() / self._batch_frames)
        self._epoch: _Epoch | None = None

    def __len__(self) -> int:
        return self._updates

    def __getitem__(self, update: Any) -> Any:
        return self.batch(range(self._updates)[update])

    def batch(self, update: int) -> list[Example]:
        """Return the rows of one update."""
        members = self._batch_members(update)
        clips = members % len(self._clip_lengths)
        row_frames = _crop_lengths(self._lengths[members], self._batch_frames)
        last_starts = self._clip_lengths[clips] - np.array(row_frames)
        starts = np.random.default_rng([self._seed, 1, update]).integers(last_starts + 1)
        update_key = mix(self._seed % 2**32, update)
        examples = []
        for row, (clip, start, frames) in enumerate(zip(clips.tolist(), starts.tolist(), row_frames, strict=True)):
            if frames:
                examples.append(Example(clip, start, frames, mix(update_key, row), update_key))
        return examples

    def worst_case(self) -> list[Example]:
        """Return the longest possible row, as many times as covers the largest of the first batches with padding."""
        longest_clip = int(self._lengths.argmax())
        frames = min(int(self._lengths[longest_clip]), self._batch_frames)
        padded_sizes = []
        for update in range(min(self._batches_per_epoch, _WORST_CASE_BATCHES)):
            row_frames = _crop_lengths(self._lengths[self._batch_members(update)], self._batch_frames)
            padded_sizes.append(len(row_frames) * max(row_frames))
        return [Example(longest_clip, 0, frames, 0)] * math.ceil(max(padded_sizes) / frames)

    def _batch_members(self, update: int) -> NDArray[np.intp]:
        """Return an update's clips, as indices into the repeated corpus."""
        epoch_number, position = divmod(update, self._batches_per_epoch)
        if self._epoch is None or self._epoch.number != epoch_number:
            self._epoch = self._plan_epoch(epoch_number)
        start, end = self._epoch.bounds[position]
        return self._epoch.order[start:end]

    def _plan_epoch(self, number: int) -> _Epoch:
        """Lay the clips end to end by length, and start a batch at evenly spaced frames along them."""
        rng = np.random.default_rng([self._seed, 0, number])
        jitter = rng.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(self._lengths))
        order = np.argsort(self._lengths * jitter, kind="stable")
        clip_ends = np.cumsum(self._lengths[order])
        last_offset = clip_ends[-1] - self._batch_frames
        offsets = np.arange(self._batches_per_epoch) * last_offset // max(1, self._batches_per_epoch - 1)
        first_clips = np.searchsorted(clip_ends, offsets, side="right")
        batch_starts = clip_ends[first_clips] - self._lengths[order[first_clips]]
        last_clips = np.searchsorted(clip_ends, batch_starts + self._batch_frames)
        last_clips[-1] = len(order) - 1
        bounds = np.stack([first_clips, last_clips + 1], 1)
        return _Epoch(number, order, bounds[rng.permutation(self._batches_per_epoch)])


def validation_batches(lengths: NDArray[Any], max_frames: int, seed: int) -> list[list[Example]]:
    """Return the start of every clip, with masks that never change. The longest come first, for the probe to see."""
    row_frames = np.minimum(lengths, max_frames).tolist()
    longest_first = sorted(range(len(row_frames)), key=lambda clip: -row_frames[clip])
    validation_key = mix(seed, -1)
    batches: list[list[Example]] = []
    for clip in longest_first:
        if not batches or not _has_room(batches[-1]):
            batches.append([])
        batches[-1].append(Example(clip, 0, row_frames[clip], mix(validation_key, clip)))
    return batches


def _has_room(batch: list[Example]) -> bool:
    """Return whether a validation batch can take one more row, padded to the length of its first."""
    return (len(batch) + 1) * batch[0].frames <= _VALIDATION_BATCH_FRAMES


def _crop_lengths(lengths: NDArray[np.int64], total: int) -> list[int]:
    """Return lengths that sum to `total`. The excess is taken off the longest, which also lessens the padding."""
    cropped = [0] * len(lengths)
    remaining = total
    for done, index in enumerate(np.argsort(lengths, kind="stable").tolist()):
        even_share = remaining // (len(lengths) - done)
        cropped[index] = min(int(lengths[index]), even_share)
        remaining -= cropped[index]
    return cropped
