"""What frames are clustered by: MFCCs in the first iteration, and a layer of a trained model in the second."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchaudio
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus import audio
from isobatch.recipes.hubert.network.weights import load_encoder

Features = Callable[[NDArray[np.float32]], NDArray[Any]]
"""From samples to one row per model frame. Several threads call it."""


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
