"""Makes audio, labels and models for the tests of the hubert recipe."""

import numpy as np
import soundfile

from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus.cache import load_corpus

SAMPLES = {"train": [16000, 24123, 8400, 20000], "valid": [12000]}
"""The length of each file that the `write_manifests` fixture writes, which is also its name."""
LAYOUTS = {"fairseq": ("{}.tsv", "{}.km"), "torchaudio": ("tsv/librispeech_{}.tsv", "label/label_{}.pt")}
"""Where each library puts a split's manifest and its labels."""


def chirp(rate, seconds=2.0):
    time = np.arange(int(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * (200 + 100 * time) * time)


def write_files(folder, count, seconds):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", chirp(8000, seconds + number / 20), 8000)


def load_folder(root, **config):
    return load_corpus(DataConfig(root=str(root), clusters=8, **config))


def load_manifest(manifest, **config):
    return load_corpus(DataConfig(manifest=manifest, **config))


def clip_names(clips):
    return {clips.name(index) for index in range(len(clips.rows))}


def labels_of(clips):
    return [clips.labels(index).tolist() for index in range(len(clips.rows))]


def fake_labels(samples, rate):
    """Return labels at `rate` Hz for a file of that length. They differ from file to file."""
    return [(7 * n + samples) % 500 for n in range((samples - 400) // (16000 // rate) + 1)]


def build_hubert(**config):
    return build({"notional_batch": 16, "lr": 2e-3, "max_updates": 20, "data": {"clusters": 50}, **config})
