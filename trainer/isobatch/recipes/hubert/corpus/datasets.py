"""Fetching LibriSpeech through torchaudio.

A small speech-like corpus: buzzes and hisses through formants, in words from a fixed vocabulary.

Sounds last longer than a frame and follow each other predictably, so masked frames can be learnt from context.
"""

import logging
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import torchaudio
from numpy.typing import NDArray
from scipy.signal import lfilter

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus.audio import SAMPLE_RATE
from isobatch.recipes.hubert.corpus.manifests import LIBRISPEECH_TESTING, LIBRISPEECH_TRAINING

log = logging.getLogger("isobatch")

_PARTS = {part: (part,) for part in (*LIBRISPEECH_TRAINING, *LIBRISPEECH_TESTING)} | {"train-960": LIBRISPEECH_TRAINING}
FILES = 120
_SOUNDS = 12
_WORDS = 8


def download(root: Path, wanted: Sequence[str]) -> None:
    """Each part appears in `root` whole or not at all. torchaudio would take a half-unpacked one for done."""
    if unknown := [part for part in wanted if part not in _PARTS]:
        raise UsageError(f"LibriSpeech has no part {unknown[0]!r}. Use one of: {', '.join(_PARTS)}.")
    work = root / ".download"
    for part in (part for name in wanted for part in _PARTS[name]):
        if (root / part).is_dir() or (root / "LibriSpeech" / part).is_dir():
            continue
        log.info("Fetching LibriSpeech's %s into %s.", part, root)
        try:
            shutil.rmtree(work / "LibriSpeech", ignore_errors=True)
            work.mkdir(parents=True, exist_ok=True)
            torchaudio.datasets.LIBRISPEECH(work, part, download=True)
            (work / "LibriSpeech" / part).rename(root / part)
        except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
            raise UsageError(
                f"Cannot fetch {part} ({error}). Try again, or put {part}.tar.gz "
                f"from https://www.openslr.org/12 in {work}."
            ) from None
        (work / f"{part}.tar.gz").unlink()
    shutil.rmtree(work / "LibriSpeech", ignore_errors=True)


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
