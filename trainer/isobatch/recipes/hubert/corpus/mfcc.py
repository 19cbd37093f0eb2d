"""Computes the mel-frequency cepstral coefficients (MFCCs) that HuBERT's first iteration clusters.

They are those of torchaudio's HuBERT recipe. The window, the filters and the cosines are made in float32, as they are
there, and all the rest is in float64. Rounding those tables differently would move frames that lie between two
clusters, and so change the fingerprint of a sweep's labels.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import correlate1d
from torch import Tensor

from isobatch.recipes.hubert.corpus.audio import HOP, SAMPLE_RATE, WINDOW

_COEFFICIENTS = 13
_MEL_BANDS = 128
_STEPS_PER_FRAME = 2
"""The coefficients and their differences are computed at 100 Hz, which is twice the rate of the model's frames."""
_MIN_POWER = 1e-10
_DYNAMIC_RANGE_DB = 80
"""How far below a clip's loudest band and step any other may be."""
_SLOPE_WEIGHTS = np.array([-2, -1, 0, 1, 2]) / 10
"""The weights that give the slope of the least-squares line through five steps."""


def mfcc(samples: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return each frame's 13 MFCCs, with their first and second differences."""
    steps = torch.from_numpy(samples).double().unfold(0, WINDOW, HOP // _STEPS_PER_FRAME)
    window = torch.hann_window(WINDOW, dtype=torch.float32)
    power = torch.fft.rfft(steps * window).abs().square()
    decibels = 10 * (power @ _mel_filters()).clamp(min=_MIN_POWER).log10()
    decibels = decibels.clamp(min=decibels.max() - _DYNAMIC_RANGE_DB)
    cepstra = (decibels @ _cosine_basis()).numpy()
    first_differences = correlate1d(cepstra, _SLOPE_WEIGHTS, axis=0, mode="nearest")
    second_differences = correlate1d(first_differences, _SLOPE_WEIGHTS, axis=0, mode="nearest")
    features = np.hstack([cepstra, first_differences, second_differences])
    return np.ascontiguousarray(features[::_STEPS_PER_FRAME])


@cache
def _mel_filters() -> Tensor:
    """Return triangular filters that are evenly spaced on HTK's mel scale, as frequencies x bands."""
    top_hz = SAMPLE_RATE / 2
    top_mel = 2595 * math.log10(1 + top_hz / 700)
    corner_mels = torch.linspace(0, top_mel, _MEL_BANDS + 2, dtype=torch.float32)
    corners_hz = 700 * (10 ** (corner_mels / 2595) - 1)
    start, peak, end = corners_hz[:-2], corners_hz[1:-1], corners_hz[2:]
    frequencies = torch.linspace(0, top_hz, WINDOW // 2 + 1, dtype=torch.float32)[:, None]
    rising = (frequencies - start) / (peak - start)
    falling = (end - frequencies) / (end - peak)
    return torch.minimum(rising, falling).clamp(min=0).double()


@cache
def _cosine_basis() -> Tensor:
    """Return the first vectors of the orthonormal discrete cosine transform (DCT-II), as bands x coefficients."""
    band_centres = torch.arange(_MEL_BANDS, dtype=torch.float32) + 0.5
    angles = band_centres * (math.pi / _MEL_BANDS)
    basis = torch.outer(angles, torch.arange(_COEFFICIENTS, dtype=torch.float32)).cos()
    basis[:, 0] = math.sqrt(0.5)
    return (basis * math.sqrt(2 / _MEL_BANDS)).double()
