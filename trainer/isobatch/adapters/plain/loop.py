"""Decides which of a process's module calls are its loop's own, and passes those to one `CallSplitter`."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from isobatch import _compat as core_compat
from isobatch.adapters.plain import _compat, interception, parallel, settings
from isobatch.adapters.plain.hook import LoopHook
from isobatch.adapters.plain.interception import run_inside
from isobatch.adapters.plain.open_graphs import OpenGraphs
from isobatch.adapters.plain.plans import describe_plan
from isobatch.adapters.plain.unaudited import UnauditedCalls
from isobatch.batches import containers
from isobatch.calls.splitter import CallSplitter
from isobatch.errors import DoesNotFitError, set_up_logging
from isobatch.options import SplitOptions
from isobatch.plan import BatchPlan


class Loop:
    """Implements `interception.Listener` for all models of a process, since they share its memory.

    Attributes:
        hook: What a trial has installed to govern the loop. Outside a trial there is none.
    """

    def __init__(self) -> None:
        self.hook: LoopHook | None = None
        self._covers_every_module = False
        self._has_fitted_modules = False
        self._patches: ExitStack | None = None
        self._splitter: CallSplitter | None = None
        self._unaudited: UnauditedCalls | None = None
        self._graphs = OpenGraphs()
        self._device = torch.device("cpu")
        self._has_guard = False

    @property
    def updates(self) -> int:
        """Return how many steps the optimizers have made since the first call."""
        return 0 if self._splitter is None else self._splitter.updates

    @property
    def plan(self) -> BatchPlan | None:
        """Return how the training call that needs the most care is run, or None before the first."""
        return None if self._splitter is None else self._splitter.plan

    def cover_fitted_modules(self) -> None:
        """Cut the calls of the modules that `fit_to_memory` has been given, and of their copies."""
        self._has_fitted_modules = True
        self._update_patches()

    def cover_every_module(self, covers: bool) -> None:
        """Cut the calls of all other modules too, or stop doing so."""
        self._covers_every_module = covers
        self._update_patches()
        if not covers and self._splitter is not None:
            self._splitter.close()

    def close(self) -> None:
        """Leave torch as it was, and forget what has been learnt."""
        self._has_fitted_modules = False
        self.cover_every_module(False)
        self._splitter = None

    def forget_parent(self) -> None:
        """Free a forked process of its parent's limit. If it is a rank, its first call starts a splitter of its own."""
        if self._splitter is not None:
            self._splitter.stop_watching()
            self._splitter = None

    def call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stored = settings.stored(module)
        if (stored is None and not self._covers_every_module) or not _may_be_trained(module, args, kwargs):
            if self._has_fitted_modules and parallel.world_size() > 1 and settings.are_stored_inside(module):
                parallel.refuse_sharding(module)
            return function(*args, **kwargs)
        if _compat.is_called_by_other_owner():
            return run_inside(function, *args, **kwargs)
        parallel.refuse_sharding(module)
        if parallel.is_wrapper(module) or (self._splitter is None and _is_background_work()):
            return function(*args, **kwargs)

        options = settings.options_of(stored or {}, self.hook)
        splitter = self._splitter or self._start(options)
        if core_compat.is_in_backward():  # The loop's own activation checkpoint may be repeating the call.
            return run_inside(splitter.call, module, function, *args, **kwargs)
        splitter.options = options
        self._device = next((parameter.device for parameter in module.parameters()), self._device)
        self._guard_collectives()
        if self._unaudited is not None:
            self._unaudited.before_call(module)
        output = self._reporting(run_inside, splitter.call, module, function, *args, **kwargs)
        self._graphs.add(output, options)
        if self.hook is not None and self._unaudited is not None:
            self.hook.on_audit_state(self._unaudited.describe())
        return output

    def prepare_parallel(self, wrapper: nn.DataParallel[nn.Module]) -> None:
        is_covered = self._covers_every_module or settings.are_stored_inside(wrapper)
        if is_covered and not _compat.is_called_by_other_owner():
            parallel.keep_on_one_device(wrapper)

    def backward(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        splitter = self._splitter
        if splitter is None or core_compat.is_in_backward() or _compat.is_called_by_other_owner():
            return function(*args, **kwargs)
        splitter.options = self._graphs.shared_options() or splitter.options
        return self._reporting(splitter.backward, function, *args, **kwargs)

    def count_update(self, optimizer: Optimizer) -> None:
        if _compat.is_called_by_other_owner():
            return
        self._graphs.clear()
        if self._splitter is not None:
            self._splitter.count_update(optimizer)
        if self.hook is not None:
            self.hook.on_update()

    def _update_patches(self) -> None:
        is_needed = self._covers_every_module or self._has_fitted_modules
        if is_needed and self._patches is None:
            self._patches = interception.intercept(self)
        elif not is_needed and self._patches is not None:
            self._patches.close()
            self._patches = None

    def _start(self, options: SplitOptions) -> CallSplitter:
        set_up_logging()
        self._splitter = CallSplitter(options, self._report_plan)
        if self.hook is not None:
            self._unaudited = UnauditedCalls(self._splitter, self.hook.on_start())
        return self._splitter

    def _guard_collectives(self) -> None:
        if not self._has_guard and parallel.world_size() > 1:
            self._has_guard = True
            parallel.notice_collectives(self._on_collective)

    def _on_collective(self) -> None:
        if self._splitter is not None:
            self._splitter.forbid_repetition(parallel.COLLECTIVE_CAUSE)

    def _reporting(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the function, and tell the hook if it fails for lack of memory, or in an audit."""
        try:
            return function(*args, **kwargs)
        except DoesNotFitError as error:
            if self.hook is not None:
                self.hook.on_failure(error)
            raise

    def _report_plan(self, plan: BatchPlan) -> None:
        if self.hook is not None and self._splitter is not None:
            self.hook.on_plan(*describe_plan(plan, self._splitter, self._device, parallel.world_size()))


def _may_be_trained(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Return False for a module that is no part of a model, such as a transform. It may still call one that is."""
    has_parameters = next(module.parameters(), None) is not None
    return has_parameters or any(tensor.requires_grad for tensor in containers.tensors((args, kwargs)))


def _is_background_work() -> bool:
    """Return whether a thread only evaluates beside the loop. A splitter serves the one thread that starts it."""
    return threading.current_thread() is not threading.main_thread() and not torch.is_grad_enabled()


LOOP = Loop()
"""The loop of this process."""
os.register_at_fork(after_in_child=LOOP.forget_parent)
