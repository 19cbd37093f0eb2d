"""Batches: audio, labels and everything random about them, drawn per example before the batch is split.

Which audio goes in which update. A batch follows from (seed, update) alone, never from memory or world size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from isobatch.keyed import mix
from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, Clips, Corpus, samples_in

_JITTER = 0.02
"""Lengths are sorted after being scaled by up to this much, so that batch-mates change from epoch to epoch."""
_VALIDATION_FRAMES = 240 * FRAME_RATE
_SURVEYED = 200
"""The batches that the worst case is taken from."""

Indices = NDArray[np.intp]
_MIN_SPANS = 2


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


def span_mask(rng: np.random.Generator, size: int, prob: float, span: int, min_spans: int) -> NDArray[np.bool_]:
    """torchaudio's rule for one row: about `prob * size / span` spans, at distinct starts, which may overlap."""
    spans = max(min_spans, int(prob * size / span + rng.random()))
    starts = rng.permutation(max(size - span, min(size, spans + 1)))[:spans]
    mask = np.zeros(size + span, dtype=bool)
    mask[(starts[:, None] + np.arange(span)).ravel()] = True
    return mask[:size]


class SpeechDataset(Dataset[SpeechBatch]):
    """It makes whole batches, decoding each clip straight into its row, so that the audio is in memory once."""

    def __init__(self, clips: Clips, config: HubertConfig) -> None:
        self._clips, self._mask, self._width = clips, config.mask, config.model.embedding_width

    def __getitems__(self, examples: Sequence[Example]) -> SpeechBatch:
        rows, most, mask = len(examples), max(example.frames for example in examples), self._mask
        batch = SpeechBatch(
            waveforms=_zeros(rows, samples_in(most)),
            frames=torch.tensor([example.frames for example in examples]),
            labels=torch.zeros(rows, most, dtype=torch.int64),
            masked=torch.zeros(rows, most, dtype=torch.bool),
            masked_channels=torch.zeros(rows, self._width, dtype=torch.bool),
            keys=torch.tensor([example.key for example in examples]),
            update_keys=torch.tensor(
                [-1 if example.update_key is None else example.update_key for example in examples]
            ),
        )
        for row, example in enumerate(examples):
            frames, rng = example.frames, np.random.default_rng(example.key)
            batch.waveforms.numpy()[row, : samples_in(frames)] = self._samples(example)
            batch.labels.numpy()[row, :frames] = self._clips.labels(example.clip, example.start, frames)
            batch.masked.numpy()[row, :frames] = span_mask(rng, frames, mask.prob, mask.length, _MIN_SPANS)
            batch.masked_channels.numpy()[row] = span_mask(rng, self._width, mask.channel_prob, mask.channel_length, 0)
        return batch

    def _samples(self, example: Example) -> NDArray[np.float32]:
        try:
            return self._clips.samples(example.clip, example.start, example.frames)
        except soundfile.SoundFileError as error:  # as an OSError, it sends the trial to another machine
            raise OSError(f"{self._clips.name(example.clip)} can no longer be read: {error}") from None


def _zeros(rows: int, samples: int) -> Tensor:
    """In a loader's worker, in the shared memory that it would otherwise be copied to."""
    if get_worker_info() is None:
        return torch.zeros(rows, samples, dtype=torch.float32)
    storage = torch.UntypedStorage._new_shared(4 * rows * samples)
    return torch.empty(0, dtype=torch.float32).set_(storage).view(rows, samples).zero_()


def _whole(batch: Any) -> Any:
    return batch


class SpeechData(LightningDataModule):
    def __init__(self, corpus: Corpus, config: HubertConfig) -> None:
        super().__init__()
        self.corpus, self._config, self._longest = corpus, config, int(config.data.max_seconds * FRAME_RATE)
        lengths = np.array(corpus.train.rows["frames"])
        self._sampler = UpdateSampler(lengths, self._longest, config.notional_batch, config.max_updates, config.seed)

    def train_dataloader(self) -> DataLoader[SpeechBatch]:
        return self._loader(self.corpus.train, self._sampler)

    def val_dataloader(self) -> DataLoader[SpeechBatch]:
        clips = self.corpus.validation
        return self._loader(clips, validation_batches(clips.rows["frames"], self._longest, self._config.data.seed))

    def worst_case_batch(self) -> SpeechBatch:
        examples = self._sampler.worst_case()
        row = SpeechDataset(self.corpus.train, self._config).__getitems__(examples[:1])
        return SpeechBatch(*(field.expand(len(examples), *field.shape[1:]) for field in row))

    def _loader(self, clips: Clips, batches: Any) -> DataLoader[SpeechBatch]:
        """Each worker is one batch ahead, since at the paper's size a batch is 180 MB."""
        dataset, workers = SpeechDataset(clips, self._config), self._config.data.workers
        ahead = 1 if workers else None
        return DataLoader(dataset, batch_sampler=batches, collate_fn=_whole, num_workers=workers, prefetch_factor=ahead)
