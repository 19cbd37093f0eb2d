"""Runs the `training_step` of a module that optimises manually: once, with each of its module calls cut to fit."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from isobatch import one_device, rng
from isobatch.adapters.lightning import _compat, batch_hooks, loaders, step_source
from isobatch.adapters.lightning.stats import TrainerStats
from isobatch.calls.splitter import CallSplitter
from isobatch.engine import status
from isobatch.engine.engine import Engine
from isobatch.engine.gradients import gradient_norms
from isobatch.errors import LateAuditError, UsageError
from isobatch.memory import is_out_of_memory
from isobatch.patching import replaced
from isobatch.step.observer import Observer

_STEP_DRAWS = -1
"""Keeps the key of a step's own draws apart from the keys of its calls of `accumulate`, which count from 0."""
_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
_MIXED_DEVICES = re.compile("on the same device|Input type .* should be the same")
_USE_ACCUMULATE = "`loss = loss_fn(batch); self.manual_backward(loss)` with `self.trainer.accumulate(loss_fn, batch)`"
_VISIBLE_RANKS = (
    "This module runs its own backward pass, so on several devices each must run the whole batch as one device would. "
    "Call trainer.hide_ranks() before fit, or use one device. To share the rows out among the devices instead, replace "
    f"{_USE_ACCUMULATE}."
)
_BATCH_ON_HOST = (
    "This training_step has a call of trainer.accumulate, so it gets its batch on the host, before the transfer hooks. "
    "To use the batch outside loss_fn, take `self.trainer.strategy.batch_to_device(batch)`."
)
_OWN_CODE_DOES_NOT_FIT = (
    "training_step ran out of memory outside its module calls, where nothing can be cut, and a step that optimises "
    f"manually cannot be run again. Move the large computation into a module, replace {_USE_ACCUMULATE}, or use more "
    "memory."
)


class ManualStep:
    """Runs the manual steps of one `fit`. A step is never repeated, since it may have stepped an optimizer.

    Attributes:
        calls: The splitter of the module calls that the steps make outside `accumulate`.
        keeps_batch_on_host: Whether the step gets its batch as it was loaded, for `accumulate` to move in parts.
        has_visible_ranks: Whether there are several ranks that are not hidden, so that only `accumulate` is right.
        is_running: Whether a step is running.
        is_accumulating: Whether a call of `accumulate` is running.
        has_moved_batch: Whether the present step's whole batch has gone through the transfer hooks.
        accumulate_calls: How many times the present step has called `accumulate`.
        unaudited_since: The `global_step` from which on some rank's cut calls await an audit, or None.
    """

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer = trainer
        self._engine = engine
        self._runner = engine.runner
        self.has_visible_ranks = engine.ranks.size > 1 and not engine.hides_ranks
        self.calls = CallSplitter(engine.runner.options)
        self.keeps_batch_on_host = self.has_visible_ranks or step_source.calls_accumulate(trainer.lightning_module)
        self.is_running = False
        self.has_moved_batch = False
        self.accumulate_calls = 0
        self.unaudited_since: int | None = None
        self.is_accumulating = False
        self._gradient_norms = torch.zeros(1)
        self._acts_on_training = cache(step_source.acts_on_training)

    @property
    def is_split_invariant(self) -> bool | None:
        """Return whether every update so far was the whole batch's, or None if that is not known."""
        by_engine = status.is_split_invariant(self._engine) if self._engine.has_run_training else True
        return None if by_engine and self.calls.has_cut_fused_draws else by_engine

    def add_to(self, stats: TrainerStats) -> TrainerStats:
        """Return the engine's statistics, with what the steps have done outside `accumulate`."""
        if self.unaudited_since is not None:
            # The gradients of a batch that has stepped no optimizer are in doubt too.
            audited_updates = max(0, min(stats.audited_updates, self.unaudited_since, self._trainer.global_step - 1))
            stats = replace(stats, audited_updates=audited_updates)
        if self._engine.has_run_training:
            return stats
        micro_batches = 1 if self.calls.plan is None else self.calls.plan.accumulation_steps
        return replace(stats, micro_batches=micro_batches, gradient_norm=math.hypot(*self._gradient_norms.tolist()))

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold so that a resumed run makes the audits that are still due."""
        unaudited = self.calls.states.unaudited()
        own = {name: unaudited[layer] for name, layer in self._runner.layers.items() if layer in unaudited}
        cut_layers: dict[str, dict[str, list[str]]] = {}
        for of_rank in self._engine.ranks.gather(own):
            for name, by_kind in of_rank.items():
                joined = cut_layers.setdefault(name, {})
                joined |= {kind: sorted({*joined.get(kind, ()), *layers}) for kind, layers in by_kind.items()}
        return {"since": self.unaudited_since, "layers": cut_layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""
        self.unaudited_since = state["since"]
        for name, layer in self._runner.module.named_modules():
            if name in state["layers"]:
                self.calls.states.restore_unaudited(layer, state["layers"][name])

    def run(self, step: Callable[[Any], Any], batch: Any, move: Callable[[Any], Any]) -> Any:
        """Return what the step does for the batch, which is on the host. `move` takes it through the transfer hooks."""
        self.accumulate_calls = 0
        self.has_moved_batch = not self.keeps_batch_on_host
        self.calls.is_last_batch = loaders.is_last_batch(self._trainer)
        self._runner.refresh_layers()
        with self._following_first_rank(), self._explaining_errors(), self._recording_audits(), ExitStack() as stack:
            stack.enter_context(replaced(self, "is_running", True))
            # An optimizer that wraps another may take no hook of its own.
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
            if self.keeps_batch_on_host:
                stack.enter_context(self._checking_backward())
            else:
                self._enter_as_one_device(stack)
                batch = move(batch)
            stack.enter_context(self._logging_once())
            stack.enter_context(self.calls.intercepting(self._repeatable_layers()))
            return step(batch)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Let the engine reach the other ranks, for one call of `accumulate`."""
        with replaced(self, "is_accumulating", True), one_device.suspended():
            yield
        self.accumulate_calls += 1

    def _enter_as_one_device(self, stack: ExitStack) -> None:
        """Key the draws that the step makes outside its module calls, and hide the other ranks from it."""
        runner = self._runner
        has_other_ranks = runner.ranks.size > 1
        if runner.randomness != "native" or has_other_ranks:
            key = self._engine.key_of(self._trainer.global_step, _compat.batches_completed(self._trainer), _STEP_DRAWS)
            stack.enter_context(rng.seeded_torch(runner.device, key, key))
            stack.enter_context(rng.seeded_python_and_numpy(key))
        observer = Observer(runner.layers, runner.device, runner.randomness, None, {}, on_fused_draw=lambda: None)
        stack.enter_context(observer.active())
        stack.enter_context(self.calls.repeating_in_backward(observer.made_draws))
        if has_other_ranks:
            stack.enter_context(one_device.active(runner.layers.values(), has_whole_batch=True))

    def _repeatable_layers(self) -> list[nn.Module]:
        """Return the layers whose calls may be cut. Of a `forward` that must run once, only the calls inside may."""
        layers = self._runner.layers.values()
        return [each for each in layers if not isinstance(each, LightningModule) or not self._acts_on_training(each)]

    def _logging_once(self) -> AbstractContextManager[None]:
        """Return a context in which a module call that is run several times logs only once, for all its rows."""
        module = self._trainer.lightning_module
        log = module.log
        return replaced(module, "log", lambda *args, **kwargs: self.calls.once(partial(log, *args, **kwargs)))

    def _after_optimizer_step(self, optimizer: Optimizer, *step_arguments: Any) -> None:
        if self.is_accumulating:
            return
        if not self.accumulate_calls:
            if optimizer in self._trainer.optimizers:
                self._require_whole_batch()
            self._gradient_norms = gradient_norms([p for group in optimizer.param_groups for p in group["params"]])
        self.calls.count_update(optimizer)

    def _checking_backward(self) -> AbstractContextManager[None]:
        """Return a context that refuses a backward pass outside `accumulate`, if its gradient would be wrong."""
        backward = torch.autograd.backward

        def checked_backward(*args: Any, **kwargs: Any) -> None:
            if not self.is_accumulating:
                self._require_whole_batch()
            backward(*args, **kwargs)

        return replaced(torch.autograd, "backward", checked_backward)

    def _require_whole_batch(self) -> None:
        """Raise `UsageError` unless the step has the batch that plain Lightning would give it on one device."""
        if self.has_visible_ranks:
            raise UsageError(_VISIBLE_RANKS)
        if not self.has_moved_batch and any(batch_hooks.has_data_hook(self._trainer, name) for name in _TRANSFER_HOOKS):
            raise UsageError(_BATCH_ON_HOST)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise self._runner.memory.does_not_fit(_OWN_CODE_DOES_NOT_FIT) from error
            if isinstance(error, RuntimeError) and not self.has_moved_batch and _MIXED_DEVICES.search(str(error)):
                raise UsageError(_VISIBLE_RANKS if self.has_visible_ranks else _BATCH_ON_HOST) from error
            raise

    @contextmanager
    def _recording_audits(self) -> Iterator[None]:
        """Follow the audits of the module calls in `global_step`, which leaves out some of the optimizers' steps."""
        global_step = self._trainer.global_step
        updates = self.calls.updates
        try:
            yield
        except LateAuditError as error:
            by_calls = global_step if self.unaudited_since is None else self.unaudited_since
            error.audited_updates = min(by_calls, status.audited_updates(self._engine, global_step))
            raise
        if self.calls.updates == updates and self._trainer.optimizers:
            self.calls.count_update(self._trainer.optimizers[0])  # The gradients that the batch leaves need an audit.
        if self.calls.audited_updates >= self.calls.updates:
            self.unaudited_since = None
        elif self.calls.audited_updates >= updates:
            self.unaudited_since = global_step

    @contextmanager
    def _following_first_rank(self) -> Iterator[None]:
        """Give hidden ranks the first one's weights after a step, since each may have cut its calls in another way."""
        ranks = self._engine.ranks
        if not self._engine.hides_ranks:
            yield
            return
        with ranks.failing_together():
            yield
            reports = ranks.exchange((self._trainer.global_step, self.unaudited_since, self.calls.plan is not None))
        global_steps, unaudited, have_own_calls = zip(*reports, strict=True)
        if len(set(global_steps)) > 1:
            raise UsageError(
                f"The ranks have made different numbers of optimizer steps: {list(global_steps)}. Do not let "
                "training_step decide that by its rank, or use one device."
            )
        self.unaudited_since = min((update for update in unaudited if update is not None), default=None)
        if any(have_own_calls) or not self.accumulate_calls:
            ranks.copy_from_first([*self._runner.parameters(), *self._runner.module.buffers()])
