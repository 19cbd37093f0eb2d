"""Defines what an adapter tells the core: `Runtime` once for each run, and `Step` for each batch."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isobatch.advice import Advice
from isobatch.distributed import Ranks


@dataclass(frozen=True)
class StepOwner:
    """Describes an object outside the module whose methods compute the loss, and whose attributes a step may change."""

    name: str
    instance: object
    contents: Callable[[], dict[str, Any]]
    """Returns the attributes that a snapshot looks into. Of the others, it only notices that they were replaced."""


@dataclass(frozen=True)
class Runtime:
    """Holds all that the core needs of a training framework. The defaults are plain torch in 32 bits on one CPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """The device that the module is on already. A GPU must have its index."""
    bits: int = 32
    """The precision of the step's arithmetic: 16, 32 or 64."""
    ranks: Ranks = field(default_factory=Ranks)
    optimizers: Sequence[torch.optim.Optimizer] = ()
    """The optimizers, for whose state the plan leaves room. The core never steps them."""
    schedulers: Callable[[], Sequence[Any]] = list
    """Returns the learning-rate schedulers, so that a step which moves one can be undone."""
    scaler: torch.amp.GradScaler | None = None
    backward: Callable[[Tensor], object] = Tensor.backward
    """Backpropagates a loss that has been weighted and scaled."""
    move_batch: Callable[[Any], Any] | None = None
    """Moves a micro-batch from the host to the device. By default, each tensor in it is copied there."""
    convert_input: Callable[[Any], Any] = lambda batch: batch
    """Gives a batch that the core has loaded for itself the dtypes that the framework would."""
    without_autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Returns a context in which the step leaves autocast off, so that an audit can run it in more bits."""
    capture_logs: Callable[[Callable[[str, Any, dict[str, Any]], bool]], AbstractContextManager[Any]] = nullcontext
    """Returns a context in which each value that the step logs goes to the given `logs.record` instead."""
    log: Callable[[str, Any, dict[str, Any]], None] = lambda name, value, options: None
    """Logs a captured name once, with the whole batch's value."""
    outside_state: Callable[[], dict[str, Any]] = dict
    """Returns the objects in which a step may collect outputs, such as callbacks, by name. For `hides_ranks`."""
    syncing_metrics: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Returns a context in which torchmetrics reach the other ranks, even under `hides_ranks`."""
    step_owner: StepOwner | None = None
    """The object whose methods compute the loss, if that is not the module."""
    advice: Advice = field(default_factory=Advice)
    """The framework's own words for what messages advise."""

    @property
    def loss_scale(self) -> float:
        """Return the factor by which losses and gradients are scaled, which is 1 unless the precision is fp16."""
        return 1.0 if self.scaler is None else self.scaler.get_scale()


@dataclass(frozen=True)
class Step:
    """Says where in the run a batch stands."""

    update: int
    """How many optimizer steps came before the batch."""
    position: tuple[int, ...]
    """The numbers that key the step's random draws. In training, the last counts the batch's earlier losses."""
    loader_key: Hashable = "train"
    """Names the kind of step and its loader, such as the second validation loader. Each has a plan of its own."""
    is_last: bool = False
    """Whether the batch is known to be the last of training."""
    reads_output: bool = False
    """Whether the ranks are hidden from a script that reads what the step returns."""
    discards_inner_gradients: bool = False
    """Whether to drop what a backward pass inside the step adds, as a framework does that zeroes after the step."""
