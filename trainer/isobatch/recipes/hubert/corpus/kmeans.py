"""Clusters the frames' features into labels with k-means.

The features are MFCCs in HuBERT's first iteration, and a layer of a trained model, the teacher, in the second.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from isobatch.errors import UsageError
from isobatch.recipes.hubert.network.teacher import layer_output
from isobatch.recipes.hubert.network.weights import load_encoder
from isobatch.recipes.progress import with_progress

FeatureFunction = Callable[[NDArray[np.float32]], NDArray[Any]]
"""Turns samples into a row of features for each of the model's frames. Several threads call it at once."""

_CHUNK_FRAMES = 30_000
"""The frames whose features k-means holds in memory at a time, which is ten minutes of audio."""
_MINI_BATCH_FRAMES = 10_000
_PASSES = 2


def teacher_function(checkpoint: Path, layer: int | None) -> FeatureFunction:
    """Return a function that gives the output of one of the teacher's layers, on a GPU if there is one.

    Layers count from 1. The default is the middle one, which for Base is the paper's sixth.
    """
    encoder, _ = load_encoder(checkpoint)
    layer_count = len(encoder.encoder.transformer.layers)
    chosen_layer = layer or (layer_count + 1) // 2
    if chosen_layer > layer_count:
        raise UsageError(f"data.teacher_layer is {layer}, but {checkpoint} has {layer_count} layers. Lower it.")
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    encoder.to(device)

    @torch.inference_mode()
    def compute_features(samples: NDArray[np.float32]) -> NDArray[Any]:
        output = layer_output(encoder, torch.from_numpy(samples).to(device), chosen_layer)
        features: NDArray[Any] = output.cpu().numpy()
        return features

    return compute_features


def fit_centroids(feature_files: Sequence[Path], clusters: int, seed: int) -> NDArray[np.float64]:
    """Return the centroids of features that are on disk.

    k-means runs to convergence on the first chunk, and then makes passes over all of them. It uses one thread, so that
    the result does not depend on the number of cores.
    """
    from sklearn.cluster import MiniBatchKMeans  # This is slow to import, and is needed once per corpus.

    chunk_frames = max(_CHUNK_FRAMES, 20 * clusters)
    first_chunk = next(_load_chunks(feature_files, chunk_frames), np.empty(0))
    if len(first_chunk) < clusters:
        raise UsageError(
            f"The audio to fit has {len(first_chunk)} frames, too few for {clusters} clusters. "
            "Add audio, raise data.fit_hours, or lower data.clusters."
        )
    rng = np.random.default_rng(seed)
    options = {"batch_size": _MINI_BATCH_FRAMES, "reassignment_ratio": 0, "random_state": seed, "compute_labels": False}
    with threadpool_limits(1):
        model = MiniBatchKMeans(clusters, n_init=3, max_no_improvement=20, **options).fit(first_chunk)
        if len(first_chunk) >= chunk_frames:
            model = MiniBatchKMeans(clusters, init=model.cluster_centers_, n_init=1, **options)
            files = with_progress([*feature_files] * _PASSES, "Fitting clusters")
            for chunk in _load_chunks(files, chunk_frames):
                mini_batch_count = max(1, len(chunk) // max(_MINI_BATCH_FRAMES, clusters))
                for indices in np.array_split(rng.permutation(len(chunk)), mini_batch_count):
                    model.partial_fit(chunk[indices])
    centroids: NDArray[np.float64] = model.cluster_centers_.astype(np.float64)
    return centroids


def nearest_centroids(features: NDArray[Any], centroids: NDArray[np.float64]) -> NDArray[np.int16]:
    """Return the index of the centroid that is nearest to each row of features."""
    distances = torch.cdist(torch.from_numpy(features).double(), torch.from_numpy(centroids))
    return distances.argmin(1).numpy().astype("<i2")


def _load_chunks(files: Iterable[Path], min_frames: int) -> Iterator[NDArray[Any]]:
    """Yield the files' features, joined into arrays of at least `min_frames` rows. The last may have fewer."""
    loaded: list[NDArray[Any]] = []
    for file in files:
        features = np.load(file)
        if len(features):
            loaded.append(features)
        if sum(map(len, loaded)) >= min_frames:
            chunk = np.concatenate(loaded)
            loaded = []
            yield chunk
    if loaded:
        yield np.concatenate(loaded)
