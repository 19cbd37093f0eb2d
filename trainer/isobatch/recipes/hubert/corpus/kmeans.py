"""What frames are clustered by: MFCCs in the first iteration, and a layer of a trained model in the second.

k-means over features on disk, holding ten minutes of them at a time.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchaudio
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus import audio
from isobatch.recipes.hubert.network.weights import load_encoder
from isobatch.recipes.progress import progress

Features = Callable[[NDArray[np.float32]], NDArray[Any]]
"""From samples to one row per model frame. Several threads call it."""
_POOL, _BATCH, _PASSES = 30_000, 10_000, 2


def mfcc(samples: NDArray[np.float32]) -> NDArray[np.float64]:
    """13, with their first and second differences. In float64, so that machines agree on the labels."""
    cepstra = _transform()(torch.from_numpy(samples).double())
    deltas = torchaudio.functional.compute_deltas(cepstra)
    stacked = torch.cat([cepstra, deltas, torchaudio.functional.compute_deltas(deltas)])
    return stacked.T[::2].contiguous().numpy()


def first_iteration() -> Features:
    _transform()  # before any thread, since the warning filters are shared
    return mfcc


def of_teacher(checkpoint: Path, layer: int | None) -> Features:
    """The output of a layer, counted from 1; by default the middle one, which for Base is the paper's sixth."""
    encoder, _ = load_encoder(checkpoint)
    count = len(encoder.encoder.transformer.layers)
    if (layer or 0) > count:
        raise UsageError(f"data.teacher_layer is {layer}, but {checkpoint} has {count} layers. Lower it.")
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    encoder.to(device)

    @torch.inference_mode()
    def features(samples: NDArray[np.float32]) -> NDArray[Any]:
        outputs, _ = encoder.extract_features(
            torch.from_numpy(samples)[None].to(device), None, layer or (count + 1) // 2
        )
        rows: NDArray[Any] = outputs[-1][0].cpu().numpy()
        return rows

    return features


@cache
def _transform() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At least one mel filterbank")  # true of torchaudio's own recipe too
        window = {"n_fft": audio.WINDOW, "hop_length": audio.HOP // 2, "center": False}
        return torchaudio.transforms.MFCC(audio.SAMPLE_RATE, n_mfcc=13, melkwargs=window).double()


def fit_centroids(shards: Sequence[Path], clusters: int, seed: int) -> NDArray[np.float64]:
    """To convergence on the first pool, then in passes over all. On one thread, so that the cores do not matter."""
    from sklearn.cluster import MiniBatchKMeans  # slow to import, and needed once per corpus

    size, rng = max(_POOL, 20 * clusters), np.random.default_rng(seed)
    first = next(_pools(iter(shards), size), np.empty(0))
    if len(first) < clusters:
        raise UsageError(
            f"The audio to fit has {len(first)} frames, too few for {clusters} clusters. "
            "Add audio, raise data.fit_hours, or lower data.clusters."
        )
    options = {"batch_size": _BATCH, "reassignment_ratio": 0, "random_state": seed, "compute_labels": False}
    with threadpool_limits(1):
        model = MiniBatchKMeans(clusters, n_init=3, max_no_improvement=20, **options).fit(first)
        if len(first) >= size:
            model = MiniBatchKMeans(clusters, init=model.cluster_centers_, n_init=1, **options)
            for pool in _pools(progress([*shards] * _PASSES, "Fitting clusters"), size):
                for batch in np.array_split(rng.permutation(len(pool)), max(1, len(pool) // max(_BATCH, clusters))):
                    model.partial_fit(pool[batch])
    centres: NDArray[np.float64] = model.cluster_centers_.astype(np.float64)
    return centres


def nearest(rows: NDArray[Any], centres: NDArray[np.float64]) -> NDArray[np.int16]:
    return torch.cdist(torch.from_numpy(rows).double(), torch.from_numpy(centres)).argmin(1).numpy().astype("<i2")


def _pools(shards: Iterator[Path], size: int) -> Iterator[NDArray[Any]]:
    held: list[NDArray[Any]] = []
    for shard in shards:
        if len(rows := np.load(shard)):
            held.append(rows)
        if sum(map(len, held)) >= size:
            pool, held = np.concatenate(held), []
            yield pool
    yield from [np.concatenate(held)] if held else []
