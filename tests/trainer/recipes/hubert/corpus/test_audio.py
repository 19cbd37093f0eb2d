"""Tests reading audio files."""

import numpy as np
import pytest
import soundfile

from isobatch.recipes.hubert.corpus import audio
from support.hubert import chirp


@pytest.mark.parametrize(
    ("rate", "channels", "name", "subtype"),
    [
        (16000, 1, "a.wav", "FLOAT"),
        (8000, 1, "a.WAV", "PCM_16"),
        (44100, 2, "a.flac", "PCM_24"),
        (22051, 6, "a.wav", "PCM_32"),
    ],
)
def test_any_rate_and_channel_count_reads_as_16_khz_mono(tmp_path, rate, channels, name, subtype):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, chirp(rate)[:, None] * gains, rate, subtype)
    assert audio.frames_in(audio.duration(tmp_path / name)) == 99
    crop = audio.read(tmp_path / name, 37, 20)
    np.testing.assert_allclose(crop, chirp(16000)[37 * 320 :][: 19 * 320 + 400], atol=2e-3)
    np.testing.assert_allclose(crop, audio.read(tmp_path / name, 0, 99)[37 * 320 :][: len(crop)], atol=1e-6)
