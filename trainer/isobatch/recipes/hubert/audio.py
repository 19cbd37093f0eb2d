"""Finding audio files and reading stretches of them as 16 kHz mono, counted in the model's frames."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly

from isobatch.errors import UsageError

SAMPLE_RATE = 16_000
HOP = 320
WINDOW = 400
FRAME_RATE = SAMPLE_RATE // HOP
MIN_FRAMES = 4

_SUFFIXES = (".wav", ".flac")


@dataclass(frozen=True)
class Clip:
    """A stretch of a file. Whole frames only, so that labels line up with any crop."""

    file: str
    """Relative to the corpus's root, with forward slashes."""
    start: int
    frames: int


def samples_in(frames: int) -> int:
    return (frames - 1) * HOP + WINDOW


def find_files(root: Path) -> list[str]:
    """The audio files under `root`, through links, in an order that every machine agrees on."""
    if not root.is_dir():
        raise UsageError(
            f"data.root is {str(root)!r}, but {root.absolute()} is not a folder on this machine. Point it at a folder "
            "of WAV or FLAC files; write ${envvar:NAME} if that differs between machines."
        )
    files, visited = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        subfolders[:] = [] if real in visited else sorted(name for name in subfolders if not name.startswith("."))
        if real not in visited:
            visited.add(real)
            wanted = (name for name in names if name.lower().endswith(_SUFFIXES) and not name.startswith("."))
            files += [(Path(folder) / name).relative_to(root).as_posix() for name in wanted]
    if not files:
        raise UsageError(f"data.root is {str(root)!r}, which holds no .wav or .flac file. Convert other formats first.")
    return sorted(files)


def clips_of(root: Path, file: str, max_frames: int) -> list[Clip]:
    """The file in equal clips of at most `max_frames`; none if it is too short to use."""
    info = soundfile.info(os.fsencode(root / file))
    frames = (info.frames * SAMPLE_RATE // info.samplerate - WINDOW) // HOP + 1
    if frames < MIN_FRAMES:
        return []
    count = math.ceil(frames / max_frames)
    edges = [frames * part // count for part in range(count + 1)]
    return [Clip(file, edges[part], edges[part + 1] - edges[part]) for part in range(count)]


def read(root: Path, clip: Clip) -> NDArray[np.float32]:
    first, count = clip.start * HOP, samples_in(clip.frames)
    with soundfile.SoundFile(os.fsencode(root / clip.file)) as file:
        common = math.gcd(SAMPLE_RATE, file.samplerate)
        up, down = SAMPLE_RATE // common, file.samplerate // common
        # Read a margin, from a sample that both rates share, so that a crop equals that stretch of the whole file.
        margin = 0 if up == down else HOP
        block = max(0, first - margin) // up
        file.seek(block * down)
        wanted = math.ceil((first + count + margin - block * up) * down / up)
        samples = file.read(wanted, dtype="float32", always_2d=True).mean(axis=1)
    if up != down:
        samples = resample_poly(samples, up, down)
    stretch: NDArray[np.float32] = samples[first - block * up :][:count].astype(np.float32, copy=False)
    if len(stretch) < count or not np.isfinite(stretch).all():
        raise soundfile.SoundFileRuntimeError("it is cut short or holds samples that are not numbers")
    return stretch
