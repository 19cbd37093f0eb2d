"""Batches: audio, labels and everything random about them, drawn per example before the batch is split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import soundfile
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, samples_in
from isobatch.recipes.hubert.corpus.tables import Clips, Corpus
from isobatch.recipes.hubert.sampler import Example, UpdateSampler, validation_batches

_MIN_SPANS = 2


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
