"""Running one micro-batch: to the device, forward, backward, and nothing left on the device but gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from isobatch import keyed
from isobatch.activation_checkpointing import recomputing
from isobatch.batches import containers
from isobatch.batches.batch import LOSS, Batch, Counts
from isobatch.batches.splitter import Cuts
from isobatch.memory import Memory
from isobatch.step import logs
from isobatch.step.loss import check_terms, weighted_loss
from isobatch.step.metrics import BatchMetrics


@dataclass(frozen=True)
class StepInput:
    """This rank's rows of a notional batch, and what to do with each micro-batch of them."""

    batch: Batch
    rows: list[int]
    forward: Callable[[Any], Any]
    """Moves a micro-batch to the device and runs the module's step on it."""
    backward: Callable[[Tensor], None] | None
    """None in evaluation."""
    totals: Counts = field(default_factory=dict)
    """The targets of the whole update, on all ranks."""
    places: Sequence[int] = ()
    """Where each row of `batch` stands in the notional batch."""
    key: int | None = None
    """What the step's randomness follows from. None leaves it to torch's generators, as plain Lightning does."""
    stream: int = 0
    """Chooses among random streams for the same key, without changing keyed dropout."""

    def forward_only(self) -> "StepInput":
        return replace(self, backward=None)

    def only(self, batch: Batch, places: Sequence[int] | None = None) -> "StepInput":
        """The same work on another batch, taken as a whole update."""
        totals = batch.count_targets(batch.data, len(batch))
        return replace(
            self, batch=batch, rows=list(range(len(batch))), totals=totals, places=places or range(len(batch))
        )


@dataclass
class MicroBatchResult:
    """What one micro-batch leaves behind."""

    rows: list[int]
    counts: Counts
    output: Any
    loss: Tensor | None
    """Its addend of the update's loss."""
    entries: list[logs.Entry]
    held: int
    """Bytes in use between forward and backward, if measured."""


def merged_output(parts: list[MicroBatchResult]) -> Any:
    """The parts' outputs as one. Each term of a loss is averaged over its own targets."""
    parts = [part for part in parts if part.output is not None]
    if not parts:
        return None
    if len(parts) == 1 or LOSS in parts[0].counts or not all(isinstance(part.output, dict) for part in parts):
        weights = [part.counts.get(LOSS, len(part.rows)) for part in parts]
        return containers.merge_outputs([part.output for part in parts], [part.rows for part in parts], weights)
    merged = {}
    for name in dict.fromkeys(name for part in parts for name in part.output):
        having = [part for part in parts if name in part.output]
        weights = [part.counts.get(name, len(part.rows)) for part in having]
        merged[name] = containers.merge_outputs(
            [part.output[name] for part in having], [part.rows for part in having], weights
        )
    return merged


class StepRunner:
    def __init__(self, module: LightningModule, optimizers: list[Optimizer], memory: Memory) -> None:
        self.module = module
        self.optimizers = optimizers
        self.memory = memory
        self.metrics = BatchMetrics()
        self.recompute = False
        self.keyed = keyed.seed_of(module) is not None
        self._terms_checked = False
        self.survey()

    def survey(self) -> None:
        """Walk the module once per step: callbacks may have changed it, and each walk costs."""
        self.layers = dict(self.module.named_modules())
        own = [p for layer in self.layers.values() for p in layer._parameters.values() if p is not None]
        optimized = [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        self._parameters: list[Tensor] = list({id(parameter): parameter for parameter in own + optimized}.values())
        self.metrics.find(self.layers)

    def parameters(self) -> list[Tensor]:
        """The module's parameters, and any others that its optimizers hold."""
        return self._parameters

    def optimizer_state(self) -> Iterator[Tensor]:
        for optimizer in self.optimizers:
            yield from containers.tensors(list(optimizer.state.values()))

    def run(self, work: StepInput, rows: list[int], *, measure: bool = False) -> MicroBatchResult:
        """Run `rows`, adding their share of the update's gradient to the parameters."""
        data = work.batch.take(rows)
        counts = work.batch.count_targets(data, len(rows))

        def resident() -> list[Tensor]:
            return [*self.parameters(), *self.module.buffers(), *self.optimizer_state()]

        plain = work.key is None and not self.recompute and not self.metrics.any
        context = nullcontext() if plain else self._context(work, rows, counts)
        with context, logs.captured(self.module, self.metrics) as entries:
            with self.memory.watch(resident, measure):
                output = work.forward(self._own_copy(data))
                held = self.memory.used() if measure else 0
                loss = None if work.backward is None else self._backward(work, output, counts)
            logs.weigh(entries, output, len(rows), counts, work.totals)
        return MicroBatchResult(rows, counts, containers.on_host(output), loss, entries, held)

    def run_all(self, work: StepInput, cuts: Cuts) -> list[MicroBatchResult]:
        """Run every cut from empty gradients, outside the books: nothing is logged and no failure is mended."""
        self.clear_gradients()
        self.metrics.begin(is_split=False)
        return [self.run(work, rows) for rows in cuts]

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def _own_copy(self, data: Any) -> Any:
        """The step may pop a key or work in place, and the batch has to survive that to be run again."""
        return containers.map_tensors(data, Tensor.clone if self.module.device.type == "cpu" else lambda tensor: tensor)

    def _backward(self, work: StepInput, output: Any, counts: Counts) -> Tensor | None:
        loss = weighted_loss(output, counts, work.totals)
        if loss is None or work.backward is None:
            return None
        if not self._terms_checked:
            check_terms(output, counts)
            self._terms_checked = all(counts.values())
        if loss.requires_grad or len(counts) == 1:  # of several terms, those present here may all be constants
            work.backward(loss)
        return loss.detach()

    @contextmanager
    def _context(self, work: StepInput, rows: list[int], counts: Counts) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.metrics.following(sum(counts.values()) / (sum(work.totals.values()) or 1)))
            if self.recompute and work.backward is not None:
                stack.enter_context(recomputing(self.module))
            if work.key is not None:
                keys = keyed.mix(work.key, torch.tensor([work.places[row] for row in rows]))
                stack.enter_context(_seeded(self.module.device, keyed.mix(int(keys[0]), work.stream)))
                if self.keyed:
                    stack.enter_context(keyed.examples(keys.to(self.module.device)))
            yield


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Give the micro-batch its own random stream, so that the loader's shuffling does not depend on the cuts."""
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
