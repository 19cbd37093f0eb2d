"""Keeps track of the values of the sweep's metric that a program gives to TensorBoard."""

import math
from collections import deque
from pathlib import PurePath

_MAX_RECENT = 100_000


class TensorBoardScalars:
    """Knows which writers have logged the metric's tag, and which values W&B may have copied from them."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._folders: dict[str, None] = {}
        self._recent: deque[float] = deque(maxlen=_MAX_RECENT)
        self.is_synced = False
        """Whether the program's W&B run has `sync_tensorboard`."""

    def add(self, value: float, folder: str) -> None:
        """Take note of a value from the writer that has this folder."""
        self._folders[folder] = None
        self._recent.append(value)

    @property
    def ambiguity(self) -> str | None:
        """Why no value counts, if several writers have the tag. One may be for training, or each for a fold."""
        if len(self._folders) < 2:
            return None
        first, second, *_ = self._folders
        return (
            f"TensorBoard's writers in {first} and {second} both log {self._metric!r}, so neither counts. Name one by "
            f"its folder, as in `name: {PurePath(second).name}/{self._metric}`, or pass the value to isosweep.report."
        )

    def has_given(self, summary_value: float) -> bool:
        """Return whether W&B's summary only has a copy of a recent scalar, in single precision."""
        return self.is_synced and any(math.isclose(summary_value, value, rel_tol=1e-6) for value in self._recent)
