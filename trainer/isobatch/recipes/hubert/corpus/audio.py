"""Reading stretches of audio files as 16 kHz mono, counted in the model's frames."""

import math
import os
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly

SAMPLE_RATE = 16_000
HOP = 320
WINDOW = 400
FRAME_RATE = SAMPLE_RATE // HOP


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
