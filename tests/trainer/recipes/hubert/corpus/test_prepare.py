"""Tests preparing a folder of audio."""

import os

import numpy as np
import pytest
import soundfile
import torch

from isobatch import UsageError
from isobatch.recipes.hubert.corpus import kmeans, prepare
from isobatch.recipes.hubert.corpus.mfcc import mfcc
from support.hubert import (
    chirp,
    clip_names,
    load_folder,
    write_files,
)


def test_a_messy_folder_is_read_and_what_is_skipped_is_named(tmp_path, caplog):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder" / "loop").symlink_to(tmp_path)
    good = ["a.wav", "sub folder/é [x].flac", os.fsdecode(b"latin-\xe9.wav")]
    for name in good:
        soundfile.write(os.fsencode(tmp_path / name), chirp(16000, 5), 16000)
    soundfile.write(tmp_path / "short.wav", chirp(16000, 0.05), 16000)
    (tmp_path / "broken.wav").write_text("not audio")
    (tmp_path / "._a.wav").write_text("a Mac's resource fork")
    (tmp_path / "gone.wav").symlink_to(tmp_path / "nowhere")
    (tmp_path / "empty.flac").touch()
    soundfile.write(tmp_path / "cut.flac", np.random.default_rng(0).normal(0, 0.1, 30000), 16000)
    os.truncate(tmp_path / "cut.flac", 20000)
    corpus = load_folder(tmp_path, max_seconds=2, seed=1)
    train = clip_names(corpus.train)
    validation = clip_names(corpus.validation)
    assert (train | validation, train & validation) == (set(good), set())
    assert set(corpus.train.rows["frames"]) == {124, 125}
    assert "5 file(s): broken.wav, cut.flac, empty.flac, gone.wav, short.wav" in caplog.text


def test_interrupted_preparation_goes_on_where_it_stopped_whatever_the_threads(tmp_path, monkeypatch):
    def counted(samples):
        calls.append(1)
        if len(calls) in (9, 40):
            raise KeyboardInterrupt
        return mfcc(samples)

    write_files(tmp_path / "audio", 24, 1)
    monkeypatch.setattr(prepare, "_SHARD_FRAMES", 100)
    monkeypatch.setattr(kmeans, "_CHUNK_FRAMES", 500)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        undisturbed = load_folder(tmp_path / "audio", cache=str(tmp_path / "one"))
    finally:
        torch.set_num_threads(threads)
    calls = []
    monkeypatch.setattr(prepare, "mfcc", counted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            load_folder(tmp_path / "audio", cache=str(tmp_path / "two"))
    resumed = load_folder(tmp_path / "audio", cache=str(tmp_path / "two"))
    assert resumed.fingerprint == undisturbed.fingerprint and 22 + 24 < len(calls) <= 22 + 24 + 4
    assert isinstance(resumed.train.labels(0), np.memmap)
    distances = np.linalg.norm(
        mfcc(resumed.train.samples(3))[:, None] - np.load(resumed.folder / "centres.npy"), axis=2
    )
    assert resumed.train.labels(3).tolist() == distances.argmin(1).tolist()


def test_unusable_folders_say_what_to_do(tmp_path):
    with pytest.raises(UsageError, match="is not a folder"):
        load_folder(tmp_path / "missing")
    with pytest.raises(UsageError, match=r"no \.wav or \.flac"):
        load_folder(tmp_path)
    soundfile.write(tmp_path / "only.wav", chirp(16000), 16000)
    with pytest.raises(UsageError, match="Add audio"):
        load_folder(tmp_path)
