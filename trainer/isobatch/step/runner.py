"""Runs one micro-batch forward and backward, and leaves nothing on the device but gradients and scalars."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from isobatch import _compat, keyed
from isobatch.activation_checkpointing import recomputing
from isobatch.batches import containers
from isobatch.batches.batch import Batch, TargetCounts
from isobatch.batches.splitter import Split
from isobatch.memory import Memory
from isobatch.step import logs
from isobatch.step.loss import check_terms_add_up, weighted_loss
from isobatch.step.metrics import BatchMetrics


@dataclass(frozen=True)
class StepInput:
    """Holds this rank's rows of a notional batch, and what to run on each micro-batch of them."""

    batch: Batch
    rows: list[int]
    """The rows of `batch` to run: all of them, or none on a rank that the notional batch had no row for."""
    forward: Callable[[Any], Any]
    """Moves a micro-batch to the device and runs the module's step on it."""
    backward: Callable[[Tensor], None] | None
    """Adds a loss's gradient to the parameters. None in evaluation."""
    total_targets: TargetCounts = field(default_factory=dict)
    """The targets of the whole update, on all ranks."""
    global_rows: Sequence[int] = ()
    """The index of each row of `batch` in the notional batch."""
    rng_key: int | None = None
    """What the step's random numbers are derived from. None leaves torch's generators alone, as Lightning does."""
    rng_stream: int = 0
    """Selects other draws from torch's generators for the same key. It does not change keyed dropout."""

    @property
    def is_training(self) -> bool:
        """Return whether the step has a backward pass."""
        return self.backward is not None

    def target_share(self, targets: TargetCounts) -> float:
        """Return the share of the update's targets that `targets` make up, over all the terms of the loss."""
        return sum(targets.values()) / (sum(self.total_targets.values()) or 1)

    def forward_only(self) -> "StepInput":
        """Return the same step without its backward pass."""
        return replace(self, backward=None)

    def with_batch(self, batch: Batch, global_rows: Sequence[int] | None = None) -> "StepInput":
        """Return the same step on another batch, which is taken to be a whole update."""
        return replace(
            self,
            batch=batch,
            rows=list(range(len(batch))),
            total_targets=batch.count_targets(batch.data, len(batch)),
            global_rows=global_rows or range(len(batch)),
        )


@dataclass
class MicroBatchResult:
    """Holds what running one micro-batch gave, apart from the gradient, which is on the parameters."""

    rows: list[int]
    targets: TargetCounts
    output: Any
    """What the step returned, without its graph. Every tensor but a scalar is on the host."""
    loss: Tensor | None
    """What the micro-batch adds to the update's loss. None in evaluation, or if it adds nothing."""
    log_calls: list[logs.LogCall]
    bytes_after_forward: int
    """The memory in use between forward and backward, or 0 if it was not measured."""


class StepRunner:
    """Runs a module's step on one micro-batch at a time.

    Attributes:
        layers: The module and all its submodules by name, as of the latest `refresh_layers`.
        activation_checkpointing: Whether layers are recomputed in backward. It is set when one row does not fit.
    """

    def __init__(self, module: LightningModule, optimizers: list[Optimizer], memory: Memory) -> None:
        self.module = module
        self.optimizers = optimizers
        self.memory = memory
        self.metrics = BatchMetrics()
        self.activation_checkpointing = False
        self._has_keyed_dropout = keyed.seed_of(module) is not None
        self._loss_terms_checked = False
        self.refresh_layers()

    def run(self, step_input: StepInput, rows: list[int], *, measure: bool = False) -> MicroBatchResult:
        """Run `rows` as one micro-batch, and add its share of the update's gradient to the parameters.

        With `measure`, the result and `memory.peak()` say how much memory it took.
        """
        data = step_input.batch.take(rows)
        targets = step_input.batch.count_targets(data, len(rows))
        needs_context = step_input.rng_key is not None or self.activation_checkpointing or self.metrics.has_metrics
        context = self._micro_batch_context(step_input, rows, targets) if needs_context else nullcontext()
        with context, logs.capture(self.module, self.metrics) as log_calls:
            with self.memory.watch(self._resident_tensors, measure):
                output = step_input.forward(self._copy_for_step(data))
                bytes_after_forward = self.memory.used() if measure else 0
                loss = self._backward(step_input, output, targets)
            logs.assign_weights(log_calls, output, len(rows), targets, step_input.total_targets)
        output = containers.map_tensors(output, _detach_output)
        return MicroBatchResult(rows, targets, output, loss, log_calls, bytes_after_forward)

    def run_split(self, step_input: StepInput, split: Split) -> list[MicroBatchResult]:
        """Run every micro-batch of `split`, starting from no gradients. Nothing is logged, and nothing is retried."""
        self.clear_gradients()
        self.metrics.start_batch(is_split=False)
        return [self.run(step_input, rows) for rows in split]

    def refresh_layers(self) -> None:
        """List the module's layers, parameters and metrics again.

        Call this once per step: a callback may have changed the module, and walking it is too slow to do more often.
        """
        self.layers = dict(self.module.named_modules())
        parameters = _compat.own_parameters(self.layers.values())
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                parameters += group["params"]
        unique = {id(parameter): parameter for parameter in parameters}
        self._parameters = list(unique.values())
        self.metrics.find_metrics(self.layers)

    def parameters(self) -> list[Tensor]:
        """Return the module's parameters, and any others that its optimizers hold."""
        return self._parameters

    def optimizer_state(self) -> Iterator[Tensor]:
        """Yield every tensor in the optimizers' state."""
        for optimizer in self.optimizers:
            yield from containers.tensors(list(optimizer.state.values()))

    def clear_gradients(self) -> None:
        """Set every parameter's gradient to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def _backward(self, step_input: StepInput, output: Any, targets: TargetCounts) -> Tensor | None:
        """Backpropagate the micro-batch's weighted loss, and return it. Return None if there is none."""
        if step_input.backward is None:
            return None
        loss = weighted_loss(output, targets, step_input.total_targets)
        if loss is None:
            return None
        if not self._loss_terms_checked:
            check_terms_add_up(output, targets)
            self._loss_terms_checked = all(targets.values())  # A term without targets has not been checked yet.
        # Of a loss with several terms, those that have targets in this micro-batch may all be constants.
        if loss.requires_grad or len(targets) == 1:
            step_input.backward(loss)
        return loss.detach()

    def _copy_for_step(self, data: Any) -> Any:
        """Copy a micro-batch, since the step may pop a key or work in place, and the batch may have to run again."""
        if self.module.device.type == "cpu":
            return containers.map_tensors(data, Tensor.clone)
        return containers.map_tensors(data, lambda tensor: tensor)  # Moving to the device copies the tensors.

    def _resident_tensors(self) -> list[Tensor]:
        """Return the tensors that stay on the device from one update to the next."""
        return [*self.parameters(), *self.module.buffers(), *self.optimizer_state()]

    @contextmanager
    def _micro_batch_context(self, step_input: StepInput, rows: list[int], targets: TargetCounts) -> Iterator[None]:
        """Track torchmetrics, checkpoint activations and seed the random numbers, for one micro-batch."""
        with ExitStack() as stack:
            stack.enter_context(self.metrics.track_micro_batch(step_input.target_share(targets)))
            if self.activation_checkpointing and step_input.is_training:
                stack.enter_context(recomputing(self.module))
            if step_input.rng_key is not None:
                global_rows = torch.tensor([step_input.global_rows[row] for row in rows])
                row_keys = keyed.mix(step_input.rng_key, global_rows)
                seed = keyed.mix(int(row_keys[0]), step_input.rng_stream)
                stack.enter_context(_seeded_generators(self.module.device, seed))
                if self._has_keyed_dropout:
                    stack.enter_context(keyed.examples(row_keys.to(self.module.device)))
            yield


def _detach_output(tensor: Tensor) -> Tensor:
    """Drop a tensor's graph. Unless it is a scalar, move it off the device, where outputs would pile up."""
    if tensor.ndim:
        return tensor.detach().to("cpu", copy=True)
    return tensor.detach()


@contextmanager
def _seeded_generators(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generators and then restore them, so that the loader's shuffling does not depend on the split."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
