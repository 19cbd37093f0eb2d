"""Defines `CallSplitter`, through which an adapter fits the module calls of a loop that it cannot run twice."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from isobatch import _compat, batch_norm, libraries, rng
from isobatch.batches import containers
from isobatch.calls import draws
from isobatch.calls.auditor import CallAuditor
from isobatch.calls.call import Call, Undo
from isobatch.calls.fitting import CallFitter, NeedsWatch, NotRepeatable
from isobatch.calls.memory_watch import MemoryWatch
from isobatch.calls.runner import CallRunner, Pass
from isobatch.calls.state import CallState
from isobatch.engine.audit_schedule import AuditSchedule
from isobatch.memory import is_out_of_memory, total_bytes, trained
from isobatch.options import SplitOptions
from isobatch.patching import replaced
from isobatch.plan import BatchPlan
from isobatch.randomness.draws import MadeDraws
from isobatch.step.observer import Observer
from isobatch.units import format_bytes

log = logging.getLogger("isobatch")

_MAX_UNMEASURED_GROWTH = 1.25
"""An input that is up to this many times as large as one that was measured is run without a watch."""
_ADAM_MOMENTS = 2
_MODES_BY_COST = ("whole", "layers", "offload")

_splitters: "weakref.WeakSet[CallSplitter]" = weakref.WeakSet()
_suspensions = 0


@contextmanager
def suspended() -> Iterator[None]:
    """Keep every `CallSplitter` from acting in the block, in which a trainer cuts the batches itself."""
    if not _suspensions:
        for splitter in list(_splitters):
            splitter.stop_watching()
    with _passing_through():
        yield


@contextmanager
def _passing_through() -> Iterator[None]:
    global _suspensions
    _suspensions += 1
    try:
        yield
    finally:
        _suspensions -= 1


def patched_backward(splitter: "CallSplitter") -> AbstractContextManager[None]:
    """Send each backward pass in a block through the splitter."""
    return _compat.intercept_backward(splitter.backward)


class CallSplitter:
    """Runs each outermost module call, and each backward pass, to the result that unlimited memory would give.

    Only the thread that made it is affected. `on_plan` is told of each new plan.

    Attributes:
        is_last_batch: Whether the adapter knows that training ends with the present batch, which may call for an audit.
        updates: How many optimizer steps have been counted.
        plan: How the training call that needs the most care is run, or None before the first.
    """

    def __init__(self, options: SplitOptions, on_plan: Callable[[BatchPlan], None] | None = None) -> None:
        self.options = options
        self.is_last_batch = False
        self.updates = 0
        self.plan: BatchPlan | None = None
        self._on_plan = on_plan
        self._thread = threading.current_thread()
        self._states: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, CallState]] = weakref.WeakKeyDictionary()
        self._watches: dict[torch.device, MemoryWatch] = {}
        self._latest_watch: MemoryWatch | None = None
        self._draws = draws.RepeatableDraws()
        self._resumed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._running: CallRunner | None = None
        self._resumed_layers: dict[str, list[str]] = {}
        self._fitting: CallState | None = None
        _splitters.add(self)

    @property
    def audited_updates(self) -> int:
        """Return how many updates are known to be exact."""
        unaudited = [state.audits.unaudited_since for state in self._all_states()]
        return min((update for update in unaudited if update is not None), default=self.updates)

    @property
    def has_cut_fused_draws(self) -> bool:
        """Return whether a cut call has a GPU kernel that draws its own dropout, which cannot be keyed."""
        is_cut = self.plan is not None and self.plan.accumulation_steps > 1
        return (
            is_cut and self.options.randomness != "exact" and any(each.has_fused_draws for each in self._all_states())
        )

    def unaudited_modules(self) -> list[nn.Module]:
        """Return the modules whose latest cut calls no audit covers yet."""
        return [
            module
            for module, by_kind in list(self._states.items())
            if any(state.audits.unaudited_since is not None for state in by_kind.values())
        ]

    def unaudited_layers(self, module: nn.Module) -> dict[str, list[str]]:
        """Return the layers that such a module has run in parts, for each kind of call."""
        states = self._states[module].items()
        return {
            _name_of(kind): sorted(state.inherited_layers | state.unaudited_layers)
            for kind, state in states
            if state.audits.unaudited_since is not None
        }

    def restore_unaudited(self, modules: Iterable[nn.Module], layers: dict[str, list[str]] | None = None) -> None:
        """Take up an earlier run's `unaudited_modules`. Their first calls are audited, cut or not.

        With their `unaudited_layers`, the audit also fails if the checks of this run would keep one of those whole.
        """
        self._resumed_layers = layers or {}
        self._resumed = weakref.WeakSet(modules)

    @contextmanager
    def intercepting(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Take over the calls of these modules, and all backward passes, in the block."""
        with _compat.intercept_calls(modules, self.call), patched_backward(self):
            try:
                yield
            finally:
                self.stop_watching()

    def call(self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what the module gives. `function` calls it with its hooks, and is used if that needs no care.

        Raises `DoesNotFitError`, or `LateAuditError` if earlier calls may have been wrong.
        """
        if torch.compiler.is_compiling() or _suspensions or not self._is_outermost(module):
            return function(*args, **kwargs)
        call = Call(module, args, kwargs, draws.next_key())
        if not _needs_care(call):
            return function(*args, **kwargs)
        state = self._state_of(call)
        runner = CallRunner(call, state, self._watch_of(call.device), self.options)
        with _passing_through(), replaced(self, "_running", runner):
            # The loop's checkpoint makes the same call again, and must see the same tensors.
            if _is_checkpointed():
                result = runner.run(limits=None, is_in_checkpoint=True)
            else:
                with replaced(self, "_fitting", state):
                    result = self._fit(runner)
            self._finish(call, state, result)
        for action in result.deferred:
            action()
        return result.output

    def once(self, action: Callable[[], object]) -> None:
        """Do something that cannot be undone, such as logging. Inside a call, it waits for the pass that counts."""
        if self._running is None:
            action()
        else:
            self._running.deferred.append(action)

    def forbid_repetition(self, cause: str) -> None:
        """Say that the running call, if there is one, is about to do what must happen once, on the whole batch.

        The first time, this stops the pass, and the call starts again uncut. `cause` can follow "because".
        """
        if self._fitting is not None and self._fitting.is_repeatable and threading.current_thread() is self._thread:
            raise NotRepeatable(cause)

    def repeating_in_backward(self, made: MadeDraws) -> AbstractContextManager[None]:
        """Let the block's backward passes repeat these draws, which the loop's own checkpoints make again."""
        return replaced(self._draws, "of_loop", made)

    def backward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass, in which the calls that are repeated make the same draws again."""
        watch = self._latest_watch
        if _suspensions or watch is None or _compat.is_in_backward() or not self._is_own_code():
            return function(*args, **kwargs)
        new_draws: MadeDraws = {}
        with ExitStack() as stack:
            if watch.is_on or watch.is_needed:
                stack.enter_context(watch.watching(stays_on=False))
                if _compat.innermost_pack_hook() is None:
                    stack.enter_context(watch.offloader.saving())
            if self.options.randomness != "native":
                key = draws.next_key()
                stack.enter_context(rng.seeded_torch(watch.device, key, key))
            stack.enter_context(self._observer_of_backward(watch.device, new_draws).active())
            result = _explaining_shortage(watch, lambda: function(*args, **kwargs))
        if new_draws:
            draws.use_up_key()
        if not _has_graph(result):
            self._draws.end_backward()
            self.stop_watching()
        elif self.plan is not None and self.plan.accumulation_steps > 1:
            # The loop goes on to a gradient penalty. Its backward pass must finish each part before it starts the next,
            # or else the gradients of all the parts' activations wait on the device together.
            _compat.run_early_in_backward(args[0])
        return result

    def count_update(self, optimizer: Optimizer) -> None:
        """Take note that the optimizer has made a step."""
        self.updates += 1
        watch = self._latest_watch
        if watch is not None and watch.is_needed:
            watch.memory.adopt(containers.tensors(list(optimizer.state.values())))

    def stop_watching(self) -> None:
        """Leave the loop's operators alone until the next call."""
        if self._latest_watch is not None:
            self._latest_watch.stop()

    def close(self) -> None:
        """Stop limiting the process's memory."""
        self.stop_watching()
        for watch in self._watches.values():
            watch.memory.close()

    def _is_outermost(self, module: nn.Module) -> bool:
        if _compat.is_in_backward():
            return self._draws.is_repeating(module)
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        return self._is_own_code() and not is_wrapper and not libraries.is_metric(module)

    def _is_own_code(self) -> bool:
        is_traced = _compat.is_inside_transform() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        return threading.current_thread() is self._thread and not is_traced

    def _all_states(self) -> list[CallState]:
        return [state for by_kind in list(self._states.values()) for state in by_kind.values()]

    def _state_of(self, call: Call) -> CallState:
        by_kind = self._states.setdefault(call.module, {})
        kind = (call.device, call.has_gradients, call.module.training, tuple(each.ndim for each in call.inputs[:1]))
        if kind not in by_kind:
            by_kind[kind] = CallState.of(call.layers, call.parameters)
            if call.module in self._resumed:
                by_kind[kind].audits = AuditSchedule(unaudited_since=0, is_resumed=True)
                by_kind[kind].inherited_layers = set(self._resumed_layers.get(_name_of(kind), ()))
        state = by_kind[kind]
        if "layers" in (self.options.failed_modes or ()):
            state.why_not_cut = state.why_not_cut or "that failed an audit in an earlier attempt"
        return state

    def _watch_of(self, device: torch.device) -> MemoryWatch:
        if device not in self._watches:
            self._watches[device] = MemoryWatch(device, self.options.memory_limit)
        watch = self._watches[device]
        if watch is not self._latest_watch:
            self.stop_watching()
            self._latest_watch = watch
        watch.set_limit(self.options.memory_limit)
        return watch

    def _fit(self, runner: CallRunner) -> Pass:
        call, state, watch = runner.call, runner.state, runner.watch
        is_first = state.measured_elements < 0
        is_unmeasured = call.elements > _MAX_UNMEASURED_GROWTH * state.measured_elements or is_first
        if is_unmeasured:
            state.measured_elements = call.elements
            state.is_settled = False
            weights = {each for module in list(self._states) for each in trained(module.parameters())}
            watch.later_bytes = _ADAM_MOMENTS * total_bytes(weights)
        with watch.memory.counting("none"):
            undo = Undo(call, state, is_thorough=is_first)
        fitter = CallFitter(runner, undo)
        auditor = CallAuditor(runner, fitter, self.updates, self.is_last_batch)
        try:
            with self._watching(call, watch) if is_unmeasured or watch.is_needed or watch.is_on else nullcontext():
                result = auditor.run()
        except NeedsWatch:
            with self._watching(call, watch):
                result = auditor.run()
        if is_first:
            with watch.memory.counting("none"):
                state.written_paths |= undo.snapshot.written_paths()
        if call.has_gradients:
            self._announce_plan(runner, fitter, result)
        return result

    @contextmanager
    def _watching(self, call: Call, watch: MemoryWatch) -> Iterator[None]:
        gradients = [each.grad for each in call.parameters if each.is_leaf and each.grad is not None]
        watch.memory.adopt([*call.parameters, *gradients, *call.module.buffers()])
        watch.offloader.set_weights(call.parameters)
        with watch.watching(stays_on=call.has_gradients):
            yield

    def _finish(self, call: Call, state: CallState, result: Pass) -> None:
        """Make the changes that wait for the pass which counts."""
        state.writes_arguments = bool(state.writes_arguments or result.written_inputs)
        for tensor, changed_copy in result.written_inputs:
            tensor.copy_(changed_copy)
        if not _compat.is_in_backward():
            batch_norm.update_running_statistics(call.layers, [result.group_statistics])
        if result.has_drawn:
            if call.has_gradients or _is_checkpointed():
                self._draws.add(call.module, call.key, result.made_draws, result.output)
            draws.use_up_key()

    def _observer_of_backward(self, device: torch.device, new_draws: MadeDraws) -> Observer:
        """Return the object that makes the layers which run again behave as they did in their calls."""
        options = self.options
        layers: dict[str, nn.Module] = {}
        if options.batch_norm_group is not None or device.type == "cuda":
            unique = dict.fromkeys(layer for module in list(self._states) for layer in module.modules())
            layers = {str(index): layer for index, layer in enumerate(unique)}
        made = self._draws.for_backward(new_draws)
        return Observer(layers, device, options.randomness, options.batch_norm_group, {}, lambda: None, made_draws=made)

    def _announce_plan(self, runner: CallRunner, fitter: CallFitter, result: Pass) -> None:
        rows = runner.call.rows(runner.state)
        part_rows = fitter.part_rows if result.cut_layers else rows
        is_offloaded = result.has_offloaded or self.options.split == "offload"
        mode = "offload" if is_offloaded else "layers" if result.cut_layers else "whole"
        steps = math.ceil(rows / part_rows)
        plan = BatchPlan(rows, math.ceil(rows / steps), steps, 1, part_rows, mode=mode)
        if self.plan is None or _cost(plan) > _cost(self.plan):
            self.plan = plan
            log.info("%s", plan, extra={"is_plan": True})
            if self._on_plan is not None:
                self._on_plan(plan)


def _name_of(kind: Any) -> str:
    """Return a name for a kind of call, without its device, which another run need not share."""
    return str(kind[1:])


def _cost(plan: BatchPlan) -> tuple[int, int]:
    return _MODES_BY_COST.index(plan.mode), plan.accumulation_steps


def _needs_care(call: Call) -> bool:
    """Return False for a module that is no part of the model, such as a data set's transform."""
    is_in_graph = bool(call.parameters) or any(tensor.requires_grad for tensor in call.inputs)
    return is_in_graph and call.device.type in ("cpu", "cuda")


def _is_checkpointed() -> bool:
    return _compat.is_inside_checkpoint() or _compat.is_inside_custom_function() or _compat.is_in_backward()


def _has_graph(gradients: Any) -> bool:
    return any(gradient.requires_grad for gradient in containers.tensors(gradients))


def _explaining_shortage(watch: MemoryWatch, run_backward: Callable[[], Any]) -> Any:
    try:
        return run_backward()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.debug("%s", error)
    watch.is_short = True
    with _passing_through():
        watch.memory.release()
    raise watch.memory.does_not_fit(
        f"A backward pass needs more than {format_bytes(watch.memory.capacity())}, with all offloaded that can be. "
        "Give the run more memory, set a max_micro_batch, or make the batch smaller."
    )
