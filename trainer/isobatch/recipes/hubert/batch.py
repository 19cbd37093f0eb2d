"""A batch of speech, with everything random about it already drawn."""

from typing import NamedTuple

import torch
from torch import Tensor

from isobatch.recipes.hubert.corpus.audio import samples_in


class SpeechBatch(NamedTuple):
    """Rows padded with zeros."""

    waveforms: Tensor
    frames: Tensor
    labels: Tensor
    masked: Tensor
    masked_channels: Tensor
    keys: Tensor
    update_keys: Tensor
    """-1 where no layer is dropped."""

    @property
    def real(self) -> Tensor:
        """Rows x frames, and false on padding."""
        return torch.arange(self.labels.size(1)) < self.frames[:, None]

    def to(self, *place: object, **options: object) -> "SpeechBatch":
        """Lightning calls this to move it. It stays on the host, where the step reads most of it."""
        return self

    def rows(self, rows: list[int]) -> "SpeechBatch":
        """Those rows, without the padding that only other rows needed."""
        frames = int(self.frames[rows].max())
        trimmed = self._replace(
            waveforms=self.waveforms[:, : samples_in(frames)],
            labels=self.labels[:, :frames],
            masked=self.masked[:, :frames],
        )
        return SpeechBatch(*(field[rows] for field in trimmed))
