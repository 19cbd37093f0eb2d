"""Sweeps whose best learning rate is, by construction, 1e-3 at a batch of 64 and a known power of the batch."""

import numpy as np

from isosweep.analysis.recommend import BatchAndLrParams
from isosweep.protocol.records import TrialRecord
from support.service import sweep

RANGES = {
    "notional_batch": {"distribution": "log_uniform_values", "min": 16, "max": 256},
    "lr": {"distribution": "log_uniform_values", "min": 5e-5, "max": 2e-2},
}
AXES = BatchAndLrParams.of(sweep(parameters=RANGES))
WALLS = {
    "parabola": lambda d: 0.1 * d**2,
    "cliff": lambda d: 0.3 * (np.exp(0.8 * d) - 0.8 * d - 1),
    "plateau": lambda d: 0.6 * (1 - np.exp(-(d**2) / 3)),
}


def best_rate(batch, exponent):
    return 1e-3 * (batch / 64) ** exponent


def loss(batch, rate, exponent, wall="parabola"):
    return float(1 + WALLS[wall](np.log(rate / best_rate(batch, exponent))) + 0.04 * np.log(batch / 40) ** 2)


def trials(seed, exponent, wall="parabola", count=40, noise=0.03, rates=(5e-5, 2e-2), batches=(16, 256)):
    random = np.random.default_rng(seed)
    points = zip(*(np.exp(random.uniform(*np.log(ends), count)).tolist() for ends in (batches, rates)), strict=True)
    return [
        TrialRecord(
            number=number,
            state="complete",
            params={"notional_batch": batch, "lr": rate},
            value=loss(batch, rate, exponent, wall) + random.normal(0, noise),
        )
        for number, (batch, rate) in enumerate(points)
    ]
