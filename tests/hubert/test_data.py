"""Folders of audio, their labels, and the batches drawn from them."""

import os
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from isobatch import UsageError
from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio, kmeans, prepare
from isobatch.recipes.hubert.corpus.cache import load_corpus, made_once
from isobatch.recipes.hubert.corpus.datasets import download
from isobatch.recipes.hubert.data import UpdateSampler


def chirp(rate, seconds=2.0):
    time = np.arange(int(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * (200 + 100 * time) * time)


def corpus_of(root, **config):
    return load_corpus(DataConfig(root=str(root), clusters=8, **config))


def names(clips):
    return {clips.name(index) for index in range(len(clips.rows))}


def write_files(folder, count, seconds):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", chirp(8000, seconds + number / 20), 8000)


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
    assert audio.frames_in(audio.seconds_of(tmp_path / name)) == 99
    crop = audio.read(tmp_path / name, 37, 20)
    np.testing.assert_allclose(crop, chirp(16000)[37 * 320 :][: 19 * 320 + 400], atol=2e-3)
    np.testing.assert_allclose(crop, audio.read(tmp_path / name, 0, 99)[37 * 320 :][: len(crop)], atol=1e-6)


def test_features_are_torchaudios_recipes():
    samples = (chirp(16000) + np.random.default_rng(0).normal(0, 0.01, 32000)).astype(np.float32)
    with pytest.warns(UserWarning, match="mel filterbank"):
        mfcc = torchaudio.transforms.MFCC(n_mfcc=13, melkwargs={"n_fft": 400, "hop_length": 160, "center": False})
    found = kmeans.mfcc(samples)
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
    (tmp_path / "empty.flac").touch()
    soundfile.write(tmp_path / "cut.flac", np.random.default_rng(0).normal(0, 0.1, 30000), 16000)
    os.truncate(tmp_path / "cut.flac", 20000)
    corpus = corpus_of(tmp_path, max_seconds=2, seed=1)
    train, validation = names(corpus.train), names(corpus.validation)
    assert (train | validation, train & validation) == (set(good), set())
    assert set(corpus.train.rows["frames"]) == {124, 125}
    assert "5 file(s): broken.wav, cut.flac, empty.flac, gone.wav, short.wav" in caplog.text


def test_labels_are_cached_until_the_audio_changes_and_serve_a_copy_of_it(tmp_path):
    write_files(here := tmp_path / "here", 20, 0.5)
    first = corpus_of(here)
    made_at = (first.folder / "index.json").stat().st_mtime_ns
    copy = corpus_of(shutil.copytree(here, tmp_path / "there", copy_function=shutil.copy))
    assert (copy.folder / "index.json").stat().st_mtime_ns == made_at and copy.train.roots[0] == tmp_path / "there"
    assert corpus_of(here, cache=str(tmp_path / "cache")).fingerprint == first.fingerprint
    assert names(corpus_of(here, seed=1).validation) != names(first.validation)
    soundfile.write(here / "0.wav", chirp(8000, 0.5)[::-1], 8000)
    assert corpus_of(here).fingerprint != first.fingerprint


def test_interrupted_preparation_goes_on_where_it_stopped_whatever_the_threads(tmp_path, monkeypatch):
    def counted(samples):
        calls.append(1)
        if len(calls) in (9, 40):
            raise KeyboardInterrupt
        return mfcc(samples)

    write_files(tmp_path / "audio", 24, 1)
    monkeypatch.setattr(prepare, "_SHARD_FRAMES", 100)
    monkeypatch.setattr(kmeans, "_POOL", 500)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        undisturbed = corpus_of(tmp_path / "audio", cache=str(tmp_path / "one"))
    finally:
        torch.set_num_threads(threads)
    calls, mfcc = [], kmeans.mfcc
    monkeypatch.setattr(kmeans, "mfcc", counted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            corpus_of(tmp_path / "audio", cache=str(tmp_path / "two"))
    resumed = corpus_of(tmp_path / "audio", cache=str(tmp_path / "two"))
    assert resumed.fingerprint == undisturbed.fingerprint and 22 + 24 < len(calls) <= 22 + 24 + 4
    assert isinstance(resumed.train.labels(0), np.memmap)
    distances = np.linalg.norm(
        mfcc(resumed.train.samples(3))[:, None] - np.load(resumed.folder / "centres.npy"), axis=2
    )
    assert resumed.train.labels(3).tolist() == distances.argmin(1).tolist()


def test_clusters_fitted_in_pools_are_as_good_as_a_fit_to_everything(tmp_path, monkeypatch):
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(0)
    means = rng.normal(size=(10, 20)) * 2
    shards = [means[rng.integers(10, size=60)] + rng.normal(size=(60, 20)) for _ in range(100)]
    for number, rows in enumerate(shards):
        np.save(tmp_path / f"{number}.npy", rows)
    monkeypatch.setattr(kmeans, "_POOL", 200)
    rows, files = np.concatenate(shards), [tmp_path / f"{number}.npy" for number in range(100)]

    def excess(centres):
        return (
            np.square(rows - centres[kmeans.nearest(rows, centres)]).sum()
            / KMeans(10, n_init=5, random_state=0).fit(rows).inertia_
            - 1
        )

    assert excess(kmeans.fit_centroids(files, 10, 0)) < 0.005 < excess(kmeans.fit_centroids(files[:3], 10, 0))


def test_librispeech_is_unpacked_by_torchaudio_and_its_test_sets_are_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # so that nothing leaves this machine
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr("urllib.request._opener", None)
    root, parts = tmp_path / "root", ["train-clean-100", "dev-clean"]
    with pytest.raises(UsageError, match=r"Cannot fetch train-clean-100 .*put train-clean-100\.tar\.gz"):
        download(root, parts)
    for part in parts:
        write_files(tmp_path / part, 3, 1)
        with tarfile.open(root / ".download" / f"{part}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / part, f"LibriSpeech/{part}/19/198")
    for _ in range(2):
        download(root, parts)
    corpus = corpus_of(root)
    assert names(corpus.train) | names(corpus.validation) == {f"train-clean-100/19/198/{n}.wav" for n in range(3)}
    assert (root / "dev-clean" / "19").is_dir() and not list(root.rglob("*.tar.gz"))


def test_of_two_makers_one_works_and_a_failure_shows_nothing(tmp_path):
    def failing(folder):
        raise OSError(28, "No space left on device")

    def make(folder):
        made.append(folder)
        (folder / "whole").touch()

    def ask(_):
        together.wait()
        return [path.name for path in made_once(tmp_path / "x", make, "x").iterdir()]

    made, together = [], threading.Barrier(4)
    with pytest.raises(UsageError, match="No space left"):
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
    lengths = np.random.default_rng(0).integers(20, 1200, 100)
    updates = int(8 * np.minimum(lengths, 780).sum() / 50 / seconds) + 1
    batches = list(UpdateSampler(lengths, 780, seconds, updates, seed=0))
    assert {sum(example.frames for example in batch) for batch in batches} == {seconds * 50}
    examples = [example for batch in batches for example in batch]
    assert all(0 < example.frames <= min(780, lengths[example.clip] - example.start) for example in examples)
    assert len({example.clip for example in examples}) >= 98 and max(e.start + e.frames for e in examples) > 1000
    assert UpdateSampler(lengths, 780, seconds, updates, seed=0).batch(updates - 1) == batches[-1]
    assert UpdateSampler(lengths, 780, seconds, updates, seed=1).batch(0) != batches[0]


def test_at_the_papers_scale_a_batch_is_a_seek_and_has_little_padding():
    lengths = np.random.default_rng(0).triangular(100, 750, 860, 280_000).astype(int)
    sampler = UpdateSampler(lengths, 780, 2800, 250_000, seed=0)
    batches = [[example.frames for example in sampler[update]] for update in range(249_900, 250_000)]
    assert sum(len(batch) * max(batch) for batch in batches) < 1.03 * 100 * 2800 * 50


def test_a_batch_holds_the_labels_of_its_own_crops():
    _, data = build({"notional_batch": 3, "max_updates": 5, "data": {"clusters": 50}})
    centres = np.load(data.corpus.folder / "centres.npy")
    for batch in data.train_dataloader():
        frames = int(batch.frames[0])
        found = kmeans.nearest(kmeans.mfcc(batch.waveforms[0, : audio.samples_in(frames)].numpy()), centres)
        labels = batch.labels[0, :frames].numpy()
        assert np.mean(found == labels) > 0.95 > np.mean(found[1:] == labels[:-1])  # differences reach past a crop


def test_loader_workers_give_the_same_batches():
    def batches(workers):
        _, data = build({"notional_batch": 20, "max_updates": 3, "data": {"clusters": 50, "workers": workers}})
        return [list(batch) for batch in data.train_dataloader()]

    torch.testing.assert_close(batches(2), batches(0), rtol=0, atol=0)
