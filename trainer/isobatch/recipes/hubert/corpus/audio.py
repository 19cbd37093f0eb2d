"""Reads audio as 16 kHz mono, from a file or from the clips of a prepared corpus.

Positions and lengths are in the model's frames. A clip is a stretch of one file. A prepared corpus is a folder that
holds a table of clips for each split, the files' names and a label for each frame, all of which are memory-mapped.
"""

import json
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly

SAMPLE_RATE = 16_000
HOP = 320
"""The samples from the start of one frame to the start of the next."""
WINDOW = 400
"""The samples that one frame sees."""
FRAME_RATE = SAMPLE_RATE // HOP

FORMAT_VERSION = 2
"""The cache's version, which is in each folder's name. Raise it when what is stored, or its computing, changes."""
NAMES_FILE = "names.bin"
LABELS_FILE = "labels.int16"
SKIPPED_FILE = "skipped.txt"
INDEX_FILE = "index.json"
SPLITS = ("train", "validation")
BYTES_PER_LABEL = 2
MAX_CLUSTERS = 2**15
"""The most clusters that a label of `BYTES_PER_LABEL` can tell apart."""
CLIP_DTYPE = np.dtype(
    [
        ("name", "<i8"),  # Where its file's name starts in NAMES_FILE.
        ("name_size", "<i4"),
        ("start", "<i4"),  # Its first frame in that file.
        ("frames", "<i4"),
        ("labels", "<i8"),  # Where its labels start in LABELS_FILE, counted in labels.
        ("side", "i1"),  # Its split, as an index into SPLITS.
    ]
)


def samples_in(frames: int) -> int:
    """Return the number of samples that give this many frames."""
    return (frames - 1) * HOP + WINDOW


def frames_in(seconds: float) -> int:
    """Return the number of whole frames in audio of this length."""
    return (int(seconds * SAMPLE_RATE + 1e-4) - WINDOW) // HOP + 1


def duration(path: Path) -> float:
    """Return a file's length in seconds, or 0 if it cannot be opened or states no length."""
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            if file.frames >= 2**40:  # This is how a stream of unknown length appears.
                return 0
            return float(file.frames / file.samplerate)
    except (soundfile.SoundFileError, TypeError):
        return 0


def read(path: Path, start: int, frames: int) -> NDArray[np.float32]:
    """Return the samples of `frames` frames, from frame `start`. Whole frames keep the labels in line with any crop.

    Raises `soundfile.SoundFileError` if the file is unreadable, is too short or holds samples that are not finite.
    """
    first_sample = start * HOP
    count = samples_in(frames)
    with soundfile.SoundFile(os.fsencode(path)) as file:
        common_factor = math.gcd(SAMPLE_RATE, file.samplerate)
        up = SAMPLE_RATE // common_factor
        down = file.samplerate // common_factor
        # A block of `down` samples in the file becomes `up` samples. Reading from the start of a block, with a margin
        # at each end, makes a resampled crop equal to that stretch of the whole resampled file.
        margin = 0 if up == down else HOP
        first_block = max(0, first_sample - margin) // up
        offset = first_sample - first_block * up
        file.seek(first_block * down)
        samples = file.read(math.ceil((offset + count + margin) * down / up), dtype="float32")
    if samples.ndim > 1:
        samples = samples.mean(axis=1)
    if up != down:
        samples = resample_poly(samples, up, down)
    crop: NDArray[np.float32] = samples[offset : offset + count].astype(np.float32, copy=False)
    if len(crop) < count or not np.isfinite(crop).all():
        raise soundfile.SoundFileRuntimeError("it is cut short or holds samples that are not numbers")
    return crop


@dataclass
class Clips:
    """Gives the names, samples and labels of the clips in one table."""

    file: Path
    """The file that holds the table of clips, whose rows are of `CLIP_DTYPE`."""
    roots: tuple[Path, Path]
    """The folders of the training audio and the validation audio on this machine."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the memory maps, which pickling would copy whole."""
        return {"file": self.file, "roots": self.roots}

    @cached_property
    def rows(self) -> NDArray[Any]:
        """Return the table, with a row for each clip."""
        rows: NDArray[Any] = np.load(self.file, mmap_mode="r")
        return rows

    def name(self, index: int) -> str:
        """Return the path of a clip's file, relative to its root."""
        row = self.rows[index]
        encoded = self._names[row["name"] :][: row["name_size"]]
        return os.fsdecode(encoded.tobytes())

    def samples(self, index: int, start: int = 0, frames: int | None = None) -> NDArray[np.float32]:
        """Return a clip's audio: all of it, or `frames` frames from its frame `start`."""
        row = self.rows[index]
        path = self.roots[row["side"]] / self.name(index)
        return read(path, int(row["start"]) + start, frames or int(row["frames"]))

    def labels(self, index: int, start: int = 0, frames: int | None = None) -> NDArray[np.int16]:
        """Return a clip's labels: all of them, or those of `frames` frames from its frame `start`."""
        row = self.rows[index]
        return self._labels[row["labels"] + start :][: frames or row["frames"]]

    @cached_property
    def _names(self) -> NDArray[np.uint8]:
        return np.memmap(self.file.with_name(NAMES_FILE), np.uint8, "r")

    @cached_property
    def _labels(self) -> NDArray[np.int16]:
        return np.memmap(self.file.with_name(LABELS_FILE), "<i2", "r")


class Corpus:
    """Opens a prepared corpus's folder. `roots` are the folders of the training and validation audio."""

    def __init__(self, folder: Path, roots: tuple[Path, Path]) -> None:
        index = json.loads((folder / INDEX_FILE).read_text())
        self.folder = folder
        self.train = Clips(folder / "train.npy", roots)
        self.validation = Clips(folder / "validation.npy", roots)
        self.fingerprint: str = index["fingerprint"]
        """A digest of the split, the clips and every label."""
        self.skipped: int = index["skipped"]
        """The number of files that could not be used."""
        counts = np.array(index["counts"]) + 1.0  # Adding one leaves no label with a probability of 0.
        self.frequencies: NDArray[np.float64] = counts / counts.sum()
        """Each label's share of the training frames."""
