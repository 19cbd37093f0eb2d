"""Batches: audio, labels and everything random about them, drawn per example before the batch is split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import soundfile
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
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


def collate(examples: Sequence[SpeechBatch]) -> SpeechBatch:
    fields = (list(field) for field in zip(*examples, strict=True))
    return SpeechBatch(*(pad_sequence(f, batch_first=True) if f[0].ndim else torch.stack(f) for f in fields))


class SpeechDataset(Dataset[SpeechBatch]):
    def __init__(self, clips: Clips, config: HubertConfig) -> None:
        self._clips, self._mask, self._width = clips, config.mask, config.model.embedding_width

    def __getitem__(self, example: Example) -> SpeechBatch:
        stretch, mask, rng = (
            (example.clip, example.start, example.frames),
            self._mask,
            np.random.default_rng(example.key),
        )
        masked = span_mask(rng, example.frames, mask.prob, mask.length, _MIN_SPANS)
        channels = span_mask(rng, self._width, mask.channel_prob, mask.channel_length, 0)
        try:
            samples = self._clips.samples(*stretch)
        except soundfile.SoundFileError as error:  # as an OSError, it sends the trial to another machine
            raise OSError(f"{self._clips.name(example.clip)} can no longer be read: {error}") from None
        return SpeechBatch(
            waveforms=torch.from_numpy(samples),
            frames=torch.tensor(example.frames),
            labels=torch.from_numpy(np.array(self._clips.labels(*stretch), dtype=np.int64)),
            masked=torch.from_numpy(masked),
            masked_channels=torch.from_numpy(channels),
            keys=torch.tensor(example.key),
            update_keys=torch.tensor(-1 if example.update_key is None else example.update_key),
        )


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
        row = collate([SpeechDataset(self.corpus.train, self._config)[examples[0]]])
        return SpeechBatch(*(field.expand(len(examples), *field.shape[1:]) for field in row))

    def _loader(self, clips: Clips, batches: Any) -> DataLoader[SpeechBatch]:
        """Each worker is one batch ahead, since at the paper's size a batch is 180 MB."""
        dataset, workers = SpeechDataset(clips, self._config), self._config.data.workers
        ahead = 1 if workers else None
        return DataLoader(
            dataset, batch_sampler=batches, collate_fn=collate, num_workers=workers, prefetch_factor=ahead
        )
