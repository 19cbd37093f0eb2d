"""The gradient noise scale: the batch at which an update's noise equals its signal, about the largest useful one.

The gradient of a batch of b has the expected squared norm |G|^2 + S / b. The first micro-batch and the whole batch give
that at two sizes, and the noise scale is S / |G|^2 (McCandlish and others, 2018, appendix A).
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from isobatch.engine.gradients import norms
from isobatch.step.runner import MicroBatchResult, StepInput

_TIME_SHARE = 0.005
"""Updates are passed over so that measuring takes no more of the time than this."""
_FEWEST, _CLEAR = 8, 2.5
"""Measurements, and standard errors."""
_LARGEST_SHARE = 0.75
_RECENCY = 4
"""The n-th measurement has the weight n^3, so that the latest sixth of them count as much as all the rest."""


@dataclass
class NoiseMeter:
    """It only reads gradients. Both averages are unbiased, which a single update's ratio is not."""

    _noise: float = 0
    _signal: float = 0
    _signal_squared: float = 0
    _count: int = 0
    _due_at: float = 0
    _first: tuple[float, Tensor] | None = None

    @property
    def scale(self) -> float | None:
        """In the notional batch's unit. None unless the signal stands clear of its own error."""
        if self._count < _FEWEST:
            return None
        worth = self._count * (2 * _RECENCY - 1) / _RECENCY**2  # in measurements of equal weight
        error = math.sqrt(max(self._signal_squared - self._signal**2, 0) / worth)
        return max(self._noise, 0) / self._signal if self._signal > _CLEAR * error else None

    def after_first(self, work: StepInput, part: MicroBatchResult, parameters: Sequence[Tensor]) -> None:
        """The gradients hold only that micro-batch's addend."""
        self._first, began = None, time.perf_counter()
        share = sum(part.counts.values()) / (sum(work.totals.values()) or 1)
        if 0 < share <= _LARGEST_SHARE and began >= self._due_at:
            self._first = (share, norms(parameters))
            self._due_at = began + (time.perf_counter() - began) / _TIME_SHARE

    def forget(self) -> None:
        self._first = None

    def after_update(self, norm: float, notional: float, loss_scale: float) -> None:
        """`norm` is that of the whole batch's gradient."""
        if self._first is None:
            return
        (share, first), self._first = self._first, None
        small = float(first.double().norm()) / loss_scale / share
        small, whole = small * small, norm * norm
        if not math.isfinite((small + whole) * (small + whole)):
            return
        self._count += 1
        weight = _RECENCY / (self._count + _RECENCY - 1)
        self._noise += weight * ((small - whole) * notional * share / (1 - share) - self._noise)
        signal = (whole - share * small) / (1 - share)
        self._signal += weight * (signal - self._signal)
        self._signal_squared += weight * (signal * signal - self._signal_squared)
