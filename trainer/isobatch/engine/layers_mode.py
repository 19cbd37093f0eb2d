"""Runs the module's step once on the whole batch, with its layers in parts, with offloading, or with both.

On several ranks, each runs the step on the whole batch, and their gradients must add up to the whole. If they share the
layers' rows, each backpropagates an equal share of the loss. That assumes a backward pass that is linear in the loss's
gradient, so the audit's second way shares nothing. A rank then backpropagates all of the loss, and divides afterwards.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from isobatch import libraries, precision
from isobatch.batches.batch import Batch
from isobatch.dependence import ModeRejected
from isobatch.distributed import join_shards
from isobatch.engine.batch_run import BatchResult, BatchRun, RankReport
from isobatch.engine.gradients import scale_gradients
from isobatch.engine.loader_state import WholeStepFit
from isobatch.engine.oom_retry import rejecting_errors, start_again
from isobatch.layers.splitter import LayerSplitter, RunStepAgain
from isobatch.memory import unless_out_of_memory
from isobatch.offload.offloader import Offloader
from isobatch.offload.stores import StoreFullError
from isobatch.step.activation_checkpointing import can_recompute
from isobatch.step.runner import StepInput, StepRunner
from isobatch.step.snapshot import Snapshot
from isobatch.step.values import Tolerance

_ROOM_GROWTH = 2.5
_MAX_WORKING_ROOM = 20
"""The working room, in multiples of the largest tensor, from which on everything that can be is offloaded."""


class LayersMode:
    """Runs one batch, and makes room until it fits. Raises `ModeRejected` on every rank if nothing makes enough."""

    def __init__(self, runner: StepRunner, run: BatchRun, splits_layers: bool, offloads: bool) -> None:
        self._runner = runner
        self._ranks = runner.ranks
        self._run = run
        self._splits_layers = splits_layers and runner.options.split != "never"
        self._offloads = offloads
        self._fit = run.loader.fits.setdefault((splits_layers, offloads), WholeStepFit())
        assert run.loader.layer_splitter is not None
        self._splitter: LayerSplitter = run.loader.layer_splitter

    def run(self) -> BatchResult:
        """Leave this rank's share of the gradient on the parameters, and return the rest."""
        runner = self._runner
        step_input = self._run.step_input
        if self._ranks.size > 1:
            step_input = step_input.with_batch(self._whole_batch())
        while (result := unless_out_of_memory(partial(self._run_until_settled, step_input))) is None:
            start_again(runner, self._run)
            runner.memory.release()
            self._run.record_shortage(runner)
            if not self._make_room(step_input):
                raise ModeRejected
        return result

    @property
    def _max_rows(self) -> int:
        return min(self._fit.parts.max_rows, self._run.max_rows)

    @property
    def _shares_rows(self) -> bool:
        return self._splits_layers and self._splitter.shares_rows

    def _run_until_settled(self, step_input: StepInput) -> BatchResult:
        splitter = self._splitter
        while True:
            try:
                with suppress(RunStepAgain):
                    return self._run_once(step_input)
            except StoreFullError as error:
                self._run.loader.offload_failure = str(error)
                raise
            except ModeRejected as rejection:
                if rejection.dependence is None:
                    raise
                if self._splits_layers and not splitter.copies_inputs:  # The step may change a layer's input later on.
                    splitter.copies_inputs = True
                elif self._fit.recomputes:
                    raise ModeRejected from None  # Without activation checkpointing it does not fit.
                else:
                    raise
            start_again(self._runner, self._run)

    def _run_once(self, step_input: StepInput) -> BatchResult:
        runner = self._runner
        ranks = self._ranks
        splitter = self._splitter
        splitter.has_begun_backward = splitter.has_new_cut = False
        metrics = libraries.metrics_among(runner.layers)
        metric_states = Snapshot(metrics) if ranks.rank and not runner.options.hides_ranks else None
        runner.start_batch(is_split=False)
        with ranks.failing_together():
            with rejecting_errors(self._splits_layers or self._fit.recomputes or self._run.is_audit):
                result = runner.run(self._configure(step_input), step_input.rows, measure=self._run.needs_measuring)
            if ranks.size > 1 and step_input.is_training and not self._shares_rows:
                scale_gradients(runner.parameters(), 1 / ranks.size)
            self._run.read_results([result], runner)
            reports = ranks.exchange(RankReport.of([result], runner))
        if metric_states is not None:
            # Torchmetrics adds up the ranks' totals, so only rank 0 keeps the rows that all of them have seen.
            runner.metrics.keep_only_results(metric_states.restore)

        micro_batches, max_rows = 1, None
        if self._splits_layers and splitter.has_cut_a_layer:
            max_rows = self._max_rows
            micro_batches = math.ceil(math.ceil(step_input.total_rows / ranks.size) / max_rows)
        if self._splits_layers:
            schedule = self._run.loader.audits
            schedule.has_news = schedule.has_news or splitter.has_new_cut
            schedule.note_variations(splitter.variations)
        mode = "offload" if self._offloads else "layers"
        return BatchResult(mode, micro_batches, result.output, reports[0].loss, reports[0].log_calls, reports, max_rows)

    def _configure(self, step_input: StepInput) -> StepInput:
        """Return the step with what saves memory in it."""
        runner = self._runner
        run = self._run
        split_layers = offloader = None
        if self._splits_layers:
            limits = replace(
                self._fit.parts, max_rows=self._max_rows, shuffle_key=run.shuffle_key, repeats_calls=run.repeats_calls
            )
            split_layers = partial(self._splitter.active, step_input.total_rows, limits, Tolerance.of(runner.bits))
        if self._offloads and step_input.is_training:
            offloader = Offloader(runner.memory, runner.device, runner.parameters(), self._fit.working_room)
        backward = None if step_input.backward is None else partial(self._backward, step_input.backward)
        recomputes = self._fit.recomputes
        return replace(
            step_input, backward=backward, split_layers=split_layers, offloader=offloader, recomputes=recomputes
        )

    def _make_room(self, step_input: StepInput) -> bool:
        """Take the next step that saves memory, and return False if there is none left."""
        fit = self._fit
        splitter = self._splitter
        is_training = step_input.is_training
        if self._offloads and is_training and fit.working_room < math.inf:
            room = fit.working_room * _ROOM_GROWTH
            fit.working_room = room if room < _MAX_WORKING_ROOM else math.inf
            return True
        if self._splits_layers:
            may_be_a_part = any(self._ranks.gather(splitter.is_in_part or splitter.has_begun_backward))
            part_rows = min(self._max_rows, math.ceil(step_input.total_rows / self._ranks.size))
            if fit.parts.keeps_last_part and is_training:
                fit.parts = replace(fit.parts, keeps_last_part=False)
                return True
            is_cut = part_rows * self._ranks.size < step_input.total_rows
            if (may_be_a_part or not is_cut) and part_rows > 1:
                fit.parts = replace(fit.parts, max_rows=math.ceil(part_rows / 2))
                return True
        if self._offloads or fit.recomputes or not is_training or not can_recompute(self._runner.module):
            return False
        fit.recomputes = True
        return True

    def _backward(self, backward: Any, loss: Tensor) -> None:
        self._splitter.has_begun_backward = True
        backward(loss / self._ranks.size if self._shares_rows else loss)

    def _whole_batch(self) -> Batch:
        """Return the same whole batch on every rank. All of them must call this."""
        shard = self._run.shard
        batch = self._run.step_input.batch
        if self._run.is_splittable and not batch.has_split_batch:
            return join_shards(shard, batch, self._ranks)
        # Shards that are padded by themselves, or laid out in an unknown way, cannot be joined.
        whole = None
        if self._ranks.rank == 0:
            whole = batch.data if shard.load_whole is None else shard.load_whole()
            if self._runner.bits == self._runner.runtime.bits:
                whole = self._runner.runtime.convert_input(whole)
            else:
                whole = precision.widen(whole, self._runner.bits)
        return batch.with_data(self._ranks.broadcast(whole))
