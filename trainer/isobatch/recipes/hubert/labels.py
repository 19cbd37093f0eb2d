"""First-iteration labels: k-means clusters of MFCC frames.

All arithmetic is in float64 on one thread, so that machines which round differently still agree on the labels.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torchaudio
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from isobatch.errors import UsageError
from isobatch.recipes.hubert import audio
from isobatch.recipes.hubert.audio import Clip
from isobatch.recipes.progress import progress

_FITTED_FRAMES = 200_000
"""About an hour of audio: ample for a few hundred clusters, and a bound on time and memory."""


def features(samples: NDArray[np.float32]) -> NDArray[np.float64]:
    """13 MFCCs with their first and second differences, one row per model frame."""
    cepstra = _mfcc()(torch.from_numpy(samples).double())
    deltas = torchaudio.functional.compute_deltas(cepstra)
    stacked = torch.cat([cepstra, deltas, torchaudio.functional.compute_deltas(deltas)])
    return stacked.T[::2].contiguous().numpy()


def fit_centres(root: Path, clips: Sequence[Clip], clusters: int, seed: int) -> NDArray[np.float64]:
    from sklearn.cluster import MiniBatchKMeans  # slow to import, and needed once per corpus

    shuffled = [clips[index] for index in np.random.default_rng(seed).permutation(len(clips))]
    enough = np.searchsorted(np.cumsum([clip.frames for clip in shuffled]), _FITTED_FRAMES) + 1
    found = [_features_of(root, clip) for clip in progress(shuffled[:enough], "Computing MFCC features")]
    frames = np.concatenate([np.empty((0, 39)), *(rows for rows in found if rows is not None)])
    if len(frames) < clusters:
        raise UsageError(
            f"The training audio has {len(frames)} frames, too few for {clusters} clusters. "
            "Add audio, or lower data.clusters."
        )
    model = MiniBatchKMeans(
        clusters, batch_size=10_000, n_init=3, max_no_improvement=20, reassignment_ratio=0, random_state=seed
    )
    with threadpool_limits(1):
        centres: NDArray[np.float64] = model.fit(frames).cluster_centers_
    return centres


def label(root: Path, clip: Clip, centres: NDArray[np.float64]) -> NDArray[np.int16] | None:
    """Each frame's nearest centre; None if the clip cannot be read."""
    rows = _features_of(root, clip)
    if rows is None:
        return None
    return torch.cdist(torch.from_numpy(rows), torch.from_numpy(centres)).argmin(1).to(torch.int16).numpy()


def _features_of(root: Path, clip: Clip) -> NDArray[np.float64] | None:
    try:
        return features(audio.read(root, clip))
    except soundfile.SoundFileError:
        return None


@cache
def _mfcc() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At least one mel filterbank")  # true of torchaudio's own recipe too
        window = {"n_fft": audio.WINDOW, "hop_length": audio.HOP // 2, "center": False}
        return torchaudio.transforms.MFCC(audio.SAMPLE_RATE, n_mfcc=13, melkwargs=window).double()
