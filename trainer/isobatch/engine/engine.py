"""Runs one training or evaluation step on a whole notional batch, over all its micro-batches and ranks."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isobatch import batch_norm, keyed, rng, transfer
from isobatch.batches.batch import LOSS, Batch, TargetCounts
from isobatch.distributed import Ranks, Shard
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.gradients import GradientMeter, NonFiniteGuard
from isobatch.engine.loader_state import LoaderState
from isobatch.engine.metric_totals import MetricTotals
from isobatch.engine.modes import Modes
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.engine.oom_retry import start_again
from isobatch.engine.planner import Planner
from isobatch.errors import DoesNotFitError, InexactSplitError, UsageError
from isobatch.layers.splitter import LayerSplitter
from isobatch.memory import is_out_of_memory
from isobatch.runtime import Step
from isobatch.step import logs
from isobatch.step.runner import StepInput, StepRunner

log = logging.getLogger("isobatch")

_MIN_FULL_BATCH_SHARE = 0.9


@dataclass(frozen=True)
class StepRequest:
    """Describes a step that is to be run on a whole batch."""

    step: Step
    shard: Shard
    """This rank's rows of the batch."""
    forward: Callable[[Any], Any]
    """Moves a micro-batch to the device and runs the module's step on it."""
    backward: Callable[[Tensor], None] | None
    """Adds a loss's gradient to the parameters. None in evaluation."""

    @property
    def is_first_loss(self) -> bool:
        """Return False for the later losses that one batch may give under manual optimisation."""
        return self.step.position[-1] == 0


class Engine:
    """Runs training and evaluation steps so that they give what they would on the whole batch at once."""

    def __init__(self, runner: StepRunner) -> None:
        self.runner = runner
        self.ranks = runner.ranks
        self.guard = NonFiniteGuard(runner.runtime.scaler)
        self.planner = Planner(runner)
        self.modes = Modes(runner, self.planner)

        self.units_seen = 0.0
        """The data trained on so far by all ranks, in the notional batch's unit."""
        self.micro_batches = 0
        """How many micro-batches this rank ran for the latest update."""
        self.gradient_norm = 0.0
        """The norm of the latest update's gradient, before clipping."""
        self.has_run_training = False
        self._replicated_stages: set[bool] = set()
        self._noise_meter = NoiseMeter()
        self._announced_plan = ""

        module_seed = keyed.seed_of(runner.module)
        self._has_module_seed = module_seed is not None
        self._seed = self.ranks.broadcast(torch.initial_seed() % 2**32 if module_seed is None else module_seed)

    @property
    def noise_scale(self) -> float | None:
        """Return the estimate of the gradient noise scale, or None if there is none yet."""
        return self._noise_meter.noise_scale

    @property
    def hides_ranks(self) -> bool:
        """Return whether there are several ranks, each of which must leave its module as one device would."""
        return self.runner.options.hides_ranks

    @property
    def state_ranks(self) -> Ranks:
        """Return the ranks over which the module's torchmetrics are spread. Hidden ranks each hold all of them."""
        return Ranks() if self.hides_ranks else self.ranks

    def has_replicated_steps(self, in_training: bool) -> bool:
        """Return whether every rank has run a training or else an evaluation step on a whole batch.

        All have then collected the same outputs.
        """
        return in_training in self._replicated_stages

    def use_seed(self, seed: int) -> None:
        """Derive the steps' random numbers from this seed, unless `keyed_dropout` has given the module its own."""
        if not self._has_module_seed:
            self._seed = seed % 2**32

    def key_of(self, *position: int) -> int:
        """Return the number from which the random draws of the step at that position are derived."""
        return rng.key_of(self._seed, *position)

    def train(self, request: StepRequest) -> Any:
        """Leave the whole batch's gradient on the parameters, and return the step's output for the whole batch.

        An update whose loss or gradient is not finite is skipped. Raises a `DivergedError` after many in a row.
        """
        run, result = self._run_when_it_fits(request, self._compute_gradient)
        parameters = self.runner.parameters()
        meter = self._gradient_meter
        loss = result.loss or 0.0
        self.gradient_norm = meter.norm

        self._finish(run, result)
        self._announce_plan(run, result)
        if not math.isfinite(loss) or not meter.is_finite():
            run.snapshot.restore_buffers()
            self._noise_meter.discard_update()
            self.guard.skip_update(request.step.loader_key, parameters, update=request.step.update)
        elif result.loss is not None:
            self.guard.accept_update(request.step.loader_key)
            self._noise_meter.record_update(self.gradient_norm, run.notional, meter.loss_scale)
        else:  # The batch has no targets, or the step returned None.
            self.guard.discard_gradients(parameters)
        if self.ranks.size > 1:
            self.ranks.copy_from_first(self.runner.module.buffers())

        self.has_run_training = True
        self.micro_batches = result.micro_batches
        if request.is_first_loss:
            self.units_seen += run.notional
        return self._training_output(result.output, loss)

    def evaluate(self, request: StepRequest) -> Any:
        """Run a validation or test step, log the whole batch's values, and return the step's output."""
        run, result = self._run_when_it_fits(request, self.modes.run)
        self._finish(run, result)
        return result.output

    def prepare(self, request: StepRequest, planned_notional: float | None = None) -> BatchRun:
        """Count the rows and targets of all ranks, and plan the batch. That may run the probe.

        `planned_notional` is the size to plan for, if this engine's rank stands in for one of several.
        """
        self.runner.refresh_layers()
        loader = self.planner.loader_state(request.step.loader_key)
        shard = request.shard
        batch = Batch(shard.data, self.runner.module, loader.layout)
        rows = [] if shard.is_empty else list(range(len(batch)))
        total_targets, row_counts, notional = self._count_on_all_ranks(shard, batch, rows)
        self._grow_if_memory_has_returned(loader, notional, is_training=request.backward is not None)
        step_input = StepInput(
            batch,
            rows,
            request.forward,
            request.backward,
            total_targets,
            total_rows=sum(row_counts),
            global_rows=range(shard.first_row, shard.first_row + len(batch)),
            rng_key=self.key_of(*request.step.position),
            discards_inner_gradients=request.step.discards_inner_gradients,
        )

        loader.batches_seen += 1
        loader.is_training = step_input.is_training
        options = self.runner.options
        if loader.layer_splitter is None:
            splits_simple_layers = self.ranks.size > 1 or options.limits_rows
            loader.layer_splitter = LayerSplitter(self.ranks, splits_simple_layers, self.hides_ranks)
        with self.ranks.failing_together():
            splitter = self.planner.splitter_for(loader, step_input, planned_notional or notional) if rows else None
            max_rows = sys.maxsize if splitter is None else splitter.max_rows(batch)
            by_rank = self.ranks.exchange((max_rows, batch.why_unsplittable is None, options.limits_rows))
        return BatchRun(
            step_input,
            shard,
            loader,
            notional,
            splitter,
            max_rows=min(limit for limit, _, _ in by_rank),
            has_lone_row=1 in row_counts,
            is_splittable=all(is_splittable for _, is_splittable, _ in by_rank),
            # The first batch shows what the step writes, so that later ones need copy only that.
            snapshot=self.runner.take_snapshot(is_thorough=loader.batches_seen == 1),
            step=request.step,
            has_row_limit=any(has_limit for _, _, has_limit in by_rank),
            noise_meter=self._noise_meter if step_input.is_training and request.is_first_loss else None,
            metric_totals=MetricTotals(self.runner.layers) if self.hides_ranks else None,
        )

    def _run_when_it_fits(
        self, request: StepRequest, run_batch: Callable[[BatchRun], BatchResult]
    ) -> tuple[BatchRun, BatchResult]:
        """Plan a batch and run it. If it cannot fit because of another process, wait a while, and try again."""
        memory = self.runner.memory
        while True:
            run = None
            try:
                run = self.prepare(request)
                return run, run_batch(run)
            except Exception as error:
                # All ranks raise a `DoesNotFitError` together, which is not so of a small allocation between passes.
                is_short = isinstance(error, DoesNotFitError) or (self.ranks.size == 1 and is_out_of_memory(error))
                if not is_short or isinstance(error, InexactSplitError):
                    raise
                if not any(self.ranks.gather(memory.wait_for_other_processes())):
                    if memory.taken_bytes():
                        raise memory.does_not_fit(str(error)) from None
                    raise
            if run is not None:
                start_again(self.runner, run)
            self.planner.plan_again(self.planner.loader_state(request.step.loader_key), request.backward is not None)

    def _compute_gradient(self, run: BatchRun) -> BatchResult:
        """Leave the whole batch's gradient on the parameters, and measure it."""
        parameters = self.runner.parameters()
        device = self.runner.device
        meter = self._gradient_meter = GradientMeter(parameters, self.guard, device)
        if self.ranks.size == 1:
            run.gradient_meter = meter
        while True:
            self.runner.clear_gradients()
            result = self.modes.run(run)
            if self.ranks.size > 1:
                with transfer.copying_to_host(device) as to_host:
                    meter.measure(to_host)
            overflowed = math.isfinite(result.loss or 0.0) and not meter.is_finite()
            if not overflowed or not self.guard.lower_scale():
                return result
            start_again(self.runner, run)  # Run the same batch again, at the lower fp16 loss scale.

    def _grow_if_memory_has_returned(self, loader: LoaderState, notional: float, is_training: bool) -> None:
        """Plan the loader again if any rank's GPU has more room than it had. A short last batch will not do."""
        loader.largest_notional = max(loader.largest_notional, notional)
        if self.runner.device.type != "cuda" or notional < _MIN_FULL_BATCH_SHARE * loader.largest_notional:
            return
        if any(self.ranks.gather(loader.may_grow(self.runner.memory.capacity))):
            self.planner.plan_again(loader, is_training)

    def _count_on_all_ranks(self, shard: Shard, batch: Batch, rows: list[int]) -> tuple[TargetCounts, list[int], float]:
        """Return the notional batch's targets, each rank's rows, and its size. Raises if the ranks' batches differ."""
        counts_own = bool(rows) and not (shard.is_whole and self.ranks.rank)
        own_targets = batch.count_targets(batch.data, len(batch)) if counts_own else {}
        own_size = math.fsum(batch.sizes) if counts_own else 0
        gathered = self.ranks.gather((own_targets, len(rows) if counts_own else 0, own_size, shard.origin))
        targets_by_rank, row_counts, sizes, checksums = zip(*gathered, strict=True)
        if len(set(checksums)) > 1:
            raise UsageError(
                "The ranks' loaders gave different batches. Each must yield the whole notional batch, in the same "
                "order: seed the loader's own randomness alike on all ranks, and do not shard it by rank."
            )
        total_targets: Counter[str] = Counter()
        for targets in targets_by_rank:
            total_targets.update(targets)
        notional = sum(sizes) if batch.has_example_sizes else int(sum(sizes))
        return dict(total_targets), list(row_counts), notional

    def _finish(self, run: BatchRun, result: BatchResult) -> None:
        """Log the whole batch's values, and move BatchNorm's running statistics."""
        runner = self.runner
        if run.metric_totals is not None and result.mode == "step":
            run.metric_totals.add_up(self.ranks)
        with runner.runtime.syncing_metrics():
            runner.metrics.finish_batch(set().union(*(report.metric_calls for report in result.reports)))
        logs.log_merged(result.log_calls, runner.metrics, run.is_splittable, runner.runtime.log)
        batch_norm.update_running_statistics(runner.layers, [report.group_statistics for report in result.reports])
        for replay in run.snapshot.replays:
            replay.finish_batch()
        runner.written_paths |= run.snapshot.written_paths()
        if result.mode != "step" and self.ranks.size > 1:
            self._replicated_stages.add(run.step_input.is_training)

    def _announce_plan(self, run: BatchRun, result: BatchResult) -> None:
        """Put the mode in the plan, and print the plan if it has changed."""
        named = self.runner.options.split
        shown_mode = {"auto": result.mode, "never": "whole"}.get(named, named)
        self.planner.set_mode(run.loader, shown_mode, run.step_input.batch, result.max_part_rows)
        plan = self.planner.plan
        if plan is not None and str(plan) != self._announced_plan and self.ranks.rank == 0:
            self._announced_plan = str(plan)
            log.info("%s", plan, extra={"is_plan": True})

    def _training_output(self, output: Any, loss: float) -> Any:
        """Return what the step would have for the whole batch: None, the loss, or a dict that holds it."""
        if output is None and self.ranks.size == 1:  # Of several ranks, each must step, since another may have a loss.
            return None
        own_loss = output.get(LOSS) if isinstance(output, Mapping) else output
        dtype = torch.float32
        if isinstance(own_loss, Tensor) and own_loss.is_floating_point():
            dtype = own_loss.dtype
        loss_tensor = transfer.to_device(torch.tensor(loss, dtype=dtype), self.runner.device)
        return {**output, LOSS: loss_tensor} if isinstance(output, Mapping) else loss_tensor
