"""Defines what the engine gives each way of running a batch, and what it gets back."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from isobatch import batch_norm, transfer
from isobatch.batches.splitter import BatchSplitter
from isobatch.distributed import Shard, gradient_kinds
from isobatch.engine.gradients import GradientMeter
from isobatch.engine.loader_state import LoaderState, WholeStepFit
from isobatch.engine.metric_totals import MetricTotals
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.runtime import Step
from isobatch.step.logs import LogCall
from isobatch.step.metrics import MetricCall
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import Snapshot

_MAX_UNMEASURED_GROWTH = 1.25
"""A batch that is up to this many times as large as one that fitted is run without counting its memory."""


@dataclass
class BatchRun:
    """Holds one notional batch while it is being run."""

    step_input: StepInput
    """This rank's rows of the batch, with the step to run on them."""
    shard: Shard
    loader: LoaderState
    notional: float
    splitter: BatchSplitter | None
    """The splitter that cuts this rank's rows into micro-batches, or None on a rank that has no rows."""
    max_rows: int
    """The most rows that every rank may run together."""
    has_lone_row: bool
    """Whether some rank has just one row."""
    is_splittable: bool
    snapshot: Snapshot
    """The module's state before the batch."""
    step: Step
    has_row_limit: bool
    """Whether the user has limited the size of a pass, on any rank."""
    noise_meter: NoiseMeter | None = None
    gradient_meter: GradientMeter | None = None
    """The meter that measures the gradient as soon as the step has run, if this rank has the whole update's."""
    metric_totals: MetricTotals | None = None
    """The state of the torchmetrics before the batch, if the ranks are hidden from the script."""
    is_audit: bool = False
    """Whether this run is an audit's copy, whose lack of memory changes no plan."""
    shuffle_key: int | None = None
    """If set, the batch is cut otherwise than planned, with its rows shuffled by this key."""
    repeats_calls: bool = False
    """Whether each layer that is split is also computed by another cut, which audits an evaluation step."""
    has_run_out_of_memory: bool = False

    @property
    def part_input(self) -> StepInput:
        """Return the step as it is run whole, or on micro-batches."""
        return replace(self.step_input, recomputes=True) if self.loader.recomputes else self.step_input

    @property
    def can_run_by_step(self) -> bool:
        """Return whether the batch can be cut, if need be with the fields of other lengths whole in each part."""
        longest = self.step_input.batch.longest_shared_field
        may_share = longest is not None and not self.shard.is_whole
        return self.is_splittable or (may_share and not (self.has_row_limit and (longest or 0) > self.max_rows))

    @property
    def elements(self) -> float:
        """Return the number of tensor elements in this rank's rows."""
        return self.step_input.batch.row_elements * len(self.step_input.batch)

    def for_audit(self, shuffle_key: int | None) -> "BatchRun":
        """Return a copy that shares what is known of the step, and learns for itself what fits."""
        splitter = None if self.splitter is None else replace(self.splitter, shuffle_key=shuffle_key)
        fits = {key: replace(fit) for key, fit in self.loader.fits.items()}
        if (True, True) not in fits and (True, False) in fits:  # Offloading keeps to the parts that fit without it.
            fits[True, True] = WholeStepFit(fits[True, False].parts)
        loader = replace(self.loader, splitter=splitter, fits=fits)
        return replace(
            self,
            loader=loader,
            splitter=splitter,
            shuffle_key=shuffle_key,
            is_audit=True,
            noise_meter=None,
            gradient_meter=None,
        )

    def cut_at_least_once(self) -> "BatchRun":
        """Return the same run with at most half of this rank's rows in a part."""
        splitter = None if self.splitter is None else replace(self.splitter, min_steps=max(2, self.splitter.min_steps))
        return replace(self, splitter=splitter, max_rows=min(self.max_rows, math.ceil(self.step_input.total_rows / 2)))

    def record_shortage(self, runner: StepRunner) -> None:
        """Record that memory has run out."""
        self.has_run_out_of_memory = True
        self.loader.record_shortage(runner.memory.capacity(), may_have_passed=True)

    def read_results(self, results: list[MicroBatchResult], runner: StepRunner) -> None:
        """Bring every number that the host needs of the batch to it. This is where the step waits for the device."""
        with transfer.copying_to_host(runner.device) as to_host:
            for result in results:
                result.move_numbers(to_host)
            runner.metrics.move_flags(to_host)
            if self.noise_meter is not None:
                self.noise_meter.move_to_host(to_host)
            if self.gradient_meter is not None:
                self.gradient_meter.measure(to_host)

    @property
    def needs_measuring(self) -> bool:
        """Return whether memory must be counted even with no limit, since nothing has yet shown what fits."""
        return self.is_unlimited and self.elements > _MAX_UNMEASURED_GROWTH * self.loader.measured_elements

    @property
    def is_unlimited(self) -> bool:
        """Return whether neither the user nor the probe has set the size of a micro-batch."""
        splitter = self.splitter
        return splitter is not None and splitter.max_size == float("inf") and splitter.min_steps == 1


@dataclass
class RankReport:
    """Holds what one rank sends to the others after running its micro-batches."""

    loss: float | None = None
    """What the rank adds to the update's loss, or None if it adds nothing."""
    log_calls: list[LogCall] = field(default_factory=list)
    metric_calls: set[MetricCall] = field(default_factory=set)
    prediction_kinds: set[tuple[str, bool]] = field(default_factory=set)
    gradient_kinds: list[str] = field(default_factory=list)
    group_statistics: dict[batch_norm.Call, batch_norm.GroupStatistics] = field(default_factory=dict)

    @classmethod
    def of(cls, results: list[MicroBatchResult], runner: StepRunner) -> "RankReport":
        """Sum up a rank's results in plain numbers, after `BatchRun.read_results`."""
        report = cls(metric_calls=runner.metrics.calls_made(), group_statistics=dict(runner.group_statistics))
        report.prediction_kinds = runner.metrics.prediction_kinds()
        for result in results:
            report.log_calls += result.log_calls
        for call in report.log_calls:
            call.convert_to_numbers()
        losses = [result.loss.item() for result in results if result.loss is not None]
        if losses:
            report.loss = sum(losses)
        if runner.ranks.size > 1:
            report.gradient_kinds = gradient_kinds(runner.parameters())
            report.group_statistics = {call: each.on_host() for call, each in report.group_statistics.items()}
        return report


@dataclass
class BatchResult:
    """Holds what running a whole notional batch gave, apart from this rank's share of the gradient."""

    mode: str
    micro_batches: int
    output: Any
    loss: float | None
    log_calls: list[LogCall]
    """The logging calls of all micro-batches and ranks, which are still to be merged."""
    reports: list[RankReport]
    max_part_rows: int | None = None
    """The most rows in one part of a layer, if layers were split."""
