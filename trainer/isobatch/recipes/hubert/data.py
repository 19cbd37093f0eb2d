"""Loads batches of audio and labels. Each example's masks are drawn here, before the batch is split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import soundfile
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from isobatch import _compat
from isobatch.data.shards import identity
from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, Clips, Corpus, samples_in
from isobatch.recipes.hubert.sampler import Example, UpdateSampler, validation_batches

_MIN_MASKED_SPANS = 2


class _Batches(list[Any]):
    """A list of batches that can be the batch sampler of a validation loader. Lightning 2.5.0 reads its `sampler`."""

    sampler = None


class SpeechDataModule(LightningDataModule):
    """Gives a corpus's loaders. The training loader has one batch for each of the run's updates."""

    def __init__(self, corpus: Corpus, config: HubertConfig) -> None:
        super().__init__()
        self.corpus = corpus
        self._config = config
        self._max_frames = int(config.data.max_seconds * FRAME_RATE)
        lengths = np.array(corpus.train.rows["frames"])
        self._sampler = UpdateSampler(lengths, self._max_frames, config.notional_batch, config.max_updates, config.seed)

    def train_dataloader(self) -> DataLoader[SpeechBatch]:
        return self._make_loader(self.corpus.train, self._sampler)

    def val_dataloader(self) -> DataLoader[SpeechBatch]:
        clips = self.corpus.validation
        batches = validation_batches(clips.rows["frames"], self._max_frames, self._config.data.seed)
        return self._make_loader(clips, _Batches(batches))

    def worst_case_batch(self) -> SpeechBatch:
        """Return the largest batch to expect, for the probe. Its rows are views of a single one."""
        examples = self._sampler.worst_case()
        row = SpeechDataset(self.corpus.train, self._config).__getitems__(examples[:1])
        return SpeechBatch(*(field.expand(len(examples), *field.shape[1:]) for field in row))

    def _make_loader(self, clips: Clips, batches: Any) -> DataLoader[SpeechBatch]:
        workers = self._config.data.workers
        return DataLoader(
            SpeechDataset(clips, self._config),
            batch_sampler=batches,
            collate_fn=identity,
            num_workers=workers,
            prefetch_factor=1 if workers else None,  # At the paper's size, a batch takes 180 MB.
        )


class SpeechDataset(Dataset[SpeechBatch]):
    """Makes whole batches. Each clip is decoded straight into its row, so that the audio is in memory once."""

    def __init__(self, clips: Clips, config: HubertConfig) -> None:
        self._clips = clips
        self._mask = config.mask
        self._width = config.model.embedding_width

    def __getitems__(self, examples: Sequence[Example]) -> SpeechBatch:
        rows = len(examples)
        max_frames = max(example.frames for example in examples)
        batch = SpeechBatch(
            waveforms=_zero_waveforms(rows, samples_in(max_frames)),
            frames=torch.tensor([example.frames for example in examples]),
            labels=torch.zeros(rows, max_frames, dtype=torch.int64),
            masked=torch.zeros(rows, max_frames, dtype=torch.bool),
            masked_channels=torch.zeros(rows, self._width, dtype=torch.bool),
            keys=torch.tensor([example.key for example in examples]),
            update_keys=torch.tensor([example.update_key for example in examples]),
        )
        mask = self._mask
        for row, example in enumerate(examples):
            frames = example.frames
            rng = np.random.default_rng(example.key)
            batch.waveforms.numpy()[row, : samples_in(frames)] = self._read_samples(example)
            batch.labels.numpy()[row, :frames] = self._clips.labels(example.clip, example.start, frames)
            batch.masked.numpy()[row, :frames] = span_mask(rng, frames, mask.prob, mask.length, _MIN_MASKED_SPANS)
            batch.masked_channels.numpy()[row] = span_mask(rng, self._width, mask.channel_prob, mask.channel_length, 0)
        return batch

    def _read_samples(self, example: Example) -> NDArray[np.float32]:
        try:
            return self._clips.samples(example.clip, example.start, example.frames)
        except soundfile.SoundFileError as error:  # An OSError makes a sweep try the trial on another machine.
            raise OSError(f"{self._clips.name(example.clip)} can no longer be read: {error}") from None


def span_mask(rng: np.random.Generator, size: int, prob: float, span: int, min_spans: int) -> NDArray[np.bool_]:
    """Return one row's mask by torchaudio's rule: about `prob * size / span` spans, which may overlap.

    No two spans start at the same place.
    """
    span_count = max(min_spans, int(prob * size / span + rng.random()))
    possible_starts = max(size - span, min(size, span_count + 1))
    starts = rng.permutation(possible_starts)[:span_count]
    positions = starts[:, None] + np.arange(span)
    mask = np.zeros(size + span, dtype=bool)
    mask[positions.ravel()] = True
    return mask[:size]


def _zero_waveforms(rows: int, samples: int) -> Tensor:
    """Return a tensor of zeros. A loader's worker makes it in the shared memory that it would else be copied to."""
    if get_worker_info() is None:
        return torch.zeros(rows, samples, dtype=torch.float32)
    storage = _compat.new_shared_storage(torch.float32.itemsize * rows * samples)
    return torch.empty(0, dtype=torch.float32).set_(storage).view(rows, samples).zero_()
