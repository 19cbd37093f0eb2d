"""k-means over features on disk, holding ten minutes of them at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from isobatch.errors import UsageError
from isobatch.recipes.progress import progress

_POOL, _BATCH, _PASSES = 30_000, 10_000, 2


def fit(shards: Sequence[Path], clusters: int, seed: int) -> NDArray[np.float64]:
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
