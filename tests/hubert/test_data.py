"""Folders of audio, their labels, and the batches drawn from them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from isobatch import UsageError
from isobatch.recipes.hubert import audio, labels
from isobatch.recipes.hubert.audio import Clip
from isobatch.recipes.hubert.cache import made_once
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import Labelled, load_corpus
from isobatch.recipes.hubert.sampler import UpdateSampler


def chirp(rate, seconds=2.0):
    time = np.arange(int(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * (200 + 100 * time) * time)


def corpus_of(root, **config):
    return load_corpus(DataConfig(root=str(root), clusters=8, **config))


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
    assert audio.clips_of(tmp_path, name, 1000) == [Clip(name, 0, 99)]
    crop = audio.read(tmp_path, Clip(name, 37, 20))
    np.testing.assert_allclose(crop, chirp(16000)[37 * 320 :][: 19 * 320 + 400], atol=2e-3)
    np.testing.assert_allclose(crop, audio.read(tmp_path, Clip(name, 0, 99))[37 * 320 :][: len(crop)], atol=1e-6)


def test_features_are_torchaudios_recipes():
    samples = (chirp(16000) + np.random.default_rng(0).normal(0, 0.01, 32000)).astype(np.float32)
    with pytest.warns(UserWarning, match="mel filterbank"):
        mfcc = torchaudio.transforms.MFCC(n_mfcc=13, melkwargs={"n_fft": 400, "hop_length": 160, "center": False})
    found = labels.features(samples)
    assert found.shape == (99, 39)
    np.testing.assert_allclose(found[:, :13], mfcc(torch.from_numpy(samples)).T[::2], atol=1e-2)


def test_an_untidy_folder_is_read_and_what_is_skipped_is_named(tmp_path, caplog):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder" / "loop").symlink_to(tmp_path)
    good = ["a.wav", "sub folder/é [x].flac", os.fsdecode(b"latin-\xe9.wav")]
    for name in good:
        soundfile.write(os.fsencode(tmp_path / name), chirp(16000, 5), 16000)
    soundfile.write(tmp_path / "short.wav", chirp(16000, 0.05), 16000)
    (tmp_path / "broken.wav").write_text("not audio")
    (tmp_path / "._a.wav").write_text("a Mac's resource fork")
    (tmp_path / "gone.wav").symlink_to(tmp_path / "nowhere")
    corpus = corpus_of(tmp_path, max_seconds=2)
    train, validation = ({item.clip.file for item in part} for part in (corpus.train, corpus.validation))
    assert (train | validation, train & validation) == (set(good), set())
    assert {item.clip.frames for item in corpus.train} == {83}
    assert "3 file(s): broken.wav, gone.wav, short.wav" in caplog.text


def test_labels_are_cached_until_the_audio_changes_and_the_split_follows_the_seed(tmp_path):
    for number in range(20):
        soundfile.write(tmp_path / f"{number}.wav", chirp(8000, 0.5 + number / 20), 8000)
    first = corpus_of(tmp_path)
    made_at = (first.folder / "index.json").stat().st_mtime_ns
    assert (corpus_of(tmp_path).folder / "index.json").stat().st_mtime_ns == made_at
    elsewhere = corpus_of(tmp_path, cache=str(tmp_path / ".cache"))
    assert (elsewhere.validation, elsewhere.labels.tolist()) == (first.validation, first.labels.tolist())
    assert corpus_of(tmp_path, seed=1).validation != first.validation
    soundfile.write(tmp_path / "0.wav", chirp(8000, 3), 8000)
    assert corpus_of(tmp_path).folder != first.folder


def test_of_two_makers_one_works_and_a_failure_leaves_nothing(tmp_path):
    def failing(folder):
        (folder / "half").touch()
        raise OSError

    def make(folder):
        made.append(folder)
        (folder / "whole").touch()

    def ask(_):
        together.wait()
        return [path.name for path in made_once(tmp_path / "x", make, "x").iterdir()]

    made, together = [], threading.Barrier(4)
    with pytest.raises(OSError):
        made_once(tmp_path / "x", failing, "x")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [["whole"]] * 4
    assert len(made) == 1


def test_unusable_folders_say_what_to_do(tmp_path):
    with pytest.raises(UsageError, match="is not a folder"):
        corpus_of(tmp_path / "missing")
    with pytest.raises(UsageError, match=r"no \.wav or \.flac"):
        corpus_of(tmp_path)
    soundfile.write(tmp_path / "only.wav", chirp(16000), 16000)
    with pytest.raises(UsageError, match="Add audio"):
        corpus_of(tmp_path)


@pytest.mark.parametrize("seconds", [1, 7.5, 96, 2800])
def test_each_batch_holds_the_notional_batch_and_follows_from_its_number(seconds):
    lengths = np.random.default_rng(0).integers(20, 780, 100).tolist()
    clips = [Labelled(Clip(str(number), 0, frames), 1000 * number) for number, frames in enumerate(lengths)]
    updates = int(8 * sum(lengths) / 50 / seconds) + 1
    batches = list(UpdateSampler(clips, seconds, updates, seed=0))
    assert {sum(example.source.clip.frames for example in batch) for batch in batches} == {seconds * 50}
    for source in (example.source for batch in batches for example in batch):
        assert 0 < source.clip.frames <= lengths[int(source.clip.file)] - source.clip.start
        assert source.offset == 1000 * int(source.clip.file) + source.clip.start
    assert len({example.source.clip.file for batch in batches for example in batch}) >= 98
    assert UpdateSampler(clips, seconds, updates, seed=0).batch(updates - 1) == batches[-1]
    assert UpdateSampler(clips, seconds, updates, seed=1).batch(0) != batches[0]
