"""Defines the Lightning strategy that hands each step to the engine."""

import re
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.optim import Optimizer

from isobatch import _compat, batch_hooks, loaders, transfer
from isobatch.adapters.lightning.hook_batch import HookBatch
from isobatch.batches.batch import Batch
from isobatch.batches.layout import Layout
from isobatch.data_order import ResumePosition
from isobatch.distributed import Ranks, Shard, join_shards, shard_of, wait_for_gloo_before_forks
from isobatch.engine.engine import Engine, StepRequest
from isobatch.engine.gradients import NonFiniteGuard
from isobatch.engine.optimizer_step import OptimizerStepMemory
from isobatch.engine.planner import Planner
from isobatch.errors import UsageError
from isobatch.memory import is_out_of_memory, memory_of
from isobatch.options import SplitOptions
from isobatch.step.runner import StepRunner

T = TypeVar("T")

_USE_ACCUMULATE = (
    "This module optimises manually, so its own backward pass would see the whole notional batch on the host. "
    "Replace `loss = loss_fn(batch); self.manual_backward(loss)` with "
    "`loss = self.trainer.accumulate(loss_fn, batch)`, which runs loss_fn and backward on each micro-batch."
)
_OUTER_GRAPH = (
    "loss_fn uses a tensor that needs a gradient and was computed outside it, so it cannot be run more than once. "
    "Compute that tensor inside loss_fn."
)
_MIXED_DEVICES = re.compile("on the same device|Input type .* should be the same")
_STEP_FAILED = (
    "The optimizer ran out of memory in the middle of its step, so some weights may have moved and others not. "
    "Resume from the last checkpoint, with more memory."
)


class MicroBatchStrategy(Strategy):
    """Keeps the batch on the host, and runs forward and backward inside the step, a micro-batch at a time.

    Lightning zeroes gradients between the step and `backward`, so they are set aside and put back there. Every hook
    is therefore called once per update, as for an unsplit batch.

    The attributes have their defaults on the class, because `convert_strategy` calls no constructor.
    """

    options: SplitOptions
    engine: Engine | None = None
    """The engine of the running or latest `fit`, `validate`, `test` or `predict`."""
    fit_engine: Engine | None = None
    """The engine of the latest `fit`, which a later `validate` or `test` does not replace."""
    resume_position: ResumePosition | None = None
    """Where the data begins, during a `fit` with `ExactResume`."""
    _shard = Shard(None)
    """This rank's rows of the batch that Lightning fetched last."""
    _is_batch_whole = False
    """Whether hooks have been given all the rows of that batch, so that this rank's are still to be taken."""
    _reads_output = False
    """Whether the ranks are hidden from a script that reads the output of that batch's step."""
    _hook_batch: HookBatch | None = None
    _step_memory: OptimizerStepMemory | None = None
    _loader_index = 0
    _accumulate_calls = 0
    """How many times the present step has called `accumulate`."""
    _saved_gradients: tuple[tuple[Tensor, Tensor | None], ...] = ()
    """Each parameter with its gradient, between the step and `backward`."""

    @property
    def module(self) -> LightningModule:
        """Return the module that the engine runs."""
        return self.require_engine().runner.module

    def require_engine(self) -> Engine:
        """Return the engine, or raise `UsageError` if the trainer has not started."""
        if self.engine is None:
            raise UsageError("This call works only while the trainer is running, from a hook or step of the module.")
        return self.engine

    def observe_layout(self, batch: Any, loader: Any) -> Layout:
        """Return the layout of the present loader's batches, after it has learnt from this whole one."""
        layout = self.require_engine().planner.loader_state(self._loader_key()).layout
        holders = (self.module, getattr(self.module.trainer, "datamodule", None))
        has_hook = any(_compat.is_overridden("on_before_batch_transfer", holder) for holder in holders)
        layout.observe(batch, loaders.batch_sizes(loader), loaders.is_batch_first(loader) and not has_hook)
        return layout

    def all_gather_object(self, item: T) -> list[T]:
        """Return every rank's item, in rank order."""
        return self.require_engine().ranks.gather(item)

    def hide_ranks(self) -> None:
        """Make the script see one device, if there are several."""

    def is_hidden_from_caller(self) -> bool:
        """Return whether the code that is asking about the ranks must be told that there is one."""
        return False

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        module = trainer.lightning_module
        _refuse_unsplittable(module, trainer)
        optimizers = self.optimizers if trainer.training else []
        runner = StepRunner(module, optimizers, memory_of(self.root_device, self.options.memory_limit), self.options)
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        if ranks.size > 1:
            wait_for_gloo_before_forks()
        ranks.allocate_buffers(runner.parameters(), self.root_device)
        loaders.synchronize_rng(ranks)
        self._step_memory = OptimizerStepMemory(runner.memory) if self.root_device.type == "cuda" else None
        guard = NonFiniteGuard(getattr(self.precision_plugin, "scaler", None))
        self.engine = Engine(runner, ranks, guard, Planner(runner, self.options, ranks.size))
        if trainer.training:
            self.fit_engine = self.engine

    def teardown(self) -> None:
        if self.engine is not None:
            self.engine.runner.memory.close()
        self._shard = Shard(None)
        self._hook_batch = None
        self._step_memory = None
        self._saved_gradients = ()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "engine": None, "fit_engine": None}

    def process_dataloader(self, dataloader: object) -> object:
        if self.lightning_module is None:
            return dataloader
        return loaders.wrap_loader(dataloader, self.lightning_module.trainer, self.resume_position)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Return the batch for the hooks. Each micro-batch is moved from the host when it runs.

        On several ranks that is this rank's rows, unless the ranks are hidden from a script that reads the batch.
        """
        if self.engine is None or self.module.trainer.predicting or batch is None:
            return super().batch_to_device(batch, device, dataloader_idx)
        self._loader_index = dataloader_idx
        read = self._read_by_script()
        self._is_batch_whole = "batch" in read
        self._reads_output = "outputs" in read
        if isinstance(batch, Shard):
            self._shard = Shard(self._whole_batch(batch)) if self._is_batch_whole else batch
        else:
            self.observe_layout(batch, self._present_loader())
            takes_own_rows = self.engine.ranks.size > 1 and not self._is_batch_whole
            self._shard = self._own_rows(batch) if takes_own_rows else Shard(batch)
        self._hook_batch = None  # Free the previous one first.
        self._hook_batch = HookBatch(self._shard.data, self.engine.runner)
        return self._hook_batch.for_hooks

    def training_step(self, batch: Any, *step_args: Any) -> Any:
        """Compute the whole batch's gradient, and set it aside until `backward`."""
        self._accumulate_calls = 0
        if not self.module.automatic_optimization:
            try:
                return super().training_step(self._on_host(batch), *step_args)
            except RuntimeError as error:
                if not self._accumulate_calls and _MIXED_DEVICES.search(str(error)):
                    raise UsageError(_USE_ACCUMULATE) from error
                raise
        engine = self.require_engine()
        surviving = self._gradients_that_may_survive()
        output = engine.train(self.make_training_step(batch, *step_args))
        if output is not None:
            self._saved_gradients = tuple((parameter, parameter.grad) for parameter in engine.runner.parameters())
        engine.runner.clear_gradients()
        for parameter, gradient in surviving:
            parameter.grad = gradient
        return self._for_hooks(output)

    def make_training_step(self, batch: Any, *step_args: Any) -> StepRequest:
        """Describe to the engine a call of the module's `training_step` on this batch."""
        forward = partial(self._run_on_device, super().training_step, step_args)
        return self._step_with_backward(batch, forward)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Put back the gradients that `training_step` has computed."""
        if not self.module.automatic_optimization:
            raise UsageError(_USE_ACCUMULATE)
        return self._restore_gradients(closure_loss)

    def accumulate(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        """Add the gradient of `loss_fn` on the whole batch to the parameters, and return its merged output."""
        if self.module.automatic_optimization or not self.module.trainer.training:
            raise UsageError("accumulate is for training_step under manual optimisation. Otherwise, return the loss.")
        engine = self.require_engine()
        parameters = engine.runner.parameters()
        earlier_gradients = [parameter.grad for parameter in parameters]
        earlier_scale = engine.guard.loss_scale

        # Autocast must be off for backward. `_call_loss_fn` turns it on again for forward.
        forward = partial(self._run_on_device, self._call_loss_fn, (loss_fn,))
        try:
            with torch.autocast(self.root_device.type, enabled=False):
                output = engine.train(self._step_with_backward(batch, forward))
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                raise UsageError(_OUTER_GRAPH) from error
            raise
        self._accumulate_calls += 1

        scale_change = engine.guard.loss_scale / earlier_scale  # An overflow in fp16 lowers the loss scale.
        sums = []
        for parameter, earlier in zip(parameters, earlier_gradients, strict=True):
            if earlier is not None and scale_change != 1:
                earlier.mul_(scale_change)
            sums.append((parameter, _add_gradients(earlier, parameter.grad)))
            parameter.grad = None
        self._saved_gradients = tuple(sums)
        self._restore_gradients(_loss_of(output))
        return output

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Step the optimizer, in memory that is reserved once the gradient is known.

        Refuses a module that optimises manually and has not called `accumulate`.
        """
        is_stepping = False

        def checked_closure() -> Any:
            nonlocal is_stepping
            is_stepping = False
            result = closure()
            if not self.module.automatic_optimization and not self._accumulate_calls:
                raise UsageError(_USE_ACCUMULATE)
            if self._step_memory is not None:
                stack.enter_context(self._step_memory.reserved(optimizer))
            is_stepping = True
            return result

        with ExitStack() as stack:
            try:
                return super().optimizer_step(optimizer, checked_closure, model, **kwargs)
            except Exception as error:
                if is_stepping and is_out_of_memory(error):
                    raise self.require_engine().runner.memory.does_not_fit(_STEP_FAILED) from error
                raise

    def validation_step(self, batch: Any, *step_args: Any) -> Any:
        return self._evaluate(super().validation_step, batch, step_args)

    def test_step(self, batch: Any, *step_args: Any) -> Any:
        return self._evaluate(super().test_step, batch, step_args)

    def _evaluate(self, step_fn: Callable[..., Any], batch: Any, step_args: tuple[Any, ...]) -> Any:
        # The position is the loader and the batch's index. It starts below 0, so no training step has the same one.
        position = (-1 - self._loader_index, *step_args[:1])
        forward = partial(self._run_on_device, step_fn, step_args)
        step = StepRequest(
            self._loader_key(), self._as_shard(batch), forward, None, position, reads_output=self._reads_output
        )
        return self._for_hooks(self.require_engine().evaluate(step))

    def _step_with_backward(self, batch: Any, forward: Callable[[Any], Any]) -> StepRequest:
        def backward(loss: Tensor) -> None:
            self.precision_plugin.backward(self.require_engine().guard.scale_loss(loss), self.module, None)

        key = self._loader_key()
        if self._accumulate_calls:  # Each of a step's losses needs its own amount of memory, and so its own plan.
            key = (key, self._accumulate_calls)
        trainer = self.module.trainer
        position: tuple[int, ...] = (trainer.global_step, self._accumulate_calls)
        if not self.module.automatic_optimization:  # Such a module may take several batches to one optimizer step.
            position = (trainer.global_step, _compat.batches_completed_in_epoch(trainer), self._accumulate_calls)
        return StepRequest(
            key, self._as_shard(batch), forward, backward, position, _is_last_batch(trainer), self._reads_output
        )

    def _gradients_that_may_survive(self) -> list[tuple[Tensor, Tensor]]:
        """Return the earlier gradients that Lightning may not zero, with their parameters. Only these are kept."""
        zeroed: set[Tensor] = set()
        if not _compat.is_overridden("optimizer_zero_grad", self.module):
            zeroed = {
                each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"]
            }
        parameters = self.require_engine().runner.parameters()
        return [(each, each.grad) for each in parameters if each not in zeroed and each.grad is not None]

    def _as_shard(self, batch: Any) -> Shard:
        """Return `batch`, which a hook may have replaced, with the place in the notional batch of the fetched rows."""
        data = self._on_host(batch)
        return self._own_rows(data) if self._is_batch_whole else replace(self._shard, data=data)

    def _read_by_script(self) -> set[str]:
        """Return those of "batch" and "outputs" that a script from which the ranks are hidden reads between steps."""
        if not self.options.hides_ranks:
            return set()
        if self.module.trainer.training and not self.module.automatic_optimization:
            return {"batch", "outputs"}  # All of `training_step` but its calls of `accumulate` is like a hook.
        return batch_hooks.arguments_read(self.module.trainer)

    def _own_rows(self, whole: Any) -> Shard:
        return shard_of(self._as_batch(whole), self.require_engine().ranks, self.options.batch_norm_group or 1)

    def _whole_batch(self, shard: Shard) -> Any:
        """Return the batch of which each rank has loaded a shard. All ranks must call it."""
        ranks = self.require_engine().ranks
        own = self._as_batch(shard.data)
        if not any(ranks.gather(own.has_split_batch or own.why_unsplittable)):
            return join_shards(shard, own, ranks).data
        assert shard.load_whole is not None
        whole = ranks.broadcast(shard.load_whole() if ranks.rank == 0 else None)
        return self.precision_plugin.convert_input(whole)

    def _as_batch(self, data: Any) -> Batch:
        return Batch(data, self.module, self.require_engine().planner.loader_state(self._loader_key()).layout)

    def _for_hooks(self, output: Any) -> Any:
        return output if self._hook_batch is None else self._hook_batch.output_for_hooks(output)

    def _on_host(self, batch: Any) -> Any:
        return batch if self._hook_batch is None else self._hook_batch.for_step(batch)

    def _present_loader(self) -> Any:
        """Return the loader of the present batch. In training, that may be a dict or a list of loaders."""
        trainer = self.module.trainer
        if trainer.training:
            return trainer.train_dataloader
        loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if isinstance(loader, dict):
            loader = list(loader.values())
        is_list_of_loaders = isinstance(loader, list | tuple) and self._loader_index < len(loader)
        return loader[self._loader_index] if is_list_of_loaders else loader

    def _loader_key(self) -> Hashable:
        """Return the key under which the engine keeps what it knows of the present loader. Checkpoints hold "train"."""
        trainer = self.module.trainer
        if trainer.training:
            return "train"
        stage = "test" if trainer.testing else "validate"
        return stage, self._loader_index

    def _run_on_device(self, step_fn: Callable[..., Any], step_args: tuple[Any, ...], micro_batch: Any) -> Any:
        return step_fn(self._move_micro_batch(micro_batch), *step_args)

    def _move_micro_batch(self, micro_batch: Any) -> Any:
        """Move a micro-batch through Lightning's hooks. Unless the user has written the move, it is made beforehand."""
        if self.root_device.type == "cuda":
            holders = (self.module, getattr(self.module.trainer, "datamodule", None))
            if any(_compat.is_overridden("transfer_batch_to_device", holder) for holder in holders):
                micro_batch = transfer.pin_tensors(micro_batch)
            else:
                micro_batch = transfer.move_tensors(micro_batch, self.root_device)
        return super().batch_to_device(micro_batch, dataloader_idx=self._loader_index)

    def _call_loss_fn(self, micro_batch: Any, loss_fn: Callable[[Any], Any]) -> Any:
        with self.precision_plugin.train_step_context():
            return loss_fn(micro_batch)

    def _restore_gradients(self, loss: Tensor) -> Tensor:
        """Add the saved gradients to the parameters, between the hooks that surround a backward pass."""
        self.precision_plugin.pre_backward(loss, self.module)
        for parameter, gradient in self._saved_gradients:
            parameter.grad = _add_gradients(parameter.grad, gradient)
        self._saved_gradients = ()
        return self.precision_plugin.post_backward(loss, self.module)


def strategy_of(trainer: Trainer) -> MicroBatchStrategy:
    """Return the strategy of an `isobatch.Trainer`, for one of our callbacks. Raises `UsageError` for any other."""
    if not isinstance(trainer.strategy, MicroBatchStrategy):
        raise UsageError("isobatch's callbacks need an isobatch.Trainer. Use it in place of lightning.Trainer.")
    return trainer.strategy


def _is_last_batch(trainer: Trainer) -> bool:
    """Return whether the present batch is the last that the run allows, or the last full one before a short one."""
    if trainer.global_step + 1 == trainer.max_steps:
        return True
    if trainer.current_epoch + 1 != trainer.max_epochs:
        return False
    batches_left = trainer.num_training_batches - _compat.batches_completed_in_epoch(trainer) - 1
    return trainer.is_last_batch or (batches_left == 1 and len(loaders.batch_sizes(trainer.train_dataloader)) > 1)


def _add_gradients(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    """Return the sum, made in place in `earlier`. None stands for no gradient."""
    if earlier is None:
        return later
    if later is None:
        return earlier
    return earlier.add_(later)


def _loss_of(output: Any) -> Tensor:
    """Return the loss in a step's output, or 0 if the step returned None."""
    if output is None:
        return torch.zeros(())
    loss: Tensor = output if isinstance(output, Tensor) else output["loss"]
    return loss


def _refuse_unsplittable(module: LightningModule, trainer: Trainer) -> None:
    """Raise `UsageError` if the module or trainer uses something that cannot work on micro-batches."""
    if trainer.accumulate_grad_batches != 1:
        raise UsageError("isobatch.Trainer accumulates by itself. Remove accumulate_grad_batches and its scheduler.")
    for name in ("training_step", "validation_step", "test_step"):
        if _compat.takes_dataloader_iter(getattr(module, name)):
            raise UsageError(f"{name} takes `dataloader_iter`, so there is no batch to split. Make it take `batch`.")
    if trainer.world_size == 1:
        return
    if any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules()):
        raise UsageError(
            "SyncBatchNorm needs every rank to run the same micro-batches. Drop sync_batchnorm: plain BatchNorm "
            "already takes its statistics over the whole notional batch, on all ranks."
        )
    if any(getattr(layer, "dist_sync_on_step", False) for layer in module.modules()):
        raise UsageError("Drop dist_sync_on_step: a metric that the step logs is already that of all ranks' rows.")
