"""A small speech-like corpus: buzzes and hisses through formants, in words from a fixed vocabulary.

Sounds last longer than a frame and follow each other predictably, so masked frames can be learnt from context.
"""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import lfilter

from isobatch.recipes.hubert.corpus.audio import SAMPLE_RATE

FILES = 120
_SOUNDS = 12
_WORDS = 8


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    formants = np.stack([rng.uniform(low, high, _SOUNDS) for low, high in ((250, 900), (900, 2400), (2400, 3800))], 1)
    words = [rng.choice(_SOUNDS, rng.integers(2, 5), replace=False) for _ in range(_WORDS)]
    for number in range(FILES):
        pitch, seconds = rng.choice([110, 150, 210]), rng.uniform(2, 5)
        pieces: list[NDArray[np.float64]] = []
        while sum(map(len, pieces)) < seconds * SAMPLE_RATE:
            for sound in words[rng.integers(_WORDS)]:
                pieces.append(_sound(rng, formants[sound], pitch if sound % 4 else None))
        speech = np.concatenate(pieces)
        soundfile.write(folder / f"{number:03}.wav", speech + rng.normal(0, 0.002, len(speech)), SAMPLE_RATE)


def _sound(rng: np.random.Generator, formants: NDArray[np.float64], pitch: float | None) -> NDArray[np.float64]:
    time = np.arange(int(rng.uniform(0.2, 0.45) * SAMPLE_RATE)) / SAMPLE_RATE
    signal = rng.normal(size=len(time)) if pitch is None else time * pitch % 1 - 0.5
    for frequency in formants:
        signal = lfilter([1.0], [1.0, -1.94 * np.cos(2 * np.pi * frequency / SAMPLE_RATE), 0.97**2], signal)
    fade = np.minimum(1.0, np.minimum(time, time[::-1]) / 0.01)
    sound: NDArray[np.float64] = 0.08 * fade * signal / signal.std()
    return sound
