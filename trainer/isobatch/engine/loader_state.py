"""Holds what the engine has learnt of one loader, and says when memory may have returned to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from isobatch.batches.layout import Layout
from isobatch.batches.padding import TargetGuess
from isobatch.batches.splitter import BatchSplitter
from isobatch.dependence import Dependence, ModeRejected
from isobatch.engine.audit_schedule import AuditSchedule
from isobatch.engine.probe import ProbeResult
from isobatch.engine.step_check import StepProfile
from isobatch.layers.splitter import LayerSplitter, PartLimits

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
class WholeStepFit:
    """Holds what it has taken to fit a step that runs once on the whole batch."""

    parts: PartLimits = field(default_factory=PartLimits)
    recomputes: bool = False
    working_room: float = 3
    """The memory that offloading keeps free for computing, in multiples of the largest tensor."""


@dataclass
class LoaderState:
    """Holds what is known about one kind of step, such as training or validation, on one loader."""

    layout: Layout = field(default_factory=Layout)
    splitter: BatchSplitter | None = None
    """The splitter that cuts the loader's batches, or None until its first batch."""
    is_training: bool = False
    batches_seen: int = 0
    step_profile: StepProfile = field(default_factory=StepProfile)
    target_guesses: list[TargetGuess] | None = None
    """The guesses at what an opaque loss is a mean over that are still to be tried, or None until one is needed."""
    layer_splitter: LayerSplitter | None = None
    audits: AuditSchedule = field(default_factory=AuditSchedule)
    rejections: dict[str, ModeRejected] = field(default_factory=dict)
    """The reason against each way of running a batch that has been ruled out, by the `Way`'s value."""
    is_inexact: bool = False
    """Whether batches are run by `step` although that is known to change the result."""
    inexact_logs: set[str] = field(default_factory=set)
    """The logged values that `step` may get wrong, because no exact way fits."""

    probe_result: ProbeResult | None = None
    may_probe: bool = False
    """Whether the probe is to run when memory first runs out."""
    offload_failure: str = ""
    """Why the host could not take what was offloaded, if that has happened."""
    has_unfit_row: bool = False
    """Whether the probe found that one row does not fit."""
    measured_elements: float = 0
    """The tensor elements of the largest batch that has run whole with its memory measured."""
    too_many_elements: float = math.inf
    """The tensor elements of a batch that cannot be run whole, and has no smaller cut by steps either."""
    recomputes: bool = False
    """Whether activation checkpointing is on under `whole` and `step`."""
    fits: dict[tuple[bool, bool], WholeStepFit] = field(default_factory=dict)
    """What it took to fit a step that runs once, by whether layers are split and whether activations are offloaded."""
    unfit_references: set[int] = field(default_factory=set)
    """The precisions, in bits, at which an audit cannot have the whole batch."""
    unusable_bits: set[int] = field(default_factory=set)
    """The precisions at which an audit cannot run the step at all."""
    shortage: Shortage | None = None
    """The lack of memory that limits the split, or None if there is none."""
    replan_count: int = 0
    largest_notional: float = 0

    @property
    def dependence(self) -> Dependence | None:
        """Return why running the step on micro-batches is not exact, once that is known."""
        rejection = self.rejections.get("step")
        return None if rejection is None else rejection.dependence

    def record_shortage(self, capacity: int, may_have_passed: bool) -> None:
        """Record that memory limits the split. After an error, the process that caused it may have gone already."""
        if self.shortage is not None:
            capacity = min(capacity, self.shortage.capacity)
        backoff = 2**self.replan_count
        not_before = self.batches_seen + min(backoff - 1, _MAX_BATCHES_BETWEEN_PLANS)
        expires_at = self.batches_seen + _BATCHES_BEFORE_RETRY * backoff if may_have_passed else math.inf
        self.shortage = Shortage(capacity, not_before, expires_at)

    def may_grow(self, capacity: Callable[[], int]) -> bool:
        """Return whether a new plan may have larger micro-batches, given a function that reads the memory now."""
        shortage = self.shortage
        if shortage is None or self.batches_seen < shortage.not_before:
            return False
        return capacity() > shortage.capacity * _MIN_GROWTH or self.batches_seen >= shortage.expires_at

    def forget_shortages(self) -> None:
        """Let the ways that did not fit be tried again."""
        self.rejections = {way: each for way, each in self.rejections.items() if each.dependence is not None}
        self.fits = {}
        self.too_many_elements = math.inf
        self.unfit_references = set()
        self.unusable_bits = set()

    def forget_memory(self) -> None:
        """Forget every limit and measurement that followed from how much memory there was."""
        self.forget_shortages()
        self.splitter = None
        self.probe_result = None
        self.has_unfit_row = self.recomputes = False
        self.measured_elements = 0
        self.shortage = None
        self.replan_count += 1
