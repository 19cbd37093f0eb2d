"""Reads the labels that fairseq or torchaudio made: UTF-8 text, with a line of numbers for each row of a manifest."""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, MAX_CLUSTERS
from isobatch.recipes.hubert.corpus.manifest_lines import read_lines
from isobatch.recipes.hubert.corpus.manifests import AudioFile, AudioSource

_TOLERANCE_SECONDS = 0.1
"""How much longer or shorter than its audio a line of labels may be. fairseq allows the same."""
_MAX_CHARACTERS_SHOWN = 60
_REMAKE_LABELS = "Make the labels again from this manifest."


class LabelReader:
    """Reads a label file in step with its manifest, and refuses labels that do not match the audio."""

    def __init__(self, source: AudioSource, clusters: int | None, labels_per_frame: int = 0) -> None:
        """Open the labels. `labels_per_frame` is 2 for 100 Hz and 1 for 50 Hz. With 0, the first lines decide."""
        assert source.labels is not None
        self.labels_per_frame = labels_per_frame
        self._source = source
        self._clusters = clusters
        self._lines = read_lines(source.labels)
        self._lines_read = 0

    def read(self, files: Sequence[AudioFile], durations: Sequence[float]) -> list[NDArray[np.int16]]:
        """Return the labels of the manifest's next files, one for each frame.

        `durations` are in seconds. A skipped file's is 0, and its labels are not checked against it.
        """
        first_line = self._lines_read + 1
        lines = [self._read_line(file) for file in files]
        if not self.labels_per_frame:
            rates = [len(labels) / seconds for labels, seconds in zip(lines, durations, strict=True) if seconds]
            if rates:
                self.labels_per_frame = 2 if statistics.median(rates) > 1.5 * FRAME_RATE else 1
        for number, (labels, seconds, file) in enumerate(zip(lines, durations, files, strict=True), first_line):
            if seconds:
                self._check_length(number, len(labels), file, seconds)
        step = self.labels_per_frame or 1
        return [labels[::step] for labels in lines]

    def check_end(self) -> None:
        """Raise `UsageError` if labels are left after the manifest's last row."""
        for number, line in self._lines:
            if len(_parse_labels(line, f"{self._source.labels}:{number}")):
                raise UsageError(
                    f"{self._source.labels}:{number}: these labels have no audio, since {self._source.manifest} has "
                    f"only {self._lines_read} rows. {_REMAKE_LABELS}"
                )

    def _read_line(self, file: AudioFile) -> NDArray[np.int16]:
        self._lines_read += 1
        where = f"{self._source.labels}:{self._lines_read}"
        _, line = next(self._lines, (0, None))
        if line is None:
            raise UsageError(f"{where}: it ends here, with no labels for {self._describe(file)}. {_REMAKE_LABELS}")
        labels = _parse_labels(line, where)
        if len(labels) and (labels.min() < 0 or labels.max() >= MAX_CLUSTERS):
            raise UsageError(f"{where}: labels must be from 0 to {MAX_CLUSTERS - 1}.")
        if len(labels) and self._clusters is not None and labels.max() >= self._clusters:
            raise UsageError(
                f"{where}: it has label {labels.max()}, but data.clusters is {self._clusters}. Leave that out."
            )
        return labels.astype("<i2")

    def _check_length(self, line_number: int, count: int, file: AudioFile, seconds: float) -> None:
        rate = FRAME_RATE * self.labels_per_frame
        if not count or abs(count / rate - seconds) > _TOLERANCE_SECONDS:
            raise UsageError(
                f"{self._source.labels}:{line_number}: {count} labels at {rate} Hz cover {count / rate:.2f} s, "
                f"but {self._describe(file)} lasts {seconds:.2f} s. {_REMAKE_LABELS}"
            )

    def _describe(self, file: AudioFile) -> str:
        return f"{file.name} ({self._source.manifest}:{file.line})"


def _parse_labels(line: str, where: str) -> NDArray[np.int64]:
    try:
        return np.array(line.split(), dtype=np.int64)
    except (ValueError, OverflowError):
        shown = line if len(line) <= _MAX_CHARACTERS_SHOWN else line[:_MAX_CHARACTERS_SHOWN] + "..."
        raise UsageError(
            f"{where}: labels must be whole numbers with spaces between them, but this line is {shown!r}. "
            "If it is a title, a total or a footnote, delete it."
        ) from None
