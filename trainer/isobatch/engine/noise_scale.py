"""Estimates the gradient noise scale: the batch at which an update's noise equals its signal.

That is about the largest useful batch. The gradient of a batch of size b has the expected squared norm |G|^2 + S / b,
where |G|^2 is the signal and S the noise. An update's first micro-batch and its whole batch give that norm at two
sizes, which determine both. The noise scale is S / |G|^2 (McCandlish and others, 2018, appendix A).
"""

import math
import time
from collections.abc import Sequence

from torch import Tensor

from isobatch.engine.gradients import gradient_norms
from isobatch.transfer import ToHost

_MAX_TIME_SHARE = 0.005
"""The largest share of the time that measuring the noise may take. Updates are passed over to keep to it."""
_MAX_TARGET_SHARE = 0.75
"""A first micro-batch with more than this share of the targets is too like the whole batch to compare with it."""
_MIN_MEASUREMENTS = 8
_MIN_STANDARD_ERRORS = 2.5
"""How far above 0 the signal must be for there to be an estimate."""
_RECENCY = 4
"""The exponent that gives the n-th measurement the weight n^3, so that the latest sixth count as much as the rest."""


class NoiseMeter:
    """Estimates the noise scale from the gradients that training computes anyway. It only reads them.

    It averages the noise and the signal separately, because each is unbiased, and one update's ratio is not.
    """

    def __init__(self) -> None:
        self._mean_noise = 0.0
        self._mean_signal = 0.0
        self._mean_squared_signal = 0.0
        self._measurement_count = 0
        self._next_measurement_at = 0.0
        self._first_micro_batch: tuple[float, Tensor] | None = None  # Its share of the targets, and its norms.

    @property
    def noise_scale(self) -> float | None:
        """Return the estimate in the notional batch's unit, or None until the signal is clearly above its own error."""
        if self._measurement_count < _MIN_MEASUREMENTS:
            return None
        effective_count = self._measurement_count * (2 * _RECENCY - 1) / _RECENCY**2  # As if all weights were equal.
        variance = max(self._mean_squared_signal - self._mean_signal**2, 0)
        standard_error = math.sqrt(variance / effective_count)
        if self._mean_signal > _MIN_STANDARD_ERRORS * standard_error:
            return max(self._mean_noise, 0) / self._mean_signal
        return None

    def record_first_micro_batch(self, target_share: float, parameters: Sequence[Tensor]) -> None:
        """Record the gradient of an update's first micro-batch, which has that share of the update's targets.

        Call this before the second micro-batch adds to the gradients. It does nothing unless a measurement is due.
        """
        self._first_micro_batch = None
        started_at = time.perf_counter()
        if 0 < target_share <= _MAX_TARGET_SHARE and started_at >= self._next_measurement_at:
            self._first_micro_batch = (target_share, gradient_norms(parameters))
            seconds_taken = time.perf_counter() - started_at
            self._next_measurement_at = started_at + seconds_taken / _MAX_TIME_SHARE

    def move_to_host(self, to_host: ToHost) -> None:
        """Fetch what was recorded of the first micro-batch."""
        if self._first_micro_batch is not None:
            share, norms = self._first_micro_batch
            self._first_micro_batch = (share, to_host(norms))

    def scale_first_micro_batch(self, factor: float) -> None:
        """Record that the gradients, with the first micro-batch's in them, have been multiplied by `factor`."""
        if self._first_micro_batch is not None:
            share, norms = self._first_micro_batch
            self._first_micro_batch = (share, norms * factor)

    def record_update(self, gradient_norm: float, notional: float, loss_scale: float) -> None:
        """Add a measurement, given the unscaled norm of the whole batch's gradient and the batch's size.

        It does nothing unless the update's first micro-batch was recorded, whose gradient was scaled by `loss_scale`.
        """
        if self._first_micro_batch is None:
            return
        share, norms = self._first_micro_batch
        self._first_micro_batch = None
        first_norm = float(norms.double().norm()) / loss_scale / share  # Its loss had been weighted by its share.

        # These are products because a power of a float raises an error when it overflows.
        first_squared = first_norm * first_norm
        whole_squared = gradient_norm * gradient_norm
        both = first_squared + whole_squared
        if not math.isfinite(both * both):
            return

        noise = (first_squared - whole_squared) * notional * share / (1 - share)
        signal = (whole_squared - share * first_squared) / (1 - share)
        self._measurement_count += 1
        weight = _RECENCY / (self._measurement_count + _RECENCY - 1)
        self._mean_noise += weight * (noise - self._mean_noise)
        self._mean_signal += weight * (signal - self._mean_signal)
        self._mean_squared_signal += weight * (signal * signal - self._mean_squared_signal)

    def discard_update(self) -> None:
        """Forget the first micro-batch of an update that was skipped, or that runs again in another way."""
        self._first_micro_batch = None
