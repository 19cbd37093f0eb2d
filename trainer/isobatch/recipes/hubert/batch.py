"""Defines a batch of speech, with everything random about it already drawn."""

from typing import NamedTuple

import torch
from torch import Tensor

from isobatch.recipes.hubert.corpus.audio import samples_in

NO_LAYER_DROP = -1
"""The update key of a batch that goes through every layer."""


class SpeechBatch(NamedTuple):
    """Holds clips as rows, which are padded with zeros."""

    waveforms: Tensor
    """The audio, as rows x samples."""
    frames: Tensor
    """Each row's length without padding."""
    labels: Tensor
    """Each frame's cluster, as rows x frames."""
    masked: Tensor
    """Whether each frame is hidden from the model and must be predicted, as rows x frames."""
    masked_channels: Tensor
    """Whether each of a row's channels is zeroed, as rows x the model's width."""
    keys: Tensor
    """Each row's seed for dropout."""
    update_keys: Tensor
    """The seed for layer drop, which is the same in every row, or `NO_LAYER_DROP`."""

    @property
    def is_real(self) -> Tensor:
        """Return a mask of rows x frames that is false on padding."""
        return torch.arange(self.labels.size(1)) < self.frames[:, None]

    def to(self, *args: object, **kwargs: object) -> "SpeechBatch":
        """Ignore Lightning's call to move the batch. It stays on the host, where the step reads most of it."""
        return self

    def select_rows(self, rows: list[int]) -> "SpeechBatch":
        """Return the given rows, without the padding that only other rows needed."""
        frames = int(self.frames[rows].max())
        trimmed = self._replace(
            waveforms=self.waveforms[:, : samples_in(frames)],
            labels=self.labels[:, :frames],
            masked=self.masked[:, :frames],
        )
        return SpeechBatch(*(field[rows] for field in trimmed))
