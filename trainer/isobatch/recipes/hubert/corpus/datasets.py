"""Supplies audio to a user who has none: LibriSpeech through torchaudio, or a small synthetic corpus."""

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

_PARTS_BY_NAME = {part: (part,) for part in (*LIBRISPEECH_TRAINING, *LIBRISPEECH_TESTING)} | {
    "train-960": LIBRISPEECH_TRAINING
}

_FILE_COUNT = 120
_SOUND_COUNT = 12
_WORD_COUNT = 8
_FORMANT_RANGES_HZ = ((250, 900), (900, 2400), (2400, 3800))


def download_librispeech(root: Path, names: Sequence[str]) -> None:
    """Fetch the named parts that `root` lacks.

    Each part appears there whole or not at all, because torchaudio would take a half-unpacked one for done.
    """
    parts: list[str] = []
    for name in names:
        if name not in _PARTS_BY_NAME:
            raise UsageError(f"LibriSpeech has no part {name!r}. Use one of: {', '.join(_PARTS_BY_NAME)}.")
        parts += _PARTS_BY_NAME[name]
    work_dir = root / ".download"
    unpacked_dir = work_dir / "LibriSpeech"
    for part in parts:
        if (root / part).is_dir() or (root / "LibriSpeech" / part).is_dir():
            continue
        log.info("Fetching LibriSpeech's %s into %s.", part, root)
        try:
            shutil.rmtree(unpacked_dir, ignore_errors=True)
            work_dir.mkdir(parents=True, exist_ok=True)
            torchaudio.datasets.LIBRISPEECH(work_dir, part, download=True)
            (unpacked_dir / part).rename(root / part)
        except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
            raise UsageError(
                f"Cannot fetch {part} ({error}). Try again, or put {part}.tar.gz "
                f"from https://www.openslr.org/12 in {work_dir}."
            ) from None
        (work_dir / f"{part}.tar.gz").unlink()
    shutil.rmtree(unpacked_dir, ignore_errors=True)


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
