"""Makes trials whose best learning rate is, by construction, 1e-3 at a batch of 64 and a known power of the batch."""

import numpy as np

from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.records import TrialRecord
from support.service import sweep

RANGES = {
    "notional_batch": {"distribution": "log_uniform_values", "min": 16, "max": 256},
    "lr": {"distribution": "log_uniform_values", "min": 5e-5, "max": 2e-2},
}
PARAMS = BatchAndLrParams.find(sweep(parameters=RANGES))
SHAPES = {
    "parabola": lambda d: 0.1 * d**2,
    "cliff": lambda d: 0.3 * (np.exp(0.8 * d) - 0.8 * d - 1),
    "plateau": lambda d: 0.6 * (1 - np.exp(-(d**2) / 3)),
}
"""How the loss rises with d, the log rate's distance from the best one."""


def best_lr(batch, exponent):
    """Return the planted best rate for a batch."""
    return 1e-3 * (batch / 64) ** exponent


def loss(batch, lr, exponent, shape="parabola"):
    """Return the loss with no noise. It is lowest at a batch of 40, with that batch's best rate."""
    distance = np.log(lr / best_lr(batch, exponent))
    return float(1 + SHAPES[shape](distance) + 0.04 * np.log(batch / 40) ** 2)


def trials(seed, exponent, shape="parabola", count=40, noise=0.03, rates=(5e-5, 2e-2), batches=(16, 256)):
    """Return complete trials that are drawn log-uniformly from the two ranges, with Gaussian noise on their loss."""
    random = np.random.default_rng(seed)
    drawn_batches = np.exp(random.uniform(*np.log(batches), count)).tolist()
    drawn_lrs = np.exp(random.uniform(*np.log(rates), count)).tolist()
    return [
        TrialRecord(
            number=number,
            state="complete",
            params={"notional_batch": batch, "lr": lr},
            value=loss(batch, lr, exponent, shape) + random.normal(0, noise),
        )
        for number, (batch, lr) in enumerate(zip(drawn_batches, drawn_lrs, strict=True))
    ]


def best_for_budget(budget, batch_exponent=0.3, lr_exponent=-0.3):
    """Return the planted best batch and rate, which are 40 and `best_lr(40)` at a budget of 1000."""
    batch = 40 * (budget / 1000) ** batch_exponent
    return batch, best_lr(batch, 0.5) * (budget / 1000) ** lr_exponent


def loss_at_budget(batch, lr, budget, shape="parabola", **exponents):
    """Return the loss with no noise. Any setting at a longer budget beats most at a shorter one."""
    best_batch, lr_at_best = best_for_budget(budget, **exponents)
    distance = np.log(lr / (lr_at_best * (batch / best_batch) ** 0.5))
    return float(3 - 0.4 * np.log(budget / 1000) + SHAPES[shape](distance) + 0.08 * np.log(batch / best_batch) ** 2)
