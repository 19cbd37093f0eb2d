"""Runs one Lightning step on a whole notional batch, over all its micro-batches and ranks.

For an update with n targets, of which a micro-batch has n_i:

    gradient = sum over ranks and micro-batches of the gradient of (the micro-batch's mean loss * n_i / n)

`Engine.prepare` counts n, `StepRunner.run` adds one term, and `Engine.train` sums over the ranks.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isobatch import keyed
from isobatch.batches.batch import LOSS, Batch, TargetCounts
from isobatch.batches.splitter import BatchSplitter
from isobatch.distributed import Ranks, Shard, gradient_kinds
from isobatch.engine import split_check
from isobatch.engine.gradients import NonFiniteGuard, check_gradients
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.engine.oom_retry import run_with_oom_retry
from isobatch.engine.planner import LoaderState, Planner, SplitOptions
from isobatch.errors import DoesNotFitError, UsageError
from isobatch.step import logs
from isobatch.step.metrics import MetricCall
from isobatch.step.outputs import merge_outputs
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import Snapshot

log = logging.getLogger("isobatch")


@dataclass(frozen=True)
class StepRequest:
    """Describes a step that Lightning, or a module under manual optimisation, wants run on a whole batch."""

    loader_key: Hashable
    """Names the kind of step and its loader, such as training or the second validation loader."""
    shard: Shard
    """This rank's rows of the batch."""
    forward: Callable[[Any], Any]
    """Moves a micro-batch to the device and runs the module's step on it."""
    backward: Callable[[Tensor], None] | None
    """Adds a loss's gradient to the parameters. None in evaluation."""
    position: tuple[int, ...]
    """Where in the run the step is, from which its random numbers are derived.

    In training, that is the number of the update and how many `accumulate` calls came before in the same step.
    """


@dataclass
class _RankReport:
    """Holds what one rank sends to the others after running its micro-batches."""

    loss: float | None = None
    """What the rank adds to the update's loss, or None if it adds nothing."""
    log_calls: list[logs.LogCall] = field(default_factory=list)
    metric_calls: set[MetricCall] = field(default_factory=set)
    gradient_kinds: list[str] = field(default_factory=list)
    error: tuple[type[Exception], str] | None = None
    """If the rank failed, the class and the message of the error for the other ranks to raise."""


class Engine:
    """Runs training and evaluation steps so that they give what they would on the whole batch at once.

    The ranks communicate only before and after their micro-batches, so each may run as many as its memory needs.
    """

    def __init__(self, runner: StepRunner, options: SplitOptions, ranks: Ranks, guard: NonFiniteGuard) -> None:
        self.runner = runner
        self.ranks = ranks
        self.guard = guard
        self.planner = Planner(runner, options, ranks.size)

        self.units_seen = 0.0
        """The data trained on so far by all ranks, in the notional batch's unit."""
        self.micro_batches = 0
        """How many micro-batches this rank ran for the latest update."""
        self.gradient_norm = 0.0
        """The norm of the latest update's gradient, before clipping."""
        self._noise_meter = NoiseMeter()

        self.split_check_result: split_check.SplitCheckResult | None = None
        """Whether the first training batch gave the same gradient at two splits."""
        self.log_name_to_check: str | None = None
        """If set, the first evaluation step that logs this name as a mean runs twice more, to compare two splits."""
        self.split_dependent_logs: set[str] = set()
        """The logged names whose values were found to depend on the split."""
        self._must_check_training = ranks.rank == 0
        self._must_check_evaluation = ranks.rank == 0

        seed = keyed.seed_of(runner.module)
        if seed is None and ranks.size > 1:  # Ranks that were seeded alike would all draw the same dropout masks.
            seed = torch.initial_seed() % 2**32
        self._seed = ranks.broadcast(seed)

    @property
    def noise_scale(self) -> float | None:
        """Return the estimate of the gradient noise scale, or None if there is none yet."""
        return self._noise_meter.noise_scale

    def train(self, request: StepRequest) -> Any:
        """Leave the whole batch's gradient on the parameters, and return the step's output for the whole batch.

        An update whose loss or gradient is not finite is skipped. Raises a `DivergedError` after many in a row.
        """
        step_input, loader, notional = self.prepare(request)
        parameters = self.runner.parameters()
        snapshot = self._take_snapshot()
        is_first_loss = request.position[-1] == 0  # Under manual optimisation, one batch may give several losses.
        noise_meter = self._noise_meter if is_first_loss else None

        while True:
            self.runner.clear_gradients()
            results, reports = self._run_on_all_ranks(step_input, loader, notional, snapshot, noise_meter)
            self.ranks.sum_gradients(parameters, [report.gradient_kinds for report in reports])
            rank_losses = [report.loss for report in reports if report.loss is not None]
            loss = sum(rank_losses)

            scaled_norm, gradients_are_finite = check_gradients(parameters)
            self.gradient_norm = scaled_norm / self.guard.loss_scale
            overflowed = math.isfinite(loss) and not gradients_are_finite
            if not overflowed or not self.guard.lower_scale():
                break
            snapshot.restore()  # Run the same batch again, at the lower fp16 loss scale.

        self._log(reports)
        if not math.isfinite(loss) or not gradients_are_finite:
            snapshot.restore_buffers()
            self._noise_meter.discard_update()
            self.guard.skip_update(request.loader_key, parameters, update=request.position[0])
        elif rank_losses:
            self.guard.accept_update(request.loader_key)
            self._noise_meter.record_update(self.gradient_norm, notional, self.guard.loss_scale)
        else:  # The batch has no targets, or the step returned None.
            self.guard.discard_gradients(parameters)
        self.ranks.copy_from_first(self.runner.module.buffers())

        self.micro_batches = len(results)
        if is_first_loss:
            self.units_seen += notional
        return self._training_output(results, loss)

    def evaluate(self, request: StepRequest) -> Any:
        """Run a validation or test step, log the whole batch's values, and return the output for this rank's rows."""
        step_input, loader, notional = self.prepare(request)
        results, reports = self._run_on_all_ranks(step_input, loader, notional, self._take_snapshot(), None)
        self._log(reports)
        if self._must_check_evaluation:
            self._check_evaluation_split(step_input, results)
        return merge_outputs(results)

    def prepare(self, request: StepRequest) -> tuple[StepInput, LoaderState, float]:
        """Count the targets of all ranks. Return the step's input, its loader's state and the notional batch's size."""
        self.runner.refresh_layers()
        loader = self.planner.loader_state(request.loader_key)
        shard = request.shard
        batch = Batch(shard.data, self.runner.module, loader.layout)
        rows = [] if shard.is_empty else list(range(len(batch)))
        total_targets, notional = self._count_on_all_ranks(shard, batch, rows)
        step_input = StepInput(
            batch,
            rows,
            request.forward,
            request.backward,
            total_targets,
            global_rows=range(shard.first_row, shard.first_row + len(batch)),
            rng_key=self._rng_key(request.position),
        )
        return step_input, loader, notional

    def _count_on_all_ranks(self, shard: Shard, batch: Batch, rows: list[int]) -> tuple[TargetCounts, float]:
        """Return the notional batch's targets and its size. Raises a `UsageError` if the ranks' batches differ."""
        own_targets = batch.count_targets(batch.data, len(batch)) if rows else {}
        own_size = math.fsum(batch.sizes) if rows else 0
        gathered = self.ranks.gather((own_targets, own_size, shard.origin))
        targets_by_rank, sizes, checksums = zip(*gathered, strict=True)
        if len(set(checksums)) > 1:
            raise UsageError(
                "The ranks' loaders gave different batches. Each must yield the whole notional batch, in the same "
                "order: seed the loader's own randomness alike on all ranks, and do not shard it by rank."
            )
        total_targets: Counter[str] = Counter()
        for targets in targets_by_rank:
            total_targets.update(targets)
        notional = sum(sizes) if batch.has_example_sizes else int(sum(sizes))
        return dict(total_targets), notional

    def _rng_key(self, position: tuple[int, ...]) -> int | None:
        """Return the key of a step's random numbers, or None if the step draws them as in plain Lightning."""
        if self._seed is None:
            return None
        key = self._seed
        for coordinate in position:
            key = keyed.mix(key, coordinate)
        return key

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self.runner.module, self.runner.layers.values())

    def _run_on_all_ranks(
        self,
        step_input: StepInput,
        loader: LoaderState,
        notional: float,
        snapshot: Snapshot,
        noise_meter: NoiseMeter | None,
    ) -> tuple[list[MicroBatchResult], list[_RankReport]]:
        """Run this rank's micro-batches, and return their results with every rank's report.

        If one rank fails, all of them raise, so that none is left waiting.
        """
        try:
            if step_input.rows:
                splitter = self._choose_splitter(step_input, loader, notional)
                results = run_with_oom_retry(self.runner, self.planner, splitter, step_input, snapshot, noise_meter)
            else:
                self.runner.metrics.start_batch(is_split=True)
                results = []
        except Exception as error:
            error_class = type(error) if isinstance(error, UsageError | DoesNotFitError) else RuntimeError
            self.ranks.gather(_RankReport(error=(error_class, f"Rank {self.ranks.rank} failed: {error}")))
            raise
        reports = self.ranks.gather(self._make_report(results))
        for report in reports:
            if report.error is not None:
                reported_class, message = report.error
                raise reported_class(message)
        return results, reports

    def _choose_splitter(self, step_input: StepInput, loader: LoaderState, notional: float) -> BatchSplitter:
        """Return the loader's splitter. Announce a new plan, and check the split on the first training batch."""
        previous_plan = self.planner.plan
        splitter = self.planner.splitter_for(loader, step_input, notional)
        if self.planner.plan != previous_plan and self.ranks.rank == 0:
            log.info("%s", self.planner.plan, extra={"is_plan": True})
        if self._must_check_training and step_input.is_training:
            self._check_training_split(step_input, splitter)
        return splitter

    def _make_report(self, results: list[MicroBatchResult]) -> _RankReport:
        """Sum up this rank's results in plain numbers. This is where the step waits for the device."""
        report = _RankReport(metric_calls=self.runner.metrics.calls_made())
        for result in results:
            report.log_calls += result.log_calls
        for call in report.log_calls:
            call.convert_to_numbers()
        losses = [result.loss.item() for result in results if result.loss is not None]
        if losses:
            report.loss = sum(losses)
        if self.ranks.size > 1:
            report.gradient_kinds = gradient_kinds(self.runner.parameters())
        return report

    def _log(self, reports: list[_RankReport]) -> None:
        """Make the step's `self.log` calls, with the values of all micro-batches and ranks merged."""
        metric_calls = set()
        log_calls = []
        for report in reports:
            metric_calls |= report.metric_calls
            log_calls += report.log_calls
        self.runner.metrics.finish_batch(metric_calls)
        logs.log_merged(self.runner.module, log_calls, self.runner.metrics, self.ranks.rank, self.ranks.size)

    def _training_output(self, results: list[MicroBatchResult], loss: float) -> Any:
        """Return what `training_step` would have for the whole batch: None, the loss, or a dict that holds it."""
        outputs = [result.output for result in results if result.output is not None]
        if not outputs and self.ranks.size == 1:  # Of several ranks, each must step, since another may have a loss.
            return None
        dtype = next((result.loss.dtype for result in results if result.loss is not None), torch.float32)
        loss_tensor = torch.tensor(loss, dtype=dtype, device=self.runner.module.device)
        if all(isinstance(output, Tensor) for output in outputs):
            return loss_tensor
        return {**merge_outputs(results), LOSS: loss_tensor}

    def _check_training_split(self, step_input: StepInput, splitter: BatchSplitter) -> None:
        """Warn if the gradient or a logged value depends on the split."""
        self._must_check_training = False
        with self.guard.preserve_loss_scale():
            result = split_check.spot_check(self.runner, step_input, splitter, self.guard.lower_scale)
        self.split_check_result = result
        if result is not None:
            self._warn_of_split_dependent_logs(result.logged)

    def _check_evaluation_split(self, step_input: StepInput, results: list[MicroBatchResult]) -> None:
        """If this step logs `log_name_to_check` as a mean, warn of any logged value that depends on the split."""
        if self.log_name_to_check is None or not split_check.is_logged_as_mean(self.log_name_to_check, results):
            return
        self._must_check_evaluation = False
        largest_micro_batch = max((result.rows for result in results), key=len)
        names = split_check.spot_check_logs(self.runner, step_input, largest_micro_batch)
        self._warn_of_split_dependent_logs(names)

    def _warn_of_split_dependent_logs(self, names: tuple[str, ...]) -> None:
        if names:
            self.split_dependent_logs.update(names)
            log.warning("Warning: %s", split_check.explain_differing_logs(names))
