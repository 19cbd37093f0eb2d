"""Runs a block, such as a check or a probe, so that it leaves no trace in training."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from isobatch import rng
from isobatch.step.snapshot import Snapshot


@contextmanager
def preserve_state(snapshot: Snapshot, parameters: Iterable[Tensor]) -> Iterator[Snapshot]:
    """Restore the snapshot, the gradients and the random generators after a block, which starts with no gradients."""
    with without_gradients(parameters):
        try:
            with rng.isolated():
                yield snapshot
        finally:
            snapshot.restore()


@contextmanager
def without_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Start a block with no gradients on the parameters, and afterwards give them back those that they had."""
    gradients = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
