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
from isobatch.step.runner import Part, Work

_TIME_SHARE = 0.005
"""Updates are passed over so that measuring takes no more of the time than this."""
_FEWEST = 8
_LARGEST_SHARE = 0.75
_RECENCY = 4
"""The n-th measurement has the weight n^3, so that the latest sixth of them count as much as all the rest."""


@dataclass
class NoiseMeter:
    """It only reads gradients. Both averages are unbiased, which a single update's ratio is not."""

    _noise: float = 0
    _signal: float = 0
    _count: int = 0
    _due_at: float = 0
    _first: tuple[float, Tensor] | None = None

    @property
    def scale(self) -> float | None:
        """In the notional batch's unit. None until there is a signal to compare the noise with."""
        return max(self._noise, 0) / self._signal if self._count >= _FEWEST and self._signal > 0 else None

    def after_first(self, work: Work, part: Part, parameters: Sequence[Tensor]) -> None:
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
        if not math.isfinite(small + whole):
            return
        self._count += 1
        weight = _RECENCY / (self._count + _RECENCY - 1)
        self._noise += weight * ((small - whole) * notional * share / (1 - share) - self._noise)
        self._signal += weight * ((whole - share * small) / (1 - share) - self._signal)
