"""Decides how each loader's batches are split, from the user's options or by running the probe.

Sizes are in the notional batch's unit.
"""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from isobatch.batches.batch import Batch, Layout
from isobatch.batches.splitter import BatchSplitter
from isobatch.engine.probe import Probe, ProbeResult
from isobatch.errors import UsageError
from isobatch.plan import BatchPlan, require_positive, solve
from isobatch.step.runner import StepInput, StepRunner

log = logging.getLogger("isobatch")

_MAX_FULL_BATCH_RATIO = 1.5
"""By how much two full batches may differ in size when their examples differ in size."""


@dataclass
class SplitOptions:
    """Holds the arguments that `isobatch.Trainer` adds to Lightning's, which its docstring describes."""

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
    def needs_probe(self) -> bool:
        """Return whether the user has left it to the probe to choose the split."""
        return self.max_micro_batch is None and self.accumulation_steps is None

    @property
    def min_steps(self) -> int:
        """Return the fewest micro-batches per device that an update may have."""
        return int(self.accumulation_steps or 1)


@dataclass
class LoaderState:
    """Holds what is known about one kind of step, such as training or validation, on one loader."""

    layout: Layout = field(default_factory=Layout)
    splitter: BatchSplitter | None = None
    """None until the loader's first batch."""
    probe_result: ProbeResult | None = None
    """None until the loader's first batch, and always if the user chose the split."""
    batches_seen: int = 0


class Planner:
    """Gives each loader a `BatchSplitter`, and keeps the plan that is shown to the user.

    The splitters decide what is run, and the plan only describes it. If there are several kinds of training step, as
    under manual optimisation, the plan describes the one with the smallest micro-batch.

    Attributes:
        plan: How a training batch is split on this rank. None before the first one.
        probe_result: The measurements behind `plan`. None if the user chose the split.
    """

    def __init__(self, runner: StepRunner, options: SplitOptions, world_size: int) -> None:
        self.world_size = world_size
        self.plan: BatchPlan | None = None
        self.probe_result: ProbeResult | None = None
        self._runner = runner
        self._options = options
        self._loaders: dict[Hashable, LoaderState] = {}
        self._max_training_size = math.inf

    def loader_state(self, loader_key: Hashable) -> LoaderState:
        """Return the state of a loader, which is empty the first time."""
        if loader_key not in self._loaders:
            self._loaders[loader_key] = LoaderState()
        return self._loaders[loader_key]

    def splitter_for(self, loader: LoaderState, step_input: StepInput, notional: float) -> BatchSplitter:
        """Return the splitter for a loader's next batch. On its first batch this makes one, and may run the probe."""
        if loader.splitter is None:
            loader.splitter = self._make_splitter(loader, step_input)
            if step_input.is_training:
                self._plan_first_batch(loader.splitter, loader.probe_result, step_input.batch, notional)
        elif step_input.is_training and loader.batches_seen == 1:
            self._replan_second_batch(loader.splitter, loader.probe_result, step_input.batch, notional)
        loader.batches_seen += 1
        if not step_input.is_training and loader.probe_result is not None:
            # Evaluation's micro-batches are no larger than training's. A probed run is then identical to one that is
            # given the same max_micro_batch.
            loader.splitter.max_size = min(loader.splitter.max_size, self._max_training_size)
        return loader.splitter

    def replan_after_oom(self, splitter: BatchSplitter, batch: Batch) -> None:
        """Update the plan after an out-of-memory error has lowered the splitter's limit."""
        if self.plan is None:
            return
        width = max(splitter.widths(batch))
        max_size = splitter.max_size_at(width)
        if not batch.has_example_sizes:  # The plan counts rows, whatever their width.
            max_size = max(1, round(max_size / width))
        self.plan = self._solve(batch, self.plan.notional, min(max_size, self.plan.max_micro_batch))

    def _make_splitter(self, loader: LoaderState, step_input: StepInput) -> BatchSplitter:
        options = self._options
        equal = options.equal_micro_batches and step_input.is_training
        if not options.needs_probe:
            return BatchSplitter(options.max_micro_batch or math.inf, options.min_steps, equal)
        result = self._probe(step_input)
        loader.probe_result = result
        return BatchSplitter(result.predicted, equal=equal, probed_row_elements=result.row_elements)

    def _probe(self, step_input: StepInput) -> ProbeResult:
        """Measure what fits, on the module's `worst_case_batch` if it trains and has one, or else on this batch."""
        batch = step_input.batch
        worst_case_batch = getattr(self._runner.module, "worst_case_batch", None) if step_input.is_training else None
        worst = batch if worst_case_batch is None else batch.with_data(worst_case_batch())

        # Nothing larger than this rank's whole share of a batch needs to be tried.
        max_size = _padded_size(batch)
        if batch.has_example_sizes:
            worst_rows_per_rank = math.ceil(len(worst) / self.world_size)
            max_size = max(max_size, worst_rows_per_rank * max(worst.sizes))

        was_checkpointing = self._runner.activation_checkpointing
        result = Probe(self._runner, step_input, worst).run(max_size or len(batch))
        if self._runner.activation_checkpointing and not was_checkpointing:
            log.info("One example does not fit, so activation checkpointing is on. It costs time, not accuracy.")
        return result

    def _plan_first_batch(
        self, splitter: BatchSplitter, probe_result: ProbeResult | None, batch: Batch, notional: float
    ) -> None:
        """Make the plan from a training step's first batch, unless another step has a smaller micro-batch."""
        if probe_result is None:
            max_size = splitter.max_size
        else:
            max_size = probe_result.max_micro_batch
            is_limited_by_memory = probe_result.predicted == max_size
            if is_limited_by_memory:
                self._max_training_size = min(self._max_training_size, max_size)
        if self.plan is None or max_size < self.plan.max_micro_batch:
            self.probe_result = probe_result
            self._require_equal_steps(batch, notional)
            self.plan = self._solve(batch, notional, max_size)

    def _replan_second_batch(
        self, splitter: BatchSplitter, probe_result: ProbeResult | None, batch: Batch, notional: float
    ) -> None:
        """Make the plan again if the second batch is larger, since a run may resume at an epoch's short last batch."""
        allowed_ratio = _MAX_FULL_BATCH_RATIO if batch.has_example_sizes else 1
        if self.plan is None or notional <= self.plan.notional * allowed_ratio:
            return
        max_size = splitter.max_size
        if probe_result is not None:
            max_size = min(max_size, _padded_size(batch))
        self.plan = self._solve(batch, notional, max_size)

    def _require_equal_steps(self, batch: Batch, notional: float) -> None:
        """Raise a `UsageError` if the user wants equal micro-batches, in a number that does not divide the batch."""
        steps = self._options.min_steps
        if not self._options.equal_micro_batches or batch.has_example_sizes or steps == 1:
            return
        rows_per_step = notional / self.world_size / steps
        if rows_per_step % 1:
            raise UsageError(
                f"A notional batch of {notional:g} has no equal split into {steps} steps on {self.world_size} "
                "device(s). Choose accumulation_steps that divide it, or drop equal_micro_batches."
            )

    def _solve(self, batch: Batch, notional: float, max_size: float) -> BatchPlan:
        """Return the plan with micro-batches of at most `max_size`, in at least as many steps as the user asked for."""
        notional = round(notional, 6)
        min_steps = self._options.min_steps
        counts_rows = not batch.has_example_sizes
        if min_steps > 1 or max_size == math.inf:
            size_per_step = notional / self.world_size / min_steps
            if counts_rows:
                size_per_step = math.ceil(size_per_step)
            max_size = min(max_size, size_per_step)
        if counts_rows:
            max_size = max(1, int(max_size))
        plan = solve(notional, max_size, self.world_size, equal=self._options.equal_micro_batches and counts_rows)
        steps = max(plan.accumulation_steps, min(min_steps, len(batch)))
        unit = getattr(self._runner.module, "batch_unit", "")
        return replace(plan, accumulation_steps=steps, unit=unit)


def _padded_size(batch: Batch) -> float:
    """Return the batch's size with every row padded to the widest."""
    return len(batch) * max(batch.sizes)
