"""Batches: audio, labels and everything random about them, drawn per example before the batch is split."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from isobatch.recipes.hubert import audio
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus import Corpus
from isobatch.recipes.hubert.sampler import Example, UpdateSampler, validation_batches

_MIN_SPANS = 2


class SpeechBatch(NamedTuple):
    """Rows padded with zeros. One example has the same fields without the first dimension."""

    waveforms: Tensor
    frames: Tensor
    labels: Tensor
    masked: Tensor
    masked_channels: Tensor
    keys: Tensor
    update_keys: Tensor
    """-1 where no layer is dropped."""

    def rows(self, rows: list[int]) -> "SpeechBatch":
        """Those rows, without the padding that only other rows needed."""
        frames = int(self.frames[rows].max())
        trimmed = self._replace(
            waveforms=self.waveforms[:, : audio.samples_in(frames)],
            labels=self.labels[:, :frames],
            masked=self.masked[:, :frames],
        )
        return SpeechBatch(*(field[rows] for field in trimmed))


def span_mask(rng: np.random.Generator, size: int, prob: float, span: int, min_spans: int) -> NDArray[np.bool_]:
    """torchaudio's rule for one row: about `prob * size / span` spans, at distinct starts, which may overlap."""
    spans = max(min_spans, int(prob * size / span + rng.random()))
    starts = rng.permutation(max(size - span, min(size, spans + 1)))[:spans]
    mask = np.zeros(size + span, dtype=bool)
    mask[(starts[:, None] + np.arange(span)).ravel()] = True
    return mask[:size]


def collate(examples: Sequence[SpeechBatch]) -> SpeechBatch:
    fields = (list(field) for field in zip(*examples, strict=True))
    return SpeechBatch(*(pad_sequence(f, batch_first=True) if f[0].ndim else torch.stack(f) for f in fields))


class SpeechDataset(Dataset[SpeechBatch]):
    def __init__(self, corpus: Corpus, config: HubertConfig) -> None:
        self._corpus, self._mask, self._width = corpus, config.mask, config.model.embedding_width

    def __getitem__(self, example: Example) -> SpeechBatch:
        clip, offset, mask = example.source.clip, example.source.offset, self._mask
        rng = np.random.default_rng(example.key)
        masked = span_mask(rng, clip.frames, mask.prob, mask.length, _MIN_SPANS)
        channels = span_mask(rng, self._width, mask.channel_prob, mask.channel_length, 0)
        return SpeechBatch(
            waveforms=torch.from_numpy(audio.read(self._corpus.root, clip)),
            frames=torch.tensor(clip.frames),
            labels=torch.tensor(self._corpus.labels[offset : offset + clip.frames], dtype=torch.int64),
            masked=torch.from_numpy(masked),
            masked_channels=torch.from_numpy(channels),
            keys=torch.tensor(example.key),
            update_keys=torch.tensor(-1 if example.update_key is None else example.update_key),
        )


class SpeechData(LightningDataModule):
    def __init__(self, corpus: Corpus, config: HubertConfig) -> None:
        super().__init__()
        self.corpus = corpus
        self._config = config
        self._dataset = SpeechDataset(corpus, config)
        self._sampler = UpdateSampler(corpus.train, config.notional_batch, config.max_updates, config.seed)

    def train_dataloader(self) -> DataLoader[SpeechBatch]:
        return self._loader(self._sampler)

    def val_dataloader(self) -> DataLoader[SpeechBatch]:
        return self._loader(validation_batches(self.corpus.validation, self._config.data.seed))

    def worst_case_batch(self) -> SpeechBatch:
        examples = self._sampler.worst_case()
        row = collate([self._dataset[examples[0]]])
        return SpeechBatch(*(field.expand(len(examples), *field.shape[1:]) for field in row))

    def _loader(self, batches: Any) -> DataLoader[SpeechBatch]:
        workers = self._config.data.workers
        return DataLoader(self._dataset, batch_sampler=batches, collate_fn=collate, num_workers=workers)
