"""Non-finite gradients and fp16 loss scaling."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from isobatch.errors import DivergedError

DIVERGED_AFTER = 10
"""Skipped updates in a row that end training."""

log = logging.getLogger("isobatch")


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    present = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [gradient.coalesce()._values() if gradient.is_sparse else gradient for gradient in present]


def norms(parameters: Sequence[Tensor]) -> Tensor:
    """Of each one's gradient. It does not wait for the device."""
    return torch.stack(torch._foreach_norm(gradients)) if (gradients := _gradients(parameters)) else torch.zeros(1)


def inspect(parameters: Sequence[Tensor]) -> tuple[float, bool]:
    """The norm of their gradients, and whether those are finite, which they may be although the norm overflows."""
    norm = math.hypot(*norms(parameters).tolist())
    return norm, math.isfinite(norm) or all(bool(gradient.isfinite().all()) for gradient in _gradients(parameters))


class NonFiniteGuard:
    """Decides, from gradients that all ranks share, whether a batch is applied, run again or skipped."""

    def __init__(self, scaler: GradScaler | None) -> None:
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._scale_before: float | None = None
        self.skipped_in_a_row: dict[object, int] = {}
        self.skipped = 0

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    @contextmanager
    def preserve_loss_scale(self) -> Iterator[None]:
        """Undo whatever the block does to the loss scale."""
        state = None if self._scaler is None else self._scaler.state_dict()
        try:
            yield
        finally:
            if self._scaler is not None and state is not None:
                self._scaler.load_state_dict(state)
            self._scale_before = None

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def lower_scale(self) -> bool:
        """Halve the loss scale so that the batch can be run again, if there is one to lower.

        Where fp16 overflows depends on the split, so skipping the batch would tie the result to the machine.
        """
        if self._scaler is None or (scale := self._scaler.get_scale()) <= 1:
            return False
        self._scale_before = self._scale_before or scale
        self._set_scale(scale * self._scaler.get_backoff_factor())
        return True

    def accept(self, lane: object) -> None:
        self._scale_before = None
        self.skipped_in_a_row.pop(lane, None)

    def skip(self, lane: object, parameters: Sequence[Tensor], update: int) -> None:
        """Leave gradients from which the optimizer changes nothing. The update still counts, as does its schedule."""
        if self._scale_before is not None:  # no scale helped, so the scale was not the cause
            self._set_scale(self._scale_before)
            self._scale_before = None
        self.blank(parameters)
        self.skipped += 1
        self.skipped_in_a_row[lane] = self.skipped_in_a_row.get(lane, 0) + 1
        if self.skipped_in_a_row[lane] >= DIVERGED_AFTER:
            raise DivergedError(
                f"Training diverged: the loss or gradient was not finite for {DIVERGED_AFTER} updates in a row, up to "
                f"update {update + 1}. Lower the learning rate, clip the gradients, or look for NaN in the data."
            )
        if self.skipped & (self.skipped - 1) == 0:
            log.warning("Skipped update %d: its loss or gradient is not finite (%d so far).", update + 1, self.skipped)

    def blank(self, parameters: Sequence[Tensor]) -> None:
        """A GradScaler refuses to step with no gradients, and skips the step when it sees NaN."""
        for parameter in parameters:
            needs_nan = self._scaler is not None and parameter.requires_grad
            parameter.grad = torch.full_like(parameter, math.nan) if needs_nan else None

    def _set_scale(self, scale: float) -> None:
        if self._scaler is not None:
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": scale, "_growth_tracker": 0})

    borrowed = preserve_loss_scale  # OLD NAME
    scaled = scale_loss  # OLD NAME
    scale: Any = property(lambda s: s.loss_scale, lambda s, v: setattr(s, "loss_scale", v))  # OLD NAME
    in_a_row: Any = property(lambda s: s.skipped_in_a_row, lambda s, v: setattr(s, "skipped_in_a_row", v))  # OLD NAME
