"""Tests the clustering of features."""

import numpy as np
import pytest
import torch

from isobatch import UsageError
from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.corpus import kmeans
from support.hubert import load_manifest
from support.stock_hubert import stock_model
from support.training import ours


def test_clusters_fitted_in_chunks_are_as_good_as_a_fit_to_everything(tmp_path, monkeypatch):
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(0)
    means = rng.normal(size=(10, 20)) * 2
    shards = [means[rng.integers(10, size=60)] + rng.normal(size=(60, 20)) for _ in range(100)]
    for number, rows in enumerate(shards):
        np.save(tmp_path / f"{number}.npy", rows)
    monkeypatch.setattr(kmeans, "_CHUNK_FRAMES", 200)
    rows = np.concatenate(shards)
    files = [tmp_path / f"{number}.npy" for number in range(100)]

    def excess(centroids):
        inertia = np.square(rows - centroids[kmeans.nearest_centroids(rows, centroids)]).sum()
        return inertia / KMeans(10, n_init=5, random_state=0).fit(rows).inertia_ - 1

    assert excess(kmeans.fit_centroids(files, 10, 0)) < 0.005 < excess(kmeans.fit_centroids(files[:3], 10, 0))


def test_second_iteration_labels_are_clusters_of_the_chosen_layer(write_manifests, tmp_path):
    module, data = build({"notional_batch": 4, "max_updates": 2, "model": {"layers": 3}, "data": {"clusters": 50}})
    trainer = ours(max_steps=2, max_micro_batch=4, limit_val_batches=0)
    teacher = str(tmp_path / "first.ckpt")
    trainer.fit(module, data)
    trainer.save_checkpoint(teacher)
    corpus = load_manifest(write_manifests(), teacher=teacher, teacher_layer=2, clusters=20)
    samples = torch.tensor(corpus.train.samples(1))[None]
    centroids = torch.tensor(np.load(corpus.folder / "centres.npy"))
    stock = stock_model(module.config.model, 50).eval()
    stock.load_state_dict(module.model.state_dict())
    layers, _ = stock.wav2vec2.extract_features(samples)
    agree = [
        torch.cdist(x[0].double(), centroids).argmin(1).tolist() == corpus.train.labels(1).tolist() for x in layers
    ]
    assert agree == [False, True, False]
    with pytest.raises(UsageError, match="has 3 layers"):
        load_manifest(write_manifests(), teacher=teacher, teacher_layer=6)
    with pytest.raises(UsageError, match="not a file of tensors"):
        load_manifest(write_manifests(), teacher=f"{write_manifests()}/train.km")
