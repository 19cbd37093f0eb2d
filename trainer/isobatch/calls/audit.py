"""Computes a cut call a second way, and compares the outputs, the module's state and the gradients.

The loop's loss is not known yet, and its code cannot be run twice. So both ways backpropagate the same random gradient
of the outputs, before the real call is made. They run on stand-ins for the weights, whose hooks are thus never called.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat, batch_norm, dependence, precision, rng
from isobatch.batches import containers
from isobatch.calls.call import Call, Undo
from isobatch.calls.large_output.tensor import ChunkedTensor
from isobatch.calls.runner import CallRunner, Pass
from isobatch.dependence import Dependence, ModeRejected
from isobatch.engine.audit_schedule import MAX_PARTS_OF_WHOLE, MAX_ROUNDING, TOLERANCES
from isobatch.engine.comparison import Comparison, Outcome
from isobatch.engine.oom_retry import rejecting_errors
from isobatch.layers import outputs
from isobatch.layers.splitter import PartLimits, RunStepAgain
from isobatch.memory import unless_out_of_memory


class AuditDoesNotFit(Exception):
    """The cut leaves no room for its audit."""


class CallAudit:
    """Audits one call, which is to run with `cut_layers` in parts of up to `part_rows`. It leaves no trace."""

    def __init__(self, runner: CallRunner, part_rows: int, cut_layers: set[str]) -> None:
        self.is_finite = True
        """Whether the gradients were finite. Otherwise nothing was really compared."""
        self._runner = runner
        self._state = runner.state
        self._memory = runner.watch.memory
        self._part_rows = part_rows
        self._cut_layers = cut_layers

    def run(self) -> Dependence | None:
        """Return what differs, or None if the ways agree. Raises `AuditDoesNotFit`."""
        own_bits = self._state.bits
        bits = max(32, own_bits)
        comparison = self._compare_if_possible(bits) if bits != own_bits else None
        if comparison is None:
            bits = own_bits
            try:
                comparison = self._compare(bits)
            except ModeRejected as rejection:
                return rejection.dependence
        if comparison is None:
            raise AuditDoesNotFit
        found = _judge(comparison, self._state.audits.tolerance(bits))
        if found is None or bits != 32:
            return found
        in_64_bits = self._compare_if_possible(64)
        if in_64_bits is None:  # A module that turns autocast on by itself has run in 16 bits all along.
            return _judge(comparison, TOLERANCES[16] if own_bits == 16 else MAX_ROUNDING)
        found = _judge(in_64_bits, TOLERANCES[32])
        if found is None:
            self._state.audits.rounding = max(self._state.audits.rounding, comparison.worst)
        return found

    def _compare_if_possible(self, bits: int) -> Comparison | None:
        """Compare in more bits than the call has. Return None if that does not fit, or the module refuses."""
        try:
            return self._compare(bits)
        except ModeRejected:
            return None

    def _compare(self, bits: int) -> Comparison | None:
        state = self._state
        call = self._runner.call
        # The real call must not rely on what checks find under the audit's conditions.
        self._own_state = replace(state, layer_splitter=state.layer_splitter.apart())
        has_few_parts = call.rows(state) <= MAX_PARTS_OF_WHOLE * self._part_rows
        reference = None
        if has_few_parts and not self._runner.options.limits_rows and not state.is_too_large_to_audit_whole:
            reference = self._outcome(bits, limits=None)
            state.is_too_large_to_audit_whole = reference is None and bits <= 32
        reference = reference or self._outcome(bits, PartLimits(self._part_rows, shuffle_key=call.key))
        planned = reference and self._outcome(bits, PartLimits(self._part_rows))
        if reference is None or planned is None:
            return None
        with self._memory.counting("none"):
            self.is_finite = reference.is_finite()
            return Comparison.of(reference, planned)

    def _outcome(self, bits: int, limits: PartLimits | None) -> Outcome | None:
        """Return all that one way gives, on the host, or None if it does not fit."""
        while True:
            try:
                with rejecting_errors(is_altered=True), rng.isolated():
                    outcome = copy_context().run(unless_out_of_memory, partial(self._run_way, bits, limits))
            except RunStepAgain:
                continue
            if outcome is None:
                self._memory.release()
            return outcome

    def _run_way(self, bits: int, limits: PartLimits | None) -> Outcome:
        real = self._runner.call
        is_raised = bits != self._state.bits
        with ExitStack() as stack:
            stack.enter_context(precision.without_tf32())
            stack.enter_context(_standing_in(real.layers, bits if is_raised else None))
            args, kwargs = real.arguments_with(partial(_stand_in_for_input, bits if is_raised else None))
            call = Call(real.module, args, kwargs, real.key)
            with self._memory.counting("none"):
                undo = Undo(call, self._state, is_thorough=True)
            stack.callback(undo.restore)
            stack.callback(torch.clear_autocast_cache)
            if is_raised:
                stack.enter_context(torch.autocast(call.device.type, enabled=False))
                stack.enter_context(precision.computing_in(bits))
            runner = self._runner_for(call)
            result = runner.run(limits)
            if limits is not None and limits.shuffle_key is None and not self._cut_layers <= result.cut_layers:
                raise ModeRejected(Dependence("its layers do not run in parts alike each time"))
            if self._state.inherited_layers & runner.state.layer_splitter.uncut_layers:
                raise ModeRejected(Dependence("a layer that ran in parts before the resume depends on its batch"))
            outcome = Outcome()
            terms = _random_terms(result.output, call.key, outcome)
            with self._memory.counting("none"):
                outcome = outcome.on_host()
            result.output = None
            gradients = self._gradients(runner, result, terms) if terms else Outcome()
            changed = self._changed_state(result, undo)  # By now, a hook on a tensor may have kept its gradient.
            with self._memory.counting("none"):
                return Outcome(outcome.tensors | changed.on_host().tensors | gradients.on_host().tensors)

    def _runner_for(self, call: Call) -> CallRunner:
        """Return a runner that keys every draw."""
        runner = copy.copy(self._runner)
        runner.call = call
        runner.randomness = "exact"
        runner.state = self._own_state
        runner.watch.offloader.set_weights(call.parameters)
        return runner

    def _changed_state(self, result: Pass, undo: Undo) -> Outcome:
        outcome = Outcome()
        with self._memory.counting("none"):
            changes = undo.snapshot.changes(with_metrics=True)
        for path in changes.keys() - undo.snapshot.changed_outside_numbers().keys():
            outcome.add("state", path, changes[path], with_numbers=False)
        for (name, number), statistics in batch_norm.total_statistics([result.group_statistics]).items():
            outcome.add("state", f"the statistics of {name}, call {number}", statistics)
        return outcome

    def _gradients(self, runner: CallRunner, result: Pass, terms: list[Tensor]) -> Outcome:
        call = runner.call
        named: dict[str, Tensor] = {f"the gradient of {name}": each for name, each in call.module.named_parameters()}
        named |= {f"the gradient of input {index}": each for index, each in enumerate(call.inputs)}
        named = {name: each for name, each in named.items() if each.requires_grad}
        outcome = Outcome()
        if named:
            offloading = runner.watch.offloader.saving() if runner.watch.is_on else nullcontext()
            no_autocast = torch.autocast(call.device.type, enabled=False)
            with runner.observer(result).active(), offloading, no_autocast:
                gradients = torch.autograd.grad(terms, list(named.values()), allow_unused=True)
            for name, gradient in zip(named, gradients, strict=True):
                outcome.add("gradient", name, gradient)
        return outcome


def _random_terms(output: Any, key: int, outcome: Outcome) -> list[Tensor]:
    """Add each output to the outcome, and return a random combination of each that has a gradient."""
    terms = []
    for index, leaf in enumerate(outputs.leaves_of(output)):
        for tensor in containers.tensors(leaf):
            generator = torch.Generator().manual_seed(key + index)
            if isinstance(tensor, ChunkedTensor):  # It is too large for more than a sample of it to be compared.
                rows = tensor.reshape(-1, tensor.shape[-1])
                columns = torch.randint(rows.shape[1], rows.shape[:1], generator=generator, device="cpu")
                tensor = nn.functional.nll_loss(rows, columns.to(rows.device), reduction="none")
            outcome.add("output", f"output {index}", tensor)
            if tensor.requires_grad and not tensor.is_nested:
                terms.append(_RandomSum.apply(tensor, key + index))
    return terms


class _RandomSum(torch.autograd.Function):
    """Gives its input a random gradient, which takes no memory until the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, key: int) -> Tensor:
        ctx.draw = partial(torch.randn, tensor.shape, dtype=tensor.dtype, device=tensor.device)
        ctx.generator = torch.Generator(tensor.device).manual_seed(key)
        return torch.zeros((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.draw(generator=ctx.generator), None


def _judge(comparison: Comparison, tolerance: float) -> Dependence | None:
    keys = comparison.differing(tolerance)
    return dependence.audit_differs(keys[0][1], comparison.errors[keys[0]]) if keys else None


def _stand_in_for_input(bits: int | None, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    stand_in: Tensor = tensor.detach() if bits is None else precision.widen(tensor.detach(), bits)
    stand_in.requires_grad_(tensor.requires_grad)
    return stand_in if tensor.is_leaf else stand_in.view_as(stand_in)  # The runner copies an input that is no leaf.


@contextmanager
def _standing_in(layers: Mapping[str, nn.Module], bits: int | None) -> Iterator[None]:
    """Give the layers other parameters with the same values in the block, and with `bits` wider ones and buffers."""
    stand_ins: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        for layer in layers.values():
            for held in (_compat.parameter_dict(layer), _compat.buffer_dict(layer)):
                for name, tensor in list(held.items()):
                    if type(tensor) is nn.Parameter or (type(tensor) is Tensor and bits is not None):
                        if tensor not in stand_ins:
                            stand_ins[tensor] = _stand_in_for_weight(tensor, bits)
                        stack.callback(held.__setitem__, name, tensor)
                        held[name] = stand_ins[tensor]
            if isinstance(layer, nn.RNNBase):
                stack.enter_context(_compat.following_replaced_weights(layer))
        yield


def _stand_in_for_weight(tensor: Tensor, bits: int | None) -> Tensor:
    values: Tensor = tensor.detach() if bits is None else precision.widen(tensor.detach(), bits)
    stand_in = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(stand_in).update(vars(tensor))
    return stand_in
