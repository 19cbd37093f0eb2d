"""Deciding each loader's micro-batch, from the user's settings or the probe."""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from isobatch.batches.batch import Batch, Layout
from isobatch.batches.splitter import BatchSplitter
from isobatch.engine.probe import Probe, ProbeResult
from isobatch.errors import UsageError
from isobatch.plan import BatchPlan, require_positive, solve
from isobatch.step.runner import StepInput, StepRunner

log = logging.getLogger("isobatch")

_RAGGED = 1.5
"""How much whole batches of examples of unequal size may differ by."""


@dataclass
class SplitOptions:
    """The arguments that `isobatch.Trainer` adds to Lightning's."""

    max_micro_batch: float | None = None
    accumulation_steps: int | None = None
    equal_micro_batches: bool = False
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        if self.max_micro_batch is not None:
            require_positive("max_micro_batch", self.max_micro_batch)
        if self.accumulation_steps is not None:
            require_positive("accumulation_steps", self.accumulation_steps, whole=True)

    @property
    def by_hand(self) -> bool:
        return self.max_micro_batch is not None or self.accumulation_steps is not None


@dataclass
class LoaderState:
    """What is known about one kind of step on one loader."""

    layout: Layout = field(default_factory=Layout)
    cutter: BatchSplitter | None = None
    fit: ProbeResult | None = None
    batches: int = 0


class Planner:
    def __init__(self, runner: StepRunner, settings: SplitOptions, world_size: int) -> None:
        self._runner, self._settings, self._world_size = runner, settings, world_size
        self._lanes: dict[Hashable, LoaderState] = {}
        self._training_maximum = math.inf
        self.plan: BatchPlan | None = None
        self.probe_result: ProbeResult | None = None

    def loader_state(self, key: Hashable) -> LoaderState:
        return self._lanes.setdefault(key, LoaderState())

    def splitter_for(self, lane: LoaderState, work: StepInput, notional: float) -> BatchSplitter:
        """The lane's cutter, made on its first batch."""
        training = work.backward is not None
        if lane.cutter is None:
            lane.cutter = self._by_hand(training) if self._settings.by_hand else self._measured(lane, work)
            if training:
                self._record(lane, lane.cutter, work.batch, notional)
        elif training and lane.batches == 1:
            self._correct(lane, lane.cutter, work.batch, notional)
        lane.batches += 1
        if not training and lane.fit is not None:
            # Evaluation is cut no coarser than training, which makes a probed run and a run by hand identical.
            lane.cutter.maximum = min(lane.cutter.maximum, self._training_maximum)
        return lane.cutter

    def shrunk(self, cutter: BatchSplitter, batch: Batch) -> None:
        """Bring the plan in line with a cutter that an out-of-memory error has made more careful."""
        if self.plan is not None:
            width = max(cutter.widths(batch))
            most = cutter.most(width) if batch.has_sizes else max(1, round(cutter.most(width) / width))
            self._solve(batch, self.plan.notional, min(most, self.plan.max_micro_batch), strict=False)

    def _by_hand(self, training: bool) -> BatchSplitter:
        settings = self._settings
        equal = settings.equal_micro_batches and training
        return BatchSplitter(settings.max_micro_batch or math.inf, int(settings.accumulation_steps or 1), equal)

    def _measured(self, lane: LoaderState, work: StepInput) -> BatchSplitter:
        batch, module, training = work.batch, self._runner.module, work.backward is not None
        given = getattr(module, "worst_case_batch", None) if training else None
        worst = batch if given is None else batch.like(given())
        most = len(batch) * max(batch.sizes)
        if batch.has_sizes:
            most = max(most, math.ceil(len(worst) / self._world_size) * max(worst.sizes))
        was_recomputing = self._runner.recompute
        lane.fit = Probe(self._runner, work, worst).run(most or len(batch))
        if self._runner.recompute and not was_recomputing:
            log.info("One example does not fit, so activation checkpointing is on. It costs time, not accuracy.")
        equal = self._settings.equal_micro_batches and training
        return BatchSplitter(lane.fit.predicted, equal=equal, probed_elements=lane.fit.row_elements)

    def _record(self, lane: LoaderState, cutter: BatchSplitter, batch: Batch, notional: float) -> None:
        most = cutter.maximum if lane.fit is None else lane.fit.max_micro_batch
        if lane.fit is not None and lane.fit.predicted == most:
            self._training_maximum = min(self._training_maximum, most)
        if self.plan is None or most < self.plan.max_micro_batch:
            self.probe_result = lane.fit
            self._solve(batch, notional, most, strict=True)

    def _correct(self, lane: LoaderState, cutter: BatchSplitter, batch: Batch, notional: float) -> None:
        """A resumed run may begin on an epoch's short last batch, and then its second one shows the plan."""
        if self.plan is not None and notional > self.plan.notional * (_RAGGED if batch.has_sizes else 1):
            most = cutter.maximum if lane.fit is None else min(cutter.maximum, len(batch) * max(batch.sizes))
            self._solve(batch, notional, most, strict=False)

    def _solve(self, batch: Batch, notional: float, most: float, strict: bool) -> None:
        world, steps = self._world_size, int(self._settings.accumulation_steps or 1)
        equal = self._settings.equal_micro_batches and not batch.has_sizes
        notional = round(notional, 6)
        share = notional / world / steps
        if equal and strict and steps > 1 and share % 1:
            raise UsageError(
                f"A notional batch of {notional:g} has no equal split into {steps} steps on {world} device(s). "
                "Choose accumulation_steps that divide it, or drop equal_micro_batches."
            )
        largest = min(most, share if batch.has_sizes else math.ceil(share)) if steps > 1 or most == math.inf else most
        plan = solve(notional, largest if batch.has_sizes else max(1, int(largest)), world, equal)
        steps = max(plan.accumulation_steps, min(steps, len(batch)))
        unit = getattr(self._runner.module, "batch_unit", "")
        self.plan = replace(plan, accumulation_steps=steps, unit=unit)

    lane = loader_state  # OLD NAME
    cutter = splitter_for  # OLD NAME
    fit: Any = property(lambda s: s.probe_result, lambda s, v: setattr(s, "probe_result", v))  # OLD NAME
