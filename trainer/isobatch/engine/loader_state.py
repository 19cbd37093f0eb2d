"""Holds what the engine has learnt of one loader, and says when memory may have returned to it."""

import math
from dataclasses import dataclass, field

from isobatch.batches.layout import Layout
from isobatch.batches.splitter import BatchSplitter
from isobatch.dependence import Dependence
from isobatch.engine.probe import ProbeResult
from isobatch.engine.step_check import StepProfile
from isobatch.layers.splitter import LayerSplitter

_MIN_GROWTH = 1.05
"""A new plan is worth making once there is this many times the memory that the last one had."""
_BATCHES_BEFORE_RETRY = 100
"""How long an out-of-memory error limits the plan even if no memory is seen to return. It doubles each time."""
_MAX_BATCHES_BETWEEN_PLANS = 100
"""Memory that keeps coming and going is followed ever more slowly, down to once in this many batches."""


@dataclass(frozen=True)
class Shortage:
    """Holds the memory that there was when a plan was limited by it, and the batches at which to look again."""

    capacity: int
    not_before: int
    expires_at: float


@dataclass
class LoaderState:
    """Holds what is known about one kind of step, such as training or validation, on one loader."""

    layout: Layout = field(default_factory=Layout)
    splitter: BatchSplitter | None = None
    """None until the loader's first batch."""
    probe_result: ProbeResult | None = None
    """None if the probe has not run. It runs on a training step's first batch, unless the user chose the size."""
    batches_seen: int = 0
    step_profile: StepProfile = field(default_factory=StepProfile)
    dependence: Dependence | None = None
    """Why running the step on micro-batches is not exact, once that is known."""
    layer_splitter: LayerSplitter | None = None
    layers_fit: bool = True
    """False once splitting by layers has run out of memory, however fine the parts."""
    shortage: Shortage | None = None
    """None unless memory limits the split."""
    replan_count: int = 0
    largest_notional: float = 0

    @property
    def is_due_for_check(self) -> bool:
        """Return whether the latest batch comes after none, or 1, 10, 100 and so on.

        Checks are repeated because weights that start at 0, or equal to each other, can hide a dependence.
        """
        return str(self.batches_seen - 1).rstrip("0") in ("", "1")

    def record_shortage(self, capacity: int, may_have_passed: bool) -> None:
        """Record that memory limits the split. After an error, the process that caused it may have gone already."""
        if self.shortage is not None:
            capacity = min(capacity, self.shortage.capacity)
        backoff = 2**self.replan_count
        not_before = self.batches_seen + min(backoff - 1, _MAX_BATCHES_BETWEEN_PLANS)
        expires_at = self.batches_seen + _BATCHES_BEFORE_RETRY * backoff if may_have_passed else math.inf
        self.shortage = Shortage(capacity, not_before, expires_at)

    def may_grow(self, capacity: int) -> bool:
        """Return whether a new plan may have larger micro-batches, now that there is that much memory."""
        shortage = self.shortage
        if shortage is None or self.batches_seen < shortage.not_before:
            return False
        return capacity > shortage.capacity * _MIN_GROWTH or self.batches_seen >= shortage.expires_at

    def forget_memory(self) -> None:
        """Forget all that followed from how much memory there was."""
        self.splitter = None
        self.probe_result = None
        self.layer_splitter = None
        self.layers_fit = True
        self.shortage = None
        self.replan_count += 1
