"""Defines the fixture that writes audio with its manifests and label files."""

import numpy as np
import pytest
import soundfile

from support.hubert import LAYOUTS, SAMPLES, fake_labels


@pytest.fixture
def write_manifests(tmp_path):
    """Return a function that writes the files and returns the manifests' folder. `change` edits each file's text."""

    def write(layout="fairseq", rate=100, change=lambda text: text, encoding="utf-8"):
        (tmp_path / "é audio").mkdir(exist_ok=True)
        for split, lengths in SAMPLES.items():
            for samples in lengths:
                noise = np.random.default_rng(samples).normal(0, 0.1, samples)
                soundfile.write(tmp_path / "é audio" / f"{samples}.flac", noise, 16000)
            rows = f"{tmp_path / 'é audio'}\n" + "".join(f"{samples}.flac\t{samples}\n" for samples in lengths)
            labels = "".join(" ".join(map(str, fake_labels(samples, rate))) + "\n" for samples in lengths)
            for name, text in zip(LAYOUTS[layout], (rows, labels), strict=True):
                path = tmp_path / "lists" / name.format(split)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(change(text).encode(encoding))
        return str(tmp_path / "lists")

    return write
