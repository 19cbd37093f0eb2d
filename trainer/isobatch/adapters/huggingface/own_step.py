"""Fits the module calls that a subclass's `training_step` makes itself, as when it runs its own backward pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from isobatch import transfer
from isobatch.adapters.huggingface.runtime import TrainerRun
from isobatch.batches import containers
from isobatch.calls.splitter import CallSplitter
from isobatch.plan import BatchPlan

_LOADER_KEY = "calls"
"""The key under which the engine keeps the record of the calls' audits, which a checkpoint then holds."""


class OwnStep:
    """Runs such a step once, on the whole batch, since it may change anything. On several ranks, each runs all of it.

    What the step leaves to Hugging Face's `training_step` is still cut by the engine, and shared among the ranks.
    """

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._engine = run.splitter.engine
        self._calls = CallSplitter(self._engine.runner.options, on_plan=self._set_plan)

    def run(self, training_step: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Return `training_step(inputs)`. It gets the batch on the device, as it would from Accelerate's loader."""
        runner = self._engine.runner
        update = self._calls.updates = self._run.trainer.state.global_step
        with self._calls.intercepting(self._run.models.values()):
            loss = training_step(containers.map_tensors(inputs, lambda each: transfer.to_device(each, runner.device)))
        if self._calls.plan is not None:
            self._calls.updates = update + 1
            self._record_audits()
            gradients = [each.grad for each in runner.parameters() if each.grad is not None]
            self._engine.ranks.copy_from_first([*gradients, *runner.module.buffers()])  # Ranks round differently.
        return loss

    def count_update(self) -> None:
        """Take note that the optimizer has made a step."""
        self._calls.count_update(self._run.splitter.runtime.optimizers[0])

    def close(self) -> None:
        """Stop limiting the process's memory."""
        self._calls.close()

    def _set_plan(self, plan: BatchPlan) -> None:
        if not self._engine.micro_batches:  # Otherwise the engine has a plan of its own.
            self._engine.planner.plan = plan
        self._engine.has_run_training = True

    def _record_audits(self) -> None:
        audited = min(self._engine.ranks.gather(self._calls.audited_updates))
        loader = self._engine.planner.loader_state(_LOADER_KEY)
        loader.is_training = True
        loader.audits.unaudited_since = None
        if audited < self._calls.updates:
            loader.audits.record_skip(audited, "layers")
