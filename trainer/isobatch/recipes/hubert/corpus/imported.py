"""Labels that fairseq or torchaudio made: a line of numbers for each row of a manifest."""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
from isobatch.recipes.hubert.corpus.sources import Source, lines

_TOLERANCE_SECONDS = 0.1
"""fairseq's."""
_MOST = 2**15
_REMAKE = "Make the labels again from this manifest."


class LabelFile:
    def __init__(self, source: Source, clusters: int | None, per_frame: int = 0) -> None:
        """`per_frame` is 2 for 100 Hz and 1 for 50 Hz. With 0, the first lines decide."""
        assert source.labels is not None
        self._source, self._clusters, self._lines = source, clusters, lines(source.labels)
        self._count, self.per_frame = 0, per_frame

    def take(self, rows: Sequence[tuple[str, int]], seconds: Sequence[float]) -> list[NDArray[np.int16]]:
        """For the manifest's next rows, one label per frame. A skipped file has 0 seconds, and is not checked."""
        first, found = self._count + 1, [self._next(row) for row in rows]
        if not self.per_frame and (
            rates := [len(ids) / time for ids, time in zip(found, seconds, strict=True) if time]
        ):
            self.per_frame = 2 if statistics.median(rates) > 1.5 * FRAME_RATE else 1
        rate = FRAME_RATE * self.per_frame
        for number, (ids, time, (name, line)) in enumerate(zip(found, seconds, rows, strict=True), first):
            if time and (abs(len(ids) / rate - time) > _TOLERANCE_SECONDS or not len(ids)):
                raise UsageError(
                    f"{self._source.labels}:{number}: {len(ids)} labels at {rate} Hz cover {len(ids) / rate:.2f} s, "
                    f"but {name} ({self._source.manifest}:{line}) lasts {time:.2f} s. {_REMAKE}"
                )
        return [ids[:: self.per_frame or 1] for ids in found]

    def close(self) -> None:
        for number, line in self._lines:
            if line.strip():
                raise UsageError(
                    f"{self._source.labels}:{number}: these labels have no audio, since {self._source.manifest} has "
                    f"only {self._count} rows. {_REMAKE}"
                )

    def _next(self, row: tuple[str, int]) -> NDArray[np.int16]:
        self._count += 1
        where, (_, line) = f"{self._source.labels}:{self._count}", next(self._lines, (0, None))
        if line is None:
            raise UsageError(
                f"{where}: it ends here, with no labels for {row[0]} ({self._source.manifest}:{row[1]}). {_REMAKE}"
            )
        try:
            ids = np.array(line.split(), dtype=np.int64)
        except (ValueError, OverflowError):
            raise UsageError(f"{where}: labels must be whole numbers with spaces between them.") from None
        if len(ids) and (ids.min() < 0 or ids.max() >= _MOST):
            raise UsageError(f"{where}: labels must be from 0 to {_MOST - 1}.")
        if len(ids) and self._clusters is not None and ids.max() >= self._clusters:
            raise UsageError(
                f"{where}: it has label {ids.max()}, but data.clusters is {self._clusters}. Leave that out."
            )
        return ids.astype("<i2")
