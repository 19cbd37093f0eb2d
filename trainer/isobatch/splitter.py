"""Defines `Splitter`, the interface through which an adapter, or a plain loop, uses the core."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from torch import Tensor, nn

from isobatch import rng, transfer
from isobatch.batches import containers
from isobatch.batches.batch import Batch
from isobatch.calls.splitter import suspended
from isobatch.distributed import Shard, shard_of, wait_for_gloo_before_forks
from isobatch.engine.engine import Engine, StepRequest
from isobatch.engine.gradients import add_gradients
from isobatch.options import SplitOptions
from isobatch.runtime import Runtime, Step
from isobatch.step.runner import StepRunner

__all__ = ["Runtime", "SplitOptions", "Splitter", "Step"]


class Splitter:
    """Runs a module's steps on whole batches, cut to fit, to the result that unlimited memory would give.

    On several ranks, each must start with the same weights, and make every call together with the others.
    """

    def __init__(self, module: nn.Module, runtime: Runtime | None = None, options: SplitOptions | None = None) -> None:
        self.runtime = runtime = runtime or Runtime()
        runner = StepRunner(module, runtime, options or SplitOptions())
        if runtime.ranks.size > 1:
            wait_for_gloo_before_forks()
            runtime.ranks.allocate_buffers(runner.parameters(), runtime.device)
            rng.set_state(runtime.ranks.broadcast(rng.get_state()))  # Loaders that each rank reads in full then agree.
        self.engine = Engine(runner)
        self._own_steps = (Step(update, position=(update, 0)) for update in count())

    def backward(self, loss_fn: Callable[[Any], Any], batch: Any, step: Step | None = None) -> Any:
        """Do `loss_fn(batch).backward()` in the memory that there is, and return the whole batch's output.

        `loss_fn` gets a micro-batch on the device, and returns a loss, a dict with the key "loss", or None. `batch` is
        on the host, and is the whole batch or this rank's `Shard`. Without `step`, each call counts as one update.
        """
        earlier = [(each, each.grad) for each in self.engine.runner.parameters() if each.grad is not None]
        earlier_scale = self.runtime.loss_scale if earlier else 1  # Reading the scale waits for the device.
        with suspended():
            output = self.engine.train(self.request(loss_fn, batch, step or next(self._own_steps), is_training=True))
        scale_change = self.runtime.loss_scale / earlier_scale if earlier else 1  # An overflow lowers the scale.
        for parameter, gradient in earlier:
            if scale_change != 1:
                gradient.mul_(scale_change)
            parameter.grad = add_gradients(gradient, parameter.grad)
        return output

    def evaluate(self, step_fn: Callable[[Any], Any], batch: Any, step: Step) -> Any:
        """Return what `step_fn(batch)` would, with no backward pass. The arguments are as for `backward`."""
        with suspended():
            return self.engine.evaluate(self.request(step_fn, batch, step, is_training=False))

    def request(self, step_fn: Callable[[Any], Any], batch: Any, step: Step, is_training: bool) -> StepRequest:
        """Describe a call of `backward` or `evaluate` to the engine, which can also probe it without training."""
        if not isinstance(batch, Shard):
            batch = self.own_rows(batch, step.loader_key) if self.runtime.ranks.size > 1 else Shard(batch)
        move = self.runtime.move_batch or self._move_tensors
        return StepRequest(step, batch, lambda part: step_fn(move(part)), self._backward if is_training else None)

    def own_rows(self, whole: Any, loader_key: Hashable) -> Shard:
        """Return this rank's rows of a whole batch from that loader."""
        runner = self.engine.runner
        batch = Batch(whole, runner.module, self.engine.planner.loader_state(loader_key).layout)
        return shard_of(batch, self.runtime.ranks, runner.options.batch_norm_group or 1)

    def close(self) -> None:
        """Stop limiting the process's memory."""
        self.engine.runner.memory.close()

    def _backward(self, loss: Tensor) -> None:
        self.runtime.backward(self.engine.guard.scale_loss(loss))

    def _move_tensors(self, batch: Any) -> Any:
        return containers.map_tensors(batch, lambda tensor: transfer.to_device(tensor, self.runtime.device))
