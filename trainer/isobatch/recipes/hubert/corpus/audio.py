"""Reading stretches of audio files as 16 kHz mono, counted in the model's frames.

A prepared corpus on disk. Its names, clips and labels are memory-mapped.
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
WINDOW = 400
FRAME_RATE = SAMPLE_RATE // HOP
FORMAT = 2
"""Part of each cached folder's name. Raise it when what is stored, or how it is computed, changes."""

NAMES, LABELS, SKIPPED, INDEX = "names.bin", "labels.int16", "skipped.txt", "index.json"
SIDES = ("train", "validation")
CLIP = np.dtype(
    [
        ("name", "<i8"),  # where its file's name starts in NAMES
        ("name_size", "<i4"),
        ("start", "<i4"),
        ("frames", "<i4"),
        ("labels", "<i8"),  # where they start in LABELS
        ("side", "i1"),
    ]
)


def samples_in(frames: int) -> int:
    return (frames - 1) * HOP + WINDOW


def frames_in(seconds: float) -> int:
    return (int(seconds * SAMPLE_RATE + 1e-4) - WINDOW) // HOP + 1


def seconds_of(path: Path) -> float:
    """0 if it cannot be opened."""
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            return float(file.frames / file.samplerate) if file.frames < 2**40 else 0  # a stream states no length
    except (soundfile.SoundFileError, TypeError):
        return 0


def read(path: Path, start: int, frames: int) -> NDArray[np.float32]:
    """Whole frames only, so that labels line up with any crop."""
    first, count = start * HOP, samples_in(frames)
    with soundfile.SoundFile(os.fsencode(path)) as file:
        common = math.gcd(SAMPLE_RATE, file.samplerate)
        up, down = SAMPLE_RATE // common, file.samplerate // common
        # Read a margin, from a sample that both rates share, so that a crop equals that stretch of the whole file.
        margin = 0 if up == down else HOP
        block = max(0, first - margin) // up
        file.seek(block * down)
        wanted = math.ceil((first + count + margin - block * up) * down / up)
        samples = file.read(wanted, dtype="float32")
    if samples.ndim > 1:
        samples = samples.mean(axis=1)
    if up != down:
        samples = resample_poly(samples, up, down)
    stretch: NDArray[np.float32] = samples[first - block * up :][:count].astype(np.float32, copy=False)
    if len(stretch) < count or not np.isfinite(stretch).all():
        raise soundfile.SoundFileRuntimeError("it is cut short or holds samples that are not numbers")
    return stretch


@dataclass
class Clips:
    """The rows of `file`. `roots` are where each side's audio is on this machine."""

    file: Path
    roots: tuple[Path, Path]

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file, "roots": self.roots}

    @cached_property
    def rows(self) -> NDArray[Any]:
        rows: NDArray[Any] = np.load(self.file, mmap_mode="r")
        return rows

    @cached_property
    def _names(self) -> NDArray[np.uint8]:
        return np.memmap(self.file.with_name(NAMES), np.uint8, "r")

    @cached_property
    def _labels(self) -> NDArray[np.int16]:
        return np.memmap(self.file.with_name(LABELS), "<i2", "r")

    def name(self, index: int) -> str:
        row = self.rows[index]
        return os.fsdecode(self._names[row["name"] :][: row["name_size"]].tobytes())

    def samples(self, index: int, start: int = 0, frames: int | None = None) -> NDArray[np.float32]:
        row = self.rows[index]
        path = self.roots[row["side"]] / self.name(index)
        return read(path, int(row["start"]) + start, frames or int(row["frames"]))

    def labels(self, index: int, start: int = 0, frames: int | None = None) -> NDArray[np.int16]:
        row = self.rows[index]
        return self._labels[row["labels"] + start :][: frames or row["frames"]]


class Corpus:
    def __init__(self, folder: Path, roots: tuple[Path, Path]) -> None:
        self.folder, index = folder, json.loads((folder / INDEX).read_text())
        self.train, self.validation = (Clips(folder / f"{side}.npy", roots) for side in SIDES)
        self.fingerprint: str = index["fingerprint"]
        """Of the split, the clips and every label."""
        self.skipped: int = index["skipped"]
        counts = np.array(index["counts"]) + 1.0  # no label is impossible
        self.frequencies: NDArray[np.float64] = counts / counts.sum()
        """Each label's share of the training frames."""
