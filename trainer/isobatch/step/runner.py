"""Runs one micro-batch forward and backward, and leaves nothing on the device but gradients and outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from isobatch import _compat, batch_norm, keyed, one_device, rng
from isobatch.batches import containers
from isobatch.batches.batch import LOSS, Batch, TargetCounts
from isobatch.batches.padding import TargetGuess
from isobatch.batches.rows import copy_fields
from isobatch.memory import memory_of, total_bytes
from isobatch.offload.offloader import Offloader
from isobatch.options import SplitOptions
from isobatch.randomness.draws import Part, RowAxes
from isobatch.runtime import Runtime
from isobatch.step import logs
from isobatch.step.activation_checkpointing import recomputing
from isobatch.step.expression import LOSS_OUTPUT, Expression
from isobatch.step.inferred_loss import InferredLoss, expression_of
from isobatch.step.loss import check_terms_add_up, loss_terms, weighted_loss
from isobatch.step.metrics import BatchMetrics
from isobatch.step.observer import Observation, Observer
from isobatch.step.outside_numbers import OutsideNumbers
from isobatch.step.preservation import preserve_state
from isobatch.step.row_flow import RowFlow
from isobatch.step.snapshot import Shallow, Snapshot
from isobatch.step.trace import Trace, layers_to_hide, untraced
from isobatch.transfer import ToHost


@dataclass(frozen=True)
class Watch:
    """Says how to watch a step that runs on a part of the batch."""

    snapshot: Snapshot
    """The snapshot that is told of each write in place, so that the write can be undone."""
    draw_axes: RowAxes
    finds_expression: bool
    inferred_loss: InferredLoss | None = None
    """The object that weights the loss by its expression. Without one, the loss is weighted by its targets."""
    target_guess: TargetGuess | None = None
    is_check: bool = False
    flow: RowFlow | None = None
    """The recorder of the pass's data flow, if any. Its marks are the loss, the other outputs and logged values."""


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
    total_rows: int = 0
    global_rows: Sequence[int] = ()
    """The index of each row of `batch` in the notional batch."""
    rng_key: int = 0
    """What the step's random numbers are derived from."""
    skips_backward: bool = False
    discards_inner_gradients: bool = False
    watch: Watch | None = None
    """How to watch the step, or None if it runs on the whole batch or only to measure its memory."""
    split_layers: Callable[[Observer, list[logs.LogCall]], AbstractContextManager[None]] | None = None
    """If set, gives the context in which the module's layers run in parts."""
    recomputes: bool = False
    """Whether activation checkpointing is on."""
    offloader: Offloader | None = None

    @property
    def is_training(self) -> bool:
        """Return whether the step has a backward pass."""
        return self.backward is not None

    def target_share(self, targets: TargetCounts) -> float:
        """Return the share of the update's targets that `targets` make up, over all the terms of the loss."""
        return sum(targets.values()) / (sum(self.total_targets.values()) or 1)

    def with_batch(self, batch: Batch) -> "StepInput":
        """Return the same step on another batch, which is taken to be a whole update."""
        return replace(
            self,
            batch=batch,
            rows=list(range(len(batch))),
            total_targets=batch.count_targets(batch.data, len(batch)),
            total_rows=len(batch),
            global_rows=range(len(batch)),
        )


@dataclass
class MicroBatchResult:
    """Holds what running one micro-batch gave, apart from the gradient, which is on the parameters."""

    rows: list[int]
    targets: TargetCounts
    output: Any
    """What the step returned, without its graph."""
    loss: Tensor | None
    """What the micro-batch adds to the update's loss. None in evaluation, or if it adds nothing."""
    log_calls: list[logs.LogCall]
    bytes_after_forward: int
    """The memory in use between forward and backward, or 0 if it was not measured."""
    observation: Observation | None = None
    """What the pass did, if it was watched."""
    expression: Expression | None = None

    def move_numbers(self, to_host: ToHost) -> None:
        """Fetch the loss, the logged values and the expression's leaves."""
        self.loss = to_host(self.loss)
        for call in self.log_calls:
            call.move_numbers(to_host)
        if self.expression is not None:
            self.expression.move_leaves(to_host)


class StepRunner:
    """Runs a module's step on one micro-batch at a time.

    Attributes:
        layers: The module and all its submodules by name, as of the latest `refresh_layers`.
        bits: The precision at which steps are being run, which an audit may raise for a while.
        written_paths: What the step is known to change, which every snapshot must therefore copy.
        group_statistics: The statistics of BatchNorm's groups in the present batch.
        has_fused_draws: Whether a check has met a GPU kernel that draws its own dropout.
    """

    def __init__(self, module: nn.Module, runtime: Runtime, options: SplitOptions) -> None:
        self.module = module
        self.runtime = runtime
        self.device = runtime.device
        self.ranks = runtime.ranks
        self.memory = memory_of(runtime.device, options.memory_limit)
        self.options = options
        self.metrics = BatchMetrics()
        self.bits = runtime.bits
        self.written_paths: set[str] = set()
        self.group_statistics: dict[batch_norm.Call, batch_norm.GroupStatistics] = {}
        self.randomness = options.randomness if keyed.seed_of(module) is None else "exact"
        self.has_fused_draws = False
        self._loss_terms_checked = False
        self._runs_backward = False
        self.refresh_layers()
        owners = [] if runtime.step_owner is None else [runtime.step_owner.instance]
        self.outside_numbers = OutsideNumbers([*self.layers.values(), *owners])

    def start_batch(self, is_split: bool) -> None:
        """Start a batch, or start it again. `is_split` says whether the step will run more than once on any rank."""
        self.metrics.start_batch(is_split)
        self.group_statistics.clear()

    def run(self, step_input: StepInput, rows: list[int], *, measure: bool = False) -> MicroBatchResult:
        """Run `rows` as one micro-batch, and add its share of the update's gradient to the parameters.

        With `measure`, the result and `memory.peak()` say how much memory it took.
        """
        data = step_input.batch.take(rows)
        targets = step_input.batch.count_targets(data, len(rows))
        watch = step_input.watch
        is_check = watch is not None and watch.is_check
        observer = Observer(
            self.layers,
            self.device,
            self.randomness,
            self.options.batch_norm_group,
            self.group_statistics,
            self._note_fused_draw,
            is_check,
        )
        trace = None
        if watch is not None:
            guessed_targets = None if watch.target_guess is None else watch.target_guess.count(data)
            trace = Trace(watch.snapshot.before_write, watch.finds_expression, guessed_targets)
        log_calls: list[logs.LogCall] = []

        with ExitStack() as stack:
            stack.enter_context(self.runtime.capture_logs(partial(logs.record, log_calls, self.metrics, trace)))
            self._enter_contexts(stack, step_input, rows, targets, observer)
            if step_input.split_layers is not None:
                stack.enter_context(step_input.split_layers(observer, log_calls))
            offloader = step_input.offloader
            with (
                self.memory.watch(self._resident_tensors, measure or offloader is not None),
                nullcontext() if offloader is None else offloader.active(),
            ):
                with self._discarding_inner_gradients(step_input):
                    output, observation = self._forward(step_input, rows, data, observer, trace)
                if watch is not None and watch.flow is not None:
                    _mark_results(watch.flow, output, log_calls, step_input.is_training)
                bytes_after_forward = self.memory.used() if measure else 0
                expression = None
                if trace is not None and trace.follows_scalars:
                    expression = expression_of(trace, output, log_calls, step_input.is_training)
                    trace.forget_tensors()
                loss = self._backward(step_input, output, targets, expression, len(rows))
            logs.assign_weights(log_calls, output, len(rows), targets, step_input.total_targets)
        if expression is not None:
            expression.release_graph()
        output = containers.map_tensors(output, Tensor.detach if watch is None else _detached_copy)
        return MicroBatchResult(rows, targets, output, loss, log_calls, bytes_after_forward, observation, expression)

    def take_snapshot(self, is_thorough: bool = False) -> Snapshot:
        """Save the state that a step may change. Unless it is thorough, only what is small or known to change."""
        groups = [group for optimizer in self.runtime.optimizers for group in optimizer.param_groups]
        others: dict[str, Any] = {f"param_groups.{index}": group for index, group in enumerate(groups)}
        others |= {f"lr_schedulers.{index}": vars(each) for index, each in enumerate(self.runtime.schedulers())}
        if (owner := self.runtime.step_owner) is not None:
            others[owner.name] = Shallow(vars(owner.instance))
            others |= {f"{owner.name}.{name}": value for name, value in owner.contents().items()}
        if self.options.hides_ranks:  # What a step collects anywhere must have all rows.
            others |= self.outside_numbers.holders | self.runtime.outside_state()
        return Snapshot(self.layers, others, self.outside_numbers, self.written_paths, is_thorough)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[Snapshot]:
        """Undo all that the block's passes do, and remember what they wrote."""
        with preserve_state(self.take_snapshot(is_thorough=True), self.parameters()) as snapshot:
            try:
                yield snapshot
            finally:
                self.written_paths |= snapshot.written_paths()

    def refresh_layers(self) -> None:
        """List the module's layers, parameters and metrics again.

        Call this once per step: a callback may have changed the module, and walking it is too slow to do more often.
        """
        self.layers = dict(self.module.named_modules())
        parameters = _compat.own_parameters(self.layers.values())
        for optimizer in self.runtime.optimizers:
            for group in optimizer.param_groups:
                parameters += group["params"]
        unique = {id(parameter): parameter for parameter in parameters}
        self._parameters = list(unique.values())
        self.metrics.find_metrics(self.layers)
        self._hidden_layers = layers_to_hide(self.layers)

    def parameters(self) -> list[Tensor]:
        """Return the module's parameters, and any others that its optimizers hold."""
        return self._parameters

    def optimizer_state(self) -> Iterator[Tensor]:
        """Yield every tensor in the optimizers' state."""
        for optimizer in self.runtime.optimizers:
            yield from containers.tensors(list(optimizer.state.values()))

    def spare_bytes(self) -> int:
        """Return the free memory, less what the gradients and Adam's moments would take if they do not exist yet."""
        trained = [each for each in self.parameters() if each.requires_grad and self.runtime.optimizers]
        missing_gradients = total_bytes(parameter for parameter in trained if parameter.grad is None)
        has_state = all(optimizer.state for optimizer in self.runtime.optimizers)
        missing_state = 0 if has_state else 2 * total_bytes(trained)
        return self.memory.capacity() - self.memory.used() - missing_gradients - missing_state

    def clear_gradients(self) -> None:
        """Set every parameter's gradient to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def _forward(
        self, step_input: StepInput, rows: list[int], data: Any, observer: Observer, trace: Trace | None
    ) -> tuple[Any, Observation | None]:
        """Run the step on a copy of `data`, since it may pop a key or work in place, and the batch may run again."""
        is_on_device = any(tensor.device.type == self.device.type for tensor in containers.tensors(data))
        micro_batch = copy_fields(data, copies_tensors=is_on_device)  # Otherwise, moving them copies them.
        if step_input.watch is None or trace is None:
            return step_input.forward(micro_batch), None
        global_rows = [step_input.global_rows[row] for row in rows]
        with observer.running(Part(global_rows, step_input.total_rows, step_input.watch.draw_axes)) as observation:
            flow = step_input.watch.flow
            with trace, nullcontext() if flow is None else flow.recording():
                output = step_input.forward(micro_batch)
            observation.shapes = trace.shapes
        return output, observation

    @contextmanager
    def _discarding_inner_gradients(self, step_input: StepInput) -> Iterator[None]:
        """Undo what a step's own backward pass adds, as for an adversarial input, if the framework would."""
        if not step_input.discards_inner_gradients:
            yield
            return
        gradients = [parameter.grad for parameter in self._parameters]
        if self._runs_backward:
            self.clear_gradients()
        try:
            yield
        finally:
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if parameter.grad is not gradient:
                    self._runs_backward = True  # A batch's first micro-batch shows it, before it can do harm.
                    parameter.grad = gradient

    def _backward(
        self, step_input: StepInput, output: Any, targets: TargetCounts, expression: Expression | None, row_count: int
    ) -> Tensor | None:
        """Backpropagate the micro-batch's weighted loss, and return it. Return None if there is none."""
        if step_input.backward is None or step_input.skips_backward:
            return None
        inferred = None if step_input.watch is None else step_input.watch.inferred_loss
        # An expression without rules is checked and run again. Its backward pass still shows whether it fits.
        if inferred is not None and expression is not None and expression.signature in inferred.rules_by_signature:
            surrogate = inferred.weighted_loss(expression, row_count)
            if surrogate is not None:
                step_input.backward(surrogate)
            return None  # The whole batch's loss comes from its expression.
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

    def _note_fused_draw(self) -> None:
        self.has_fused_draws = True

    def _resident_tensors(self) -> list[Tensor]:
        """Return the tensors that stay on the device from one update to the next."""
        return [*self.parameters(), *self.module.buffers(), *self.optimizer_state()]

    def _enter_contexts(
        self, stack: ExitStack, step_input: StepInput, rows: list[int], targets: TargetCounts, observer: Observer
    ) -> None:
        """Track torchmetrics, checkpoint activations and key the random numbers, for one micro-batch."""
        if self.metrics.has_metrics:
            stack.enter_context(self.metrics.track_micro_batch(step_input.target_share(targets)))
        if step_input.recomputes and step_input.is_training:
            stack.enter_context(recomputing(self.module))
        if step_input.watch is not None or step_input.split_layers is not None:
            stack.enter_context(untraced(self._hidden_layers))

        # Draws that are not keyed must differ from one micro-batch to the next, and keyed ones need the same seed.
        key = step_input.rng_key
        part_key = keyed.mix(key, step_input.global_rows[rows[0]])
        is_keyed = observer.is_check or self.randomness != "native"
        has_other_ranks = self.ranks.size > 1
        if is_keyed or step_input.watch is not None or has_other_ranks:
            host_key = key if is_keyed else part_key
            stack.enter_context(rng.seeded_torch(self.device, host_key, part_key))
            stack.enter_context(rng.seeded_python_and_numpy(host_key))
        stack.enter_context(observer.active())
        if has_other_ranks:
            stack.enter_context(one_device.active(self.layers.values(), has_whole_batch=step_input.watch is None))


def _mark_results(flow: RowFlow, output: Any, log_calls: list[logs.LogCall], is_training: bool) -> None:
    for name, value in loss_terms(output).items():
        for tensor in containers.tensors(value):
            flow.mark(LOSS_OUTPUT if name == LOSS and is_training else ("output", name), tensor)
    for call in log_calls:
        if call.logged_tensor is not None and call.metric_call is None:
            flow.mark(("log", call.name), call.logged_tensor[0])


def _detached_copy(tensor: Tensor) -> Tensor:
    """Drop the graph of a micro-batch's output, and any larger tensor of which it is a view."""
    return tensor.detach().clone() if tensor.ndim else tensor.detach()
