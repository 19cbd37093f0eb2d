"""Runs the updates of one call of `Trainer.train` through the core, each on the whole notional batch."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from isobatch.adapters.huggingface.one_process import one_process
from isobatch.adapters.huggingface.own_step import OwnStep
from isobatch.adapters.huggingface.runtime import TrainerRun, on_host
from isobatch.adapters.huggingface.subclass import has_own_training_step
from isobatch.engine.optimizer_step import OptimizerStepMemory
from isobatch.errors import UsageError
from isobatch.patching import replaced
from isobatch.runtime import Step

_PATCHED_STEP = (
    "Trainer.training_step has been replaced by code that does not call accelerator.backward exactly once, so it "
    "cannot run on micro-batches. Put that code in the training_step of a subclass instead."
)


class Training:
    """Replaces the forward and backward pass of `Trainer.training_step`, and finds room for the optimizer's step."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._trainer: Any = run.trainer
        self._losses_in_update = 0
        """How often a subclass has called Hugging Face's step in this update."""
        self._is_in_update = False
        self._step_memory = OptimizerStepMemory(run.splitter.engine.runner.memory)
        self._reservation = ExitStack()
        self._own_step = OwnStep(run) if has_own_training_step(run.trainer) else None

    def run_update(self, training_step: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Call the `training_step` of the script's class once, on the whole batch."""
        if self._is_in_update:
            return training_step(inputs)
        self._losses_in_update = 0
        with one_process(self._trainer.accelerator), replaced(self, "_is_in_update", True):
            return training_step(inputs) if self._own_step is None else self._own_step.run(training_step, inputs)

    def backward(self, training_step: Callable[[Any], Any], inputs: Any) -> Tensor:
        """Add the whole batch's gradient to the parameters, and return its loss.

        `training_step` is that of Hugging Face's own class, with the whole batch's `num_items_in_batch`. It runs on
        each micro-batch, where its call of `backward` only hands over the loss.
        """
        trainer = self._trainer

        def compute_loss(micro_batch: Any) -> Tensor:
            losses: list[Tensor] = []
            with self._run.forward_pass(), replaced(trainer.accelerator, "backward", losses.append):
                training_step(micro_batch)
            if len(losses) != 1:
                raise UsageError(_PATCHED_STEP)
            return losses.pop()

        # These are done beforehand, or they would count as changes that the step makes.
        trainer.model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        loss: Tensor = self._run.splitter.backward(compute_loss, on_host(inputs), self._next_step())
        self._run.records.flush()
        return loss

    def reserve_for_optimizer(self) -> None:
        """Hold the memory for the optimizer's step on a GPU, or raise `DoesNotFitError` before any weight moves."""
        runtime = self._run.splitter.runtime
        if runtime.device.type == "cuda":
            self._reservation.enter_context(self._step_memory.reserved(runtime.optimizers[0]))

    def end_update(self) -> None:
        """Give back what `reserve_for_optimizer` holds, once the optimizer has made its step."""
        self._reservation.close()
        if self._own_step is not None:
            self._own_step.count_update()

    def close(self) -> None:
        """End the training, also after an error."""
        self._reservation.close()
        if self._own_step is not None:
            self._own_step.close()

    def _next_step(self) -> Step:
        state = self._trainer.state
        earlier_losses = self._losses_in_update
        self._losses_in_update += 1
        loader_key = ("train", earlier_losses) if earlier_losses else "train"  # Each loss has a plan of its own.
        is_last = state.global_step + 1 >= state.max_steps
        return Step(state.global_step, (state.global_step, earlier_losses), loader_key, is_last)
