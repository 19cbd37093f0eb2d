"""Replaces the forward and backward pass of `Trainer.training_step` with the core's, on the whole notional batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from isobatch.adapters.huggingface.runtime import TrainerRun
from isobatch.patching import replaced
from isobatch.runtime import Step


def run_training_step(
    run: TrainerRun, training_step: Callable[..., Any], model: nn.Module, inputs: Any, items: Any, earlier_losses: int
) -> Tensor:
    """Add the whole batch's gradient to the parameters, and return its loss.

    Args:
        training_step: The method of Hugging Face's own class. Its call of `backward` only hands over the loss.
        items: The whole batch's `num_items_in_batch`, which every micro-batch is given.
        earlier_losses: How often a subclass has called the method before in this update.
    """
    trainer = run.trainer
    state = trainer.state

    def compute_loss(micro_batch: Any) -> Tensor:
        losses: list[Tensor] = []
        with run.forward_pass(), replaced(trainer.accelerator, "backward", lambda loss, **_: losses.append(loss)):
            training_step(model, micro_batch, items)
        return losses.pop()

    # These are done beforehand, or they would count as changes that the step makes.
    model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
    step = Step(
        state.global_step,
        position=(state.global_step, earlier_losses),
        loader_key=("train", earlier_losses) if earlier_losses else "train",
        is_last=state.global_step + 1 >= state.max_steps,
    )
    loss: Tensor = run.splitter.backward(compute_loss, inputs, step)
    run.records.flush()
    return loss
