"""Generates a small synthetic corpus, for a user who has no audio."""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import lfilter

from isobatch.recipes.hubert.corpus.audio import SAMPLE_RATE

_FILE_COUNT = 120
_SOUND_COUNT = 12
_WORD_COUNT = 8
_FORMANT_RANGES_HZ = ((250, 900), (900, 2400), (2400, 3800))


def write_synthetic_corpus(folder: Path) -> None:
    """Write speech-like files: buzzes and hisses through formants, in words from a fixed vocabulary.

    Sounds last longer than a frame and follow each other predictably, so masked frames can be learnt from context.
    """
    rng = np.random.default_rng(0)
    formants = np.stack([rng.uniform(low, high, _SOUND_COUNT) for low, high in _FORMANT_RANGES_HZ], 1)
    words = [rng.choice(_SOUND_COUNT, rng.integers(2, 5), replace=False) for _ in range(_WORD_COUNT)]
    for number in range(_FILE_COUNT):
        pitch = rng.choice([110, 150, 210])
        seconds = rng.uniform(2, 5)
        sounds: list[NDArray[np.float64]] = []
        while sum(map(len, sounds)) < seconds * SAMPLE_RATE:
            for sound in words[rng.integers(_WORD_COUNT)]:
                is_voiced = sound % 4 != 0
                sounds.append(_make_sound(rng, formants[sound], pitch if is_voiced else None))
        speech = np.concatenate(sounds)
        noise = rng.normal(0, 0.002, len(speech))
        soundfile.write(folder / f"{number:03}.wav", speech + noise, SAMPLE_RATE)


def _make_sound(rng: np.random.Generator, formants: NDArray[np.float64], pitch: float | None) -> NDArray[np.float64]:
    """Return a sawtooth at `pitch` Hz, or noise if there is no pitch, through a resonator at each formant."""
    time = np.arange(int(rng.uniform(0.2, 0.45) * SAMPLE_RATE)) / SAMPLE_RATE
    signal = rng.normal(size=len(time)) if pitch is None else time * pitch % 1 - 0.5
    for frequency in formants:
        signal = lfilter([1.0], [1.0, -1.94 * np.cos(2 * np.pi * frequency / SAMPLE_RATE), 0.97**2], signal)
    seconds_from_edge = np.minimum(time, time[::-1])
    fade = np.minimum(1.0, seconds_from_edge / 0.01)
    sound: NDArray[np.float64] = 0.08 * fade * signal / signal.std()
    return sound
