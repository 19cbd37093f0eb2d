"""Decides how each loader's batches are split, from the user's options or by running the probe.

Sizes are in the notional batch's unit.
"""

import logging
import math
from collections.abc import Hashable, Mapping
from contextvars import copy_context
from dataclasses import replace

from isobatch import batch_norm, rng
from isobatch.batches.batch import Batch
from isobatch.batches.splitter import BatchSplitter
from isobatch.engine.audit_schedule import AuditSchedule
from isobatch.engine.loader_state import LoaderState
from isobatch.engine.memory_breakdown import measure_fixed_memory
from isobatch.engine.probe import Probe, ProbeResult
from isobatch.errors import DoesNotFitError, UsageError
from isobatch.memory import total_bytes
from isobatch.plan import BatchPlan, solve
from isobatch.step.runner import StepInput, StepRunner

log = logging.getLogger("isobatch")

_MAX_FULL_BATCH_RATIO = 1.5
"""By how much two full batches may differ in size when their examples differ in size."""


class Planner:
    """Gives each loader a `BatchSplitter`, and keeps the plan that is shown to the user.

    The splitters decide what is run, and the plan only describes it. If there are several kinds of training step, as
    under manual optimisation, the plan describes the one with the smallest micro-batch.

    Attributes:
        plan: How a training batch is split on this rank. None before the first one.
        probe_result: The measurements behind `plan`. None if the user chose the split.
        probes_first: Whether the probe runs before a first batch. Otherwise that is tried whole, and may spare it.
    """

    def __init__(self, runner: StepRunner) -> None:
        self.world_size = runner.ranks.size
        self.probes_first = self.world_size > 1
        self.plan: BatchPlan | None = None
        self.probe_result: ProbeResult | None = None
        self._runner = runner
        self._options = runner.options
        self._loaders: dict[Hashable, LoaderState] = {}
        self._planned_splitter: BatchSplitter | None = None
        self._max_training_size = math.inf

    def loader_state(self, loader_key: Hashable) -> LoaderState:
        """Return the state of a loader, which is empty the first time."""
        if loader_key not in self._loaders:
            self._loaders[loader_key] = LoaderState()
        return self._loaders[loader_key]

    def unaudited_updates(self) -> dict[Hashable, tuple[int, str]]:
        """Return the first update that no audit covers, and its mode, for each training loader that has one."""
        return {
            key: (loader.audits.unaudited_since, loader.audits.unaudited_mode)
            for key, loader in self._loaders.items()
            if loader.is_training and loader.audits.unaudited_since is not None
        }

    def restore_unaudited_updates(self, saved: Mapping[Hashable, tuple[int, str]]) -> None:
        """Take up what `unaudited_updates` returned in an earlier run."""
        for key, (update, mode) in saved.items():
            loader = self.loader_state(key)
            loader.is_training = True
            loader.audits = AuditSchedule(unaudited_since=update, unaudited_mode=mode, is_resumed=True)

    def splitter_for(self, loader: LoaderState, step_input: StepInput, notional: float) -> BatchSplitter:
        """Return the splitter for a loader's next batch. On its first batch this makes one, and may run the probe."""
        if loader.splitter is None:
            loader.splitter = self._make_splitter(loader, step_input)
            if step_input.is_training:
                self._plan_first_batch(loader.splitter, loader.probe_result, step_input.batch, notional)
        elif step_input.is_training and loader.batches_seen == 2:
            self._replan_second_batch(loader.splitter, loader.probe_result, step_input.batch, notional)
        has_groups = self._options.batch_norm_group and batch_norm.training_layers(self._runner.layers.values())
        loader.splitter.group = (self._options.batch_norm_group or 1) if has_groups else 1
        return loader.splitter

    def plan_again(self, loader: LoaderState, is_training: bool) -> None:
        """Have the loader's next batch planned as its first was. All ranks must do so together."""
        if is_training:
            self._max_training_size = math.inf
            if loader.splitter is self._planned_splitter:
                self.plan = None
        loader.forget_memory()

    def probe_once(self, loader: LoaderState, step_input: StepInput) -> bool:
        """Run the probe if it is still to run, now that a batch has not fitted. Return whether it has set a limit."""
        if not loader.may_probe:
            return False
        assert loader.splitter is not None
        self._limit_by_probe(loader, loader.splitter, step_input)
        if loader.splitter.max_size == math.inf or self.plan is None:
            return False
        if loader.splitter is self._planned_splitter:
            self._planned_splitter = None
        notional = max(self.plan.notional, sum(step_input.batch.sizes))
        self._plan_first_batch(loader.splitter, loader.probe_result, step_input.batch, notional)
        return True

    def record_whole_step(self, loader: LoaderState, step_input: StepInput, bytes_after_forward: int) -> None:
        """Take a step that has run whole, with its memory measured, as the probe's one pass."""
        batch = step_input.batch
        loader.measured_elements = batch.row_elements * len(batch)
        if not loader.may_probe or loader.probe_result is not None:
            return
        held_bytes = total_bytes(self._runner.optimizer_state())
        with rng.isolated():
            fixed = measure_fixed_memory(self._runner, is_training=True)
        memory = replace(fixed, activations=max(0, bytes_after_forward - fixed.parameters - held_bytes))
        size = round(_padded_size(batch), 6)
        loader.probe_result = ProbeResult(size, size, batch.row_elements, passes=1, recomputes=False, memory=memory)
        if loader.splitter is self._planned_splitter:
            self.probe_result = loader.probe_result

    def set_mode(self, loader: LoaderState, mode: str, batch: Batch, max_part_rows: int | None = None) -> None:
        """Record how a training batch was run. An epoch's short last batch, which may run whole, changes nothing."""
        plan = self.plan
        if plan is None or loader.splitter is not self._planned_splitter:
            return
        if mode != "step" and max_part_rows is None:
            is_short = mode == "whole" or sum(batch.sizes) <= plan.micro_batch
            if is_short and plan.accumulation_steps > 1 and plan.mode:
                return
            self.plan = replace(plan, micro_batch=plan.notional, accumulation_steps=1, mode=mode)
            return
        if max_part_rows is not None and max_part_rows < plan.micro_batch and not batch.has_example_sizes:
            plan = self._solve(batch, plan.notional, max_part_rows)
        group = 1 if loader.splitter is None else loader.splitter.group
        if group > 1 and not batch.has_example_sizes and plan.max_micro_batch >= group:
            whole_groups = self._solve(batch, plan.notional, plan.max_micro_batch // group * group)
            micro_batch = min(plan.notional, math.ceil(whole_groups.micro_batch / group) * group)
            plan = replace(plan, micro_batch=micro_batch, accumulation_steps=whole_groups.accumulation_steps)
        self.plan = replace(plan, mode=mode)

    def limit_evaluation(self, splitter: BatchSplitter) -> None:
        """Limit an evaluation step that has run out of memory to the micro-batch that training had to use."""
        splitter.max_size = min(splitter.max_size, self._max_training_size)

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
        if options.split == "never":
            return BatchSplitter()
        if not step_input.is_training:
            return BatchSplitter(options.max_micro_batch or math.inf)
        equal = options.equal_micro_batches
        if not options.needs_probe:
            return BatchSplitter(options.max_micro_batch or math.inf, options.min_steps, equal)
        splitter = BatchSplitter(equal=equal)
        loader.may_probe = True
        if self.probes_first:
            self._limit_by_probe(loader, splitter, step_input)
        return splitter

    def _limit_by_probe(self, loader: LoaderState, splitter: BatchSplitter, step_input: StepInput) -> None:
        """Limit the splitter to what fits, unless the step cannot be run on made-up rows. It then shrinks by trial."""
        loader.may_probe = False
        batch = step_input.batch
        if batch.why_unsplittable and batch.longest_shared_field is None:
            return
        try:
            result = copy_context().run(self._probe, step_input)
        except DoesNotFitError:
            raise
        except Exception as error:  # If the module itself is at fault, it fails again on the real batch.
            log.debug("The probe was skipped, because the step raised %r.", error)
            return
        loader.probe_result = result
        if result is None:
            loader.has_unfit_row = True
            splitter.max_size = min(splitter.widths(batch))
            return
        if result.recomputes:
            log.info("One example does not fit, so activation checkpointing is on. It costs time, not accuracy.")
        if result.predicted == result.max_micro_batch or result.recomputes:
            loader.record_shortage(result.memory.limit, may_have_passed=loader.batches_seen > 1)
        loader.recomputes = result.recomputes
        splitter.max_size = result.predicted
        splitter.probed_row_elements = result.row_elements

    def _probe(self, step_input: StepInput) -> ProbeResult | None:
        """Measure what fits, on the module's `worst_case_batch` if it has one, or else on this batch."""
        batch = step_input.batch
        worst_case_batch = getattr(self._runner.module, "worst_case_batch", None)
        worst = batch if worst_case_batch is None else batch.with_data(worst_case_batch())

        # Nothing larger than this rank's whole share of a batch needs to be tried.
        max_size = _padded_size(batch)
        if batch.has_example_sizes:
            worst_rows_per_rank = math.ceil(len(worst) / self.world_size)
            max_size = max(max_size, worst_rows_per_rank * max(worst.sizes))

        return Probe(self._runner, step_input, worst).run(max_size or len(batch))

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
        if self.plan is None or self._planned_splitter is None or max_size < self.plan.max_micro_batch:
            self.probe_result = probe_result
            self._planned_splitter = splitter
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
        min_steps = 1 if self._options.split == "never" else self._options.min_steps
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
        return replace(plan, accumulation_steps=steps, unit=unit, mode=self.plan.mode if self.plan else "")


def _padded_size(batch: Batch) -> float:
    """Return the batch's size with every row padded to the widest."""
    return len(batch) * max(batch.sizes)
