"""Compares the MFCCs, and the labels that they give, with torchaudio's."""

import numpy as np
import pytest
import torch
import torchaudio

from isobatch.recipes.hubert.corpus import prepare
from isobatch.recipes.hubert.corpus.mfcc import mfcc
from support.hubert import chirp, load_folder, write_files

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filterbank")

NOISE = np.random.default_rng(0).normal(0, 0.01, 32000)
SIGNALS = {
    "noisy": chirp(16000) + NOISE,
    "partly silent": np.concatenate([chirp(16000, 1), np.zeros(4000)]),
    "quiet": NOISE * 1e-4,
    "five frames": NOISE[:1680],
}


def stock_features(samples, **options):
    """Return the features of torchaudio's HuBERT recipe in float64, at the model's frame rate."""
    window = {"n_fft": 400, "hop_length": 160, "center": False, **options}
    cepstra = torchaudio.transforms.MFCC(n_mfcc=13, melkwargs=window).double()(torch.from_numpy(samples).double())
    deltas = torchaudio.functional.compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, torchaudio.functional.compute_deltas(deltas)]).T[::2].contiguous().numpy()


@pytest.mark.parametrize("name", SIGNALS)
def test_the_features_are_those_of_torchaudios_recipe(name):
    samples = SIGNALS[name].astype(np.float32)
    np.testing.assert_allclose(mfcc(samples), stock_features(samples), atol=1e-9, rtol=0)
    assert np.abs(mfcc(samples) - stock_features(samples, window_fn=torch.hamming_window)).max() > 0.1


def test_the_labels_are_those_that_torchaudios_features_give(tmp_path, monkeypatch):
    write_files(tmp_path / "audio", 6, 1)

    def fingerprint(cache, features):
        monkeypatch.setattr(prepare, "mfcc", features)
        return load_folder(tmp_path / "audio", cache=str(tmp_path / cache)).fingerprint

    ours = fingerprint("ours", mfcc)
    assert ours == fingerprint("stock", stock_features)
    assert ours != fingerprint("other", lambda samples: stock_features(samples, n_mels=40))
