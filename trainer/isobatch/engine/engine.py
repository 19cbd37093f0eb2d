"""One Lightning step over all micro-batches and ranks."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isobatch import keyed
from isobatch.batches.batch import LOSS, Batch
from isobatch.distributed import Ranks, Shard, gradient_kinds
from isobatch.engine import split_check
from isobatch.engine.gradients import NonFiniteGuard, inspect
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.engine.oom_retry import run_until_it_fits
from isobatch.engine.planner import LoaderState, Planner, SplitOptions
from isobatch.engine.split_check import SplitCheckResult, spot_check, spot_check_logs
from isobatch.errors import DoesNotFitError, UsageError
from isobatch.step import logs
from isobatch.step.metrics import Call
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner, merged_output
from isobatch.step.snapshot import Snapshot

log = logging.getLogger("isobatch")


@dataclass(frozen=True)
class StepRequest:
    """A call that Lightning, or a module under manual optimisation, wants made on a whole batch."""

    lane: Hashable
    share: Shard
    forward: Callable[[Any], Any]
    backward: Callable[[Tensor], None] | None
    position: tuple[int, ...]
    """Where in the run it is, such as the update's number: what its randomness follows from."""


@dataclass
class _Report:
    """What a rank tells the others after its micro-batches."""

    loss: float | None = None
    entries: list[logs.Entry] = field(default_factory=list)
    metrics: set[Call] = field(default_factory=set)
    gradients: list[str] = field(default_factory=list)
    error: tuple[type[Exception], str] | None = None


class Engine:
    """Ranks meet twice in a step, before and after their micro-batches, so each may run as many as it needs."""

    def __init__(self, runner: StepRunner, settings: SplitOptions, ranks: Ranks, guard: NonFiniteGuard) -> None:
        self.runner, self.ranks, self.guard = runner, ranks, guard
        self.planner = Planner(runner, settings, ranks.size)
        self.split_check_result: SplitCheckResult | None = None
        self.log_name_to_check: str | None = None
        """A logged name that is worth two more passes of evaluation, to check that it does not depend on the split."""
        self.split_dependent_logs: set[str] = set()
        """The logged names that were found to depend on it."""
        self.micro_batches = 0
        """How many this rank ran for the latest update."""
        self.units_seen = 0.0
        self.gradient_norm = 0.0
        """Of the latest update, before clipping."""
        self.noise = NoiseMeter()
        self._checked = self._objective_checked = ranks.rank != 0
        seed = keyed.seed_of(runner.module)
        self._seed = ranks.broadcast(torch.initial_seed() % 2**32 if seed is None and ranks.size > 1 else seed)

    @property
    def noise_scale(self) -> float | None:
        return self.noise.scale

    def prepare(self, step: StepRequest) -> tuple[StepInput, LoaderState, float]:
        """The rank's work, with the targets of all ranks counted, and the notional batch's size."""
        self.runner.survey()
        lane, share = self.planner.loader_state(step.lane), step.share
        batch = Batch(share.data, self.runner.module, lane.layout)
        rows = [] if share.is_empty else list(range(len(batch)))
        counts = batch.count_targets(batch.data, len(batch)) if rows else {}
        tallies = self.ranks.gather((counts, math.fsum(batch.sizes) if rows else 0, share.origin))
        if len({origin for _, _, origin in tallies}) > 1:
            raise UsageError(
                "The ranks' loaders gave different batches. Each must yield the whole notional batch, in the same "
                "order: seed the loader's own randomness alike on all ranks, and do not shard it by rank."
            )
        totals: Counter[str] = Counter()
        for theirs, _, _ in tallies:
            totals.update(theirs)
        key = self._seed
        for coordinate in step.position:
            key = None if key is None else keyed.mix(key, coordinate)
        notional = sum(size for _, size, _ in tallies)
        places = range(share.first_row, share.first_row + len(batch))
        work = StepInput(batch, rows, step.forward, step.backward, dict(totals), places, key)
        return work, lane, notional if batch.has_sizes else int(notional)

    def evaluate(self, step: StepRequest) -> Any:
        work, lane, notional = self.prepare(step)
        parts, reports = self._run(work, lane, notional, self._snapshot())
        self._log(reports)
        if (
            not self._objective_checked
            and self.log_name_to_check is not None
            and split_check.is_averaged(self.log_name_to_check, parts)
        ):
            self._objective_checked = True
            self._note_split_logs(spot_check_logs(self.runner, work, max((part.rows for part in parts), key=len)))
        return merged_output(parts)

    def train(self, step: StepRequest) -> Any:
        """Leave the update's gradient on the parameters, and return what the step would have for the whole batch."""
        work, lane, notional = self.prepare(step)
        parameters, before = self.runner.parameters(), self._snapshot()
        noise = self.noise if step.position[-1] == 0 else None  # of an update's several losses, the first
        while True:
            self.runner.clear_gradients()
            parts, reports = self._run(work, lane, notional, before, noise)
            self.ranks.sum_gradients(parameters, [report.gradients for report in reports])
            losses = [report.loss for report in reports if report.loss is not None]
            finite_loss = math.isfinite(sum(losses))
            norm, finite_gradients = inspect(parameters)
            finite, self.gradient_norm = finite_loss and finite_gradients, norm / self.guard.loss_scale
            if finite or not finite_loss or not self.guard.lower_scale():
                break
            before.restore()
        self._log(reports)
        if not finite:
            before.restore_buffers()
            self.noise.forget()
            self.guard.skip(step.lane, parameters, step.position[0])
        elif losses:
            self.guard.accept(step.lane)
            self.noise.after_update(self.gradient_norm, notional, self.guard.loss_scale)
        else:
            self.guard.blank(parameters)
        self.ranks.copy_from_first(self.runner.module.buffers())
        self.micro_batches = len(parts)
        self.units_seen += notional if step.position[-1] == 0 else 0
        if self.ranks.size == 1 and all(part.output is None for part in parts):
            return None
        return self._output(parts, sum(losses))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.runner.module, self.runner.layers.values())

    def _run(
        self, work: StepInput, lane: LoaderState, notional: float, before: Snapshot, noise: NoiseMeter | None = None
    ) -> tuple[list[MicroBatchResult], list[_Report]]:
        """Run this rank's rows, then meet the other ranks. If one has failed, all fail, so none is left waiting."""
        try:
            parts = self._run_here(work, lane, notional, before, noise)
        except Exception as error:
            kind = type(error) if isinstance(error, UsageError | DoesNotFitError) else RuntimeError
            self.ranks.gather(_Report(error=(kind, f"Rank {self.ranks.rank} failed: {error}")))
            raise
        losses = [part.loss for part in parts if part.loss is not None]
        entries = [entry for part in parts for entry in part.entries]
        for entry in entries:
            entry.settle()
        report = _Report(sum(loss.item() for loss in losses) if losses else None, entries, self.runner.metrics.called())
        if self.ranks.size > 1:
            report.gradients = gradient_kinds(self.runner.parameters())
        reports = self.ranks.gather(report)
        if failure := next((report.error for report in reports if report.error), None):
            raise failure[0](failure[1])
        return parts, reports

    def _run_here(
        self, work: StepInput, lane: LoaderState, notional: float, before: Snapshot, noise: NoiseMeter | None
    ) -> list[MicroBatchResult]:
        if not work.rows:
            self.runner.metrics.begin(is_split=True)
            return []
        plan, training = self.planner.plan, work.backward is not None
        cutter = self.planner.splitter_for(lane, work, notional)
        if self.planner.plan != plan and self.ranks.rank == 0:
            log.info("%s", self.planner.plan, extra={"is_plan": True})
        if training and not self._checked:
            self._checked = True
            with self.guard.preserve_loss_scale():
                self.split_check_result = spot_check(self.runner, work, cutter, self.guard.lower_scale)
            self._note_split_logs(self.split_check_result.logged if self.split_check_result else ())
        parts, replayed = run_until_it_fits(self.runner, work, cutter, before, self.ranks.size > 1, noise)
        if replayed and training:
            self.planner.shrunk(cutter, work.batch)
            log.info("Ran out of memory, and ran the same batch again in %d micro-batches.", len(parts))
        return parts

    def _note_split_logs(self, names: tuple[str, ...]) -> None:
        if names:
            self.split_dependent_logs.update(names)
            log.warning("Warning: %s", split_check.explain_differing_logs(names))

    def _log(self, reports: list[_Report]) -> None:
        metrics = self.runner.metrics
        metrics.settle({call for report in reports for call in report.metrics})
        entries = [entry for report in reports for entry in report.entries]
        logs.emit(self.runner.module, entries, metrics, self.ranks.rank, self.ranks.size)

    def _output(self, parts: list[MicroBatchResult], total: float) -> Any:
        dtype = next((part.loss.dtype for part in parts if part.loss is not None), None)
        loss = torch.tensor(total, dtype=dtype or torch.float32, device=self.runner.module.device)
        only_losses = all(part.output is None or isinstance(part.output, Tensor) for part in parts)
        return loss if only_losses else {**merged_output(parts), LOSS: loss}

    verdict: Any = property(
        lambda s: s.split_check_result, lambda s, v: setattr(s, "split_check_result", v)
    )  # OLD NAME
    objective: Any = property(
        lambda s: s.log_name_to_check, lambda s, v: setattr(s, "log_name_to_check", v)
    )  # OLD NAME
    split_logs: Any = property(
        lambda s: s.split_dependent_logs, lambda s, v: setattr(s, "split_dependent_logs", v)
    )  # OLD NAME


Step = StepRequest  # OLD NAME
