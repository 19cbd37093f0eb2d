"""Runs the module's step once on the whole batch, with its layers in parts, and makes room until that fits.

On several ranks, each runs the step on the whole batch. So each backpropagates an equal share of the loss, and the
ranks' gradients add up to the whole.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from isobatch.batches.batch import Batch
from isobatch.batches.rows import copy_fields
from isobatch.dependence import ModeRejected
from isobatch.distributed import Ranks
from isobatch.engine.batch_run import BatchResult, BatchRun, RankReport
from isobatch.engine.oom_retry import start_again, turn_on_activation_checkpointing
from isobatch.layers.splitter import LayerSplitter, RunStepAgain
from isobatch.memory import unless_out_of_memory
from isobatch.step.runner import StepInput, StepRunner
from isobatch.step.snapshot import Snapshot
from isobatch.step.values import Tolerance


class LayersMode:
    """Runs one batch. Raises `ModeRejected` on every rank if it does not fit however finely the layers are split."""

    def __init__(self, runner: StepRunner, ranks: Ranks, run: BatchRun) -> None:
        self._runner = runner
        self._ranks = ranks
        self._run = run
        if run.loader.layer_splitter is None:
            splits_simple_layers = ranks.size > 1 or runner.options.max_micro_batch is not None
            tolerance = Tolerance.of(runner.module)
            run.loader.layer_splitter = LayerSplitter(ranks, tolerance, run.max_rows, splits_simple_layers)
        self._splitter = run.loader.layer_splitter

    def run(self) -> BatchResult:
        """Leave this rank's share of the gradient on the parameters, and return the rest."""
        runner = self._runner
        splitter = self._splitter
        splitter.max_rows = min(splitter.max_row_limit, self._run.max_rows)
        if self._run.loader.is_due_for_check:
            splitter.forget_checks()
        was_checkpointing = runner.activation_checkpointing
        runner.activation_checkpointing = any(self._ranks.gather(was_checkpointing))

        step_input = self._whole_step_input()
        while (result := unless_out_of_memory(partial(self._run_until_settled, step_input))) is None:
            start_again(runner, self._run)
            runner.memory.release()
            self._run.loader.record_shortage(runner.memory.capacity(), may_have_passed=True)
            if not self._make_room(step_input):
                runner.activation_checkpointing = was_checkpointing
                raise ModeRejected
        return result

    def _run_until_settled(self, step_input: StepInput) -> BatchResult:
        while True:
            with suppress(RunStepAgain):
                return self._run_once(step_input)
            start_again(self._runner, self._run)

    def _run_once(self, step_input: StepInput) -> BatchResult:
        runner = self._runner
        ranks = self._ranks
        self._splitter.has_begun_backward = False
        metrics = {name: layer for name, layer in runner.layers.items() if isinstance(layer, Metric)}
        metric_states = Snapshot(metrics if ranks.rank else {})
        runner.start_batch(is_split=False)
        with ranks.failing_together():
            result = runner.run(step_input, step_input.rows, measure=self._run.needs_measuring)
            self._run.read_results([result], runner)
            reports = ranks.exchange(RankReport.of([result], runner, ranks))
        # Torchmetrics adds up the ranks' totals, so only rank 0 keeps the rows that all of them have seen.
        runner.metrics.keep_only_results(metric_states.restore)

        rows_per_rank = math.ceil(step_input.total_rows / ranks.size)
        micro_batches = math.ceil(rows_per_rank / self._splitter.max_rows)
        return BatchResult("layers", micro_batches, result.output, reports[0].loss, reports[0].log_calls, reports)

    def _make_room(self, step_input: StepInput) -> bool:
        """Take the next step that saves memory, and return False if there is none left."""
        splitter = self._splitter
        may_be_a_part = any(self._ranks.gather(splitter.is_in_part or self._splitter.has_begun_backward))
        part_rows = min(splitter.max_rows, math.ceil(step_input.total_rows / self._ranks.size))
        if step_input.split_layers is not None:
            if splitter.keeps_last_part and step_input.is_training:
                splitter.keeps_last_part = False
                return True
            is_cut = part_rows * self._ranks.size < step_input.total_rows
            if (may_be_a_part or not is_cut) and part_rows > 1:
                splitter.max_row_limit = splitter.max_rows = math.ceil(part_rows / 2)
                return True
        return turn_on_activation_checkpointing(self._runner, self._run)

    def _whole_step_input(self) -> StepInput:
        step_input = self._run.step_input
        if self._ranks.size > 1:
            step_input = step_input.with_batch(self._whole_batch())
        split_layers = None
        if self._runner.options.split != "never":
            split_layers = partial(self._splitter.active, step_input.total_rows)
        backward = None if step_input.backward is None else partial(self._backward, step_input.backward)
        return replace(step_input, backward=backward, split_layers=split_layers)

    def _backward(self, backward: Any, loss: Tensor) -> None:
        self._splitter.has_begun_backward = True
        backward(loss / self._ranks.size if self._ranks.size > 1 else loss)

    def _whole_batch(self) -> Batch:
        """Return the same whole batch on every rank. All of them must call this."""
        shard = self._run.shard
        batch = self._run.step_input.batch
        if self._run.is_splittable and not batch.has_split_batch:
            own = None if shard.is_empty else copy_fields(batch.data, copies_tensors=True)  # A view pickles its base.
            return batch.joined([part for part in self._ranks.gather(own) if part is not None])
        # Shards that are padded by themselves, or laid out in an unknown way, cannot be joined.
        whole = None
        if self._ranks.rank == 0:
            whole = batch.data if shard.load_whole is None else shard.load_whole()
            whole = self._runner.module.trainer.precision_plugin.convert_input(whole)
        return batch.with_data(self._ranks.broadcast(whole))
