"""Finds gradients that are not finite, and then lowers the fp16 loss scale or skips the update."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from isobatch import _compat
from isobatch.errors import DivergedError
from isobatch.transfer import ToHost

log = logging.getLogger("isobatch")

_MAX_SKIPPED_IN_A_ROW = 10
"""Training has diverged when this many updates in a row were skipped."""


class NonFiniteGuard:
    """Manages the fp16 loss scale, and skips the updates that no scale makes finite.

    The engine calls it on gradients that are already summed over the ranks, so all ranks decide alike.

    Attributes:
        skipped: How many updates have been skipped in all.
        skipped_in_a_row: How many updates have been skipped since the last good one, by the step's loader key.
    """

    def __init__(self, scaler: GradScaler | None) -> None:
        self.skipped = 0
        self.skipped_in_a_row: dict[Hashable, int] = {}
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._scale_before_batch: float | None = None  # Set only while a batch is being run again at lower scales.

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return the loss multiplied by the loss scale."""
        return loss if self._scaler is None else self._scaler.scale(loss)

    def lower_scale(self) -> bool:
        """Lower the loss scale so that the batch can be run again. Return False if there is no scale above 1.

        A `GradScaler` would skip the batch. But where fp16 overflows depends on the split, so that would make the
        result depend on the machine.
        """
        if self._scaler is None:
            return False
        scale = self._scaler.get_scale()
        if scale <= 1:
            return False
        if self._scale_before_batch is None:
            self._scale_before_batch = scale
        _compat.set_loss_scale(self._scaler, scale * self._scaler.get_backoff_factor())
        return True

    @contextmanager
    def preserve_loss_scale(self) -> Iterator[None]:
        """Undo whatever the block does to the loss scale."""
        state = None if self._scaler is None else self._scaler.state_dict()
        try:
            yield
        finally:
            if self._scaler is not None and state is not None:
                self._scaler.load_state_dict(state)
            self._scale_before_batch = None

    def accept_update(self, loader_key: Hashable) -> None:
        """Record that an update was finite, and keep the loss scale at which it was."""
        self._scale_before_batch = None
        self.skipped_in_a_row.pop(loader_key, None)

    def skip_update(self, loader_key: Hashable, parameters: Sequence[Tensor], update: int) -> None:
        """Discard the gradients of the update with this index. It still counts, and the schedule still moves on.

        Raises a `DivergedError` if too many have been skipped in a row.
        """
        if self._scaler is not None and self._scale_before_batch is not None:
            _compat.set_loss_scale(self._scaler, self._scale_before_batch)  # No scale helped, so it was not the cause.
            self._scale_before_batch = None
        self.discard_gradients(parameters)
        self.skipped += 1
        self.skipped_in_a_row[loader_key] = self.skipped_in_a_row.get(loader_key, 0) + 1
        if self.skipped_in_a_row[loader_key] >= _MAX_SKIPPED_IN_A_ROW:
            raise DivergedError(
                f"Training diverged: the loss or gradient was not finite for {_MAX_SKIPPED_IN_A_ROW} updates in a row, "
                f"up to update {update + 1}. Lower the learning rate, clip the gradients, or look for NaN in the data."
            )
        is_power_of_two = self.skipped.bit_count() == 1
        if is_power_of_two:  # Warn less and less often.
            log.warning("Skipped update %d: its loss or gradient is not finite (%d so far).", update + 1, self.skipped)

    def discard_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave gradients with which the optimizer's step changes nothing.

        That is None, except under a `GradScaler`, which refuses to step without gradients but skips a step with NaN.
        """
        for parameter in parameters:
            needs_nan = self._scaler is not None and parameter.requires_grad
            parameter.grad = torch.full_like(parameter, math.nan) if needs_nan else None


class GradientMeter:
    """Measures an update's gradient. The numbers go to the host with the step's others, so that it waits only once."""

    def __init__(self, parameters: Sequence[Tensor], guard: NonFiniteGuard, device: torch.device) -> None:
        self._parameters = parameters
        self._guard = guard
        self._device = device
        self._norms = torch.zeros(1)
        self._loss_scale = torch.ones(())

    def measure(self, to_host: ToHost) -> None:
        """Measure the gradients as they are now. The results can be read once the copies have arrived."""
        self._norms = to_host(gradient_norms(self._parameters))
        self._loss_scale = to_host(self._guard.scale_loss(torch.ones((), dtype=torch.float32, device=self._device)))

    def multiply(self, factor: float) -> None:
        """Record that the gradients have been multiplied by `factor` since they were measured."""
        self._norms = self._norms.double() * factor

    @property
    def loss_scale(self) -> float:
        """Return the factor by which the gradients are scaled."""
        return float(self._loss_scale)

    @property
    def norm(self) -> float:
        """Return the unscaled norm of all the gradients together."""
        return math.hypot(*self._norms.tolist()) / self.loss_scale

    def is_finite(self) -> bool:
        """Return whether every gradient is finite. They may be although their norm has overflowed."""
        return math.isfinite(self.norm) or are_gradients_finite(self._parameters)


def are_gradients_finite(parameters: Sequence[Tensor]) -> bool:
    """Return whether every element of every gradient is finite. This waits for the device."""
    flags = [gradient.isfinite().all() for gradient in _gradient_values(parameters)]
    return not flags or bool(torch.stack(flags).all())


def add_gradients(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    """Return the sum of two gradients, made in place in `earlier`. None stands for no gradient."""
    if earlier is None:
        return later
    if later is None:
        return earlier
    return earlier.add_(later)


def scale_gradients(parameters: Sequence[Tensor], factor: float) -> None:
    """Multiply the gradients that there are by `factor`, in place."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


def gradient_norms(parameters: Sequence[Tensor]) -> Tensor:
    """Return the norm of each gradient, or a single 0 if there is none, without waiting for the device."""
    gradients = _gradient_values(parameters)
    if not gradients:
        return torch.zeros(1)
    return torch.stack(list(_compat.tensor_norms(gradients)))


def _gradient_values(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients that there are, with each sparse one replaced by its stored values."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
