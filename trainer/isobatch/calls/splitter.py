"""Defines `CallSplitter`, through which an adapter fits the module calls of a loop that it cannot run twice."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from isobatch import _compat, batch_norm, libraries
from isobatch.batches import containers
from isobatch.calls import draws
from isobatch.calls.auditor import CallAuditor
from isobatch.calls.backward import run_backward
from isobatch.calls.call import Call, Undo
from isobatch.calls.fitting import CallFitter, NeedsWatch, NotRepeatable
from isobatch.calls.memory_watch import MemoryWatch
from isobatch.calls.module_states import ModuleStates
from isobatch.calls.plans import cost_of, plan_of
from isobatch.calls.runner import CallRunner, Pass
from isobatch.calls.state import CallState
from isobatch.calls.suspension import is_suspended, passing_through
from isobatch.memory import is_out_of_memory, total_bytes, trained
from isobatch.options import SplitOptions
from isobatch.patching import replaced
from isobatch.plan import BatchPlan
from isobatch.randomness.draws import MadeDraws

log = logging.getLogger("isobatch")

_MAX_UNMEASURED_GROWTH = 1.25
"""An input that is up to this many times as large as one that was measured is run without a watch."""
_ADAM_MOMENTS = 2

_splitters: "weakref.WeakSet[CallSplitter]" = weakref.WeakSet()


@contextmanager
def suspended() -> Iterator[None]:
    """Keep every `CallSplitter` from acting in the block, in which a trainer cuts the batches itself."""
    if not is_suspended():
        for splitter in list(_splitters):
            splitter.stop_watching()
    with passing_through():
        yield


class CallSplitter:
    """Runs each outermost module call, and each backward pass, to the result that unlimited memory would give.

    Only the thread that made it is affected. `on_plan` is told of each new plan.

    Attributes:
        is_last_batch: Whether the adapter knows that training ends with the present batch, which may call for an audit.
        updates: How many optimizer steps have been counted.
        plan: How the training call that needs the most care is run, or None before the first.
        states: What has been learnt about each module, including which of its calls await an audit.
    """

    def __init__(self, options: SplitOptions, on_plan: Callable[[BatchPlan], None] | None = None) -> None:
        self.options = options
        self.is_last_batch = False
        self.updates = 0
        self.plan: BatchPlan | None = None
        self.states = ModuleStates()
        self._on_plan = on_plan
        self._thread = threading.current_thread()
        self._watches: dict[torch.device, MemoryWatch] = {}
        self._latest_watch: MemoryWatch | None = None
        self._draws = draws.RepeatableDraws()
        self._running: CallRunner | None = None
        self._fitting: CallState | None = None
        _splitters.add(self)

    @property
    def audited_updates(self) -> int:
        """Return how many updates are known to be exact."""
        unaudited = [state.audits.unaudited_since for state in self.states.all()]
        return min((update for update in unaudited if update is not None), default=self.updates)

    @property
    def has_cut_fused_draws(self) -> bool:
        """Return whether a cut call has a GPU kernel that draws its own dropout, which cannot be keyed."""
        is_cut = self.plan is not None and self.plan.accumulation_steps > 1
        return is_cut and self.options.randomness != "exact" and any(each.has_fused_draws for each in self.states.all())

    @contextmanager
    def intercepting(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Take over the calls of these modules, and all backward passes, in the block."""
        with _compat.intercept_calls(modules, self.call), _compat.intercept_backward(self.backward):
            try:
                yield
            finally:
                self.stop_watching()

    def call(self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what the module gives. `function` calls it with its hooks, and is used if that needs no care.

        Raises `DoesNotFitError`, or `LateAuditError` if earlier calls may have been wrong.
        """
        if torch.compiler.is_compiling() or is_suspended() or not self._is_outermost(module):
            return function(*args, **kwargs)
        call = Call(module, args, kwargs, draws.next_key())
        if not _needs_care(call):
            return function(*args, **kwargs)
        state = self._state_of(call)
        runner = CallRunner(call, state, self._watch_of(call.device), self.options)
        with passing_through(), replaced(self, "_running", runner), _explaining_shortage(runner.watch):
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
        if is_suspended() or watch is None or _compat.is_in_backward() or not self._is_own_code():
            return function(*args, **kwargs)
        run = partial(function, *args, **kwargs)
        result = run_backward(run, self.states.modules(), self._draws, watch, self.options)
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

    def _state_of(self, call: Call) -> CallState:
        state = self.states.of(call)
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
        is_unmeasured = call.elements > _MAX_UNMEASURED_GROWTH * state.measured_elements
        if is_unmeasured:
            state.measured_elements = call.elements
            state.is_settled = False
            if watch.is_short and call.parameters:
                watch.memory.release()  # An earlier model that awaits garbage collection would shrink the parts.
            weights = {each for module in self.states.modules() for each in trained(module.parameters())}
            watch.later_bytes = _ADAM_MOMENTS * total_bytes(weights)
        is_thorough = is_unmeasured or _expects_audit(runner)
        with watch.memory.counting("none"):
            undo = Undo(call, state, is_thorough, checks_weights=watch.is_short or self.options.limits_rows)
        fitter = CallFitter(runner, undo)
        auditor = CallAuditor(runner, fitter, self.updates, self.is_last_batch)
        try:
            with self._watching(call, watch) if is_unmeasured or watch.is_needed or watch.is_on else nullcontext():
                result = auditor.run()
        except NeedsWatch:
            with self._watching(call, watch):
                result = auditor.run()
        if is_thorough:
            with watch.memory.counting("none"):
                state.written_paths |= undo.snapshot.written_paths()
        if call.has_gradients:
            self._announce(plan_of(runner, fitter, result))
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

    def _announce(self, plan: BatchPlan) -> None:
        if self.plan is None or cost_of(plan) > cost_of(self.plan):
            self.plan = plan
            log.info("%s", plan, extra={"is_plan": True})
            if self._on_plan is not None:
                self._on_plan(plan)


def _needs_care(call: Call) -> bool:
    """Return False for a module that is no part of the model, such as a data set's transform."""
    is_in_graph = bool(call.parameters) or any(tensor.requires_grad for tensor in call.inputs)
    return is_in_graph and call.device.type in ("cpu", "cuda")


def _is_checkpointed() -> bool:
    return _compat.is_inside_checkpoint() or _compat.is_inside_custom_function() or _compat.is_in_backward()


def _has_graph(gradients: Any) -> bool:
    return any(gradient.requires_grad for gradient in containers.tensors(gradients))


def _expects_audit(runner: CallRunner) -> bool:
    """Return whether the call is known to be one that will be cut and audited, and so undone."""
    state, options = runner.state, runner.options
    if not state.audits.is_next_scheduled or state.why_not_cut is not None:
        return False
    max_rows = min(state.max_rows, options.max_micro_batch or math.inf)
    return runner.call.rows(state) > max_rows or options.min_steps > 1


@contextmanager
def _explaining_shortage(watch: MemoryWatch) -> Iterator[None]:
    """Explain a lack of memory that no cut can mend, as when the weights alone are too large."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or _compat.is_in_backward():
            raise
        raise watch.memory.does_not_fit(f"No cut can make room. {error} Give the run more memory.") from error
