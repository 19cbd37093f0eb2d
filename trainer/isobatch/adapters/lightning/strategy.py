"""Defines the Lightning strategy that hands each step to a `Splitter`."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from isobatch import transfer
from isobatch.adapters.lightning import _compat, batch_hooks, loaders
from isobatch.adapters.lightning.data_order import ResumePosition
from isobatch.adapters.lightning.hook_batch import HookBatch
from isobatch.adapters.lightning.manual_step import ManualStep
from isobatch.adapters.lightning.runtime import runtime_of
from isobatch.batches.batch import LOSS, Batch
from isobatch.batches.layout import Layout
from isobatch.data.loaders import is_batch_first
from isobatch.distributed import Shard, join_shards
from isobatch.engine.engine import Engine, StepRequest
from isobatch.engine.gradients import add_gradients
from isobatch.engine.optimizer_step import OptimizerStepMemory
from isobatch.errors import UsageError
from isobatch.memory import is_out_of_memory
from isobatch.options import SplitOptions
from isobatch.splitter import Splitter, Step
from isobatch.step.loss import loss_terms

T = TypeVar("T")

_OUTER_GRAPH = (
    "loss_fn uses a tensor that needs a gradient and was computed outside it, so it cannot be run more than once. "
    "Compute that tensor inside loss_fn."
)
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
    _splitter: Splitter | None = None
    """The splitter of the running or latest `fit`, `validate`, `test` or `predict`."""
    fit_engine: Engine | None = None
    """The engine of the latest `fit`, which a later `validate` or `test` does not replace."""
    manual: ManualStep | None = None
    """The runner of the latest `fit`'s steps, if its module has optimised manually."""
    resume_position: ResumePosition | None = None
    """Where the data begins, during a `fit` with `ExactResume`."""
    _shard = Shard(None)
    """This rank's rows of the batch that Lightning fetched last."""
    _is_batch_whole = False
    """Whether hooks were given all rows of the latest batch, so that this rank's rows are still to be taken."""
    _reads_output = False
    """Whether the ranks are hidden from a script that reads the output of the latest batch's step."""
    _hook_batch: HookBatch | None = None
    _step_memory: OptimizerStepMemory | None = None
    _loader_index = 0
    _saved_gradients: tuple[tuple[Tensor, Tensor | None], ...] = ()
    """Each parameter with its gradient, between the step and `backward`."""

    @property
    def splitter(self) -> Splitter:
        """Return the splitter, or raise `UsageError` if the trainer has not started."""
        if self._splitter is None:
            raise UsageError("This call works only while the trainer is running, from a hook or step of the module.")
        return self._splitter

    @property
    def engine(self) -> Engine | None:
        """Return the splitter's engine, or None if the trainer has not started."""
        return None if self._splitter is None else self._splitter.engine

    @property
    def module(self) -> LightningModule:
        """Return the module that the splitter runs."""
        return cast(LightningModule, self.require_engine().runner.module)

    def require_engine(self) -> Engine:
        """Return the engine, or raise `UsageError` if the trainer has not started."""
        return self.splitter.engine

    def observe_layout(self, batch: Any, loader: Any) -> Layout:
        """Return the layout of the present loader's batches, after it has learnt from this whole one."""
        layout = self.require_engine().planner.loader_state(self._loader_key()).layout
        has_hook = batch_hooks.has_data_hook(self.module.trainer, "on_before_batch_transfer")
        sizes = loaders.notional_batch_sizes(loader, self.module.trainer)
        layout.observe(batch, sizes, is_batch_first(loader) and not has_hook)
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
        _refuse_unsplittable(trainer.lightning_module, trainer)
        self._splitter = Splitter(trainer.lightning_module, runtime_of(trainer, self._move_micro_batch), self.options)
        engine = self._splitter.engine
        self._step_memory = OptimizerStepMemory(engine.runner.memory) if self.root_device.type == "cuda" else None
        if trainer.training:
            self.fit_engine = engine
            self.manual = None

    def teardown(self) -> None:
        if self.manual is not None:
            self.manual.calls.close()
        if self._splitter is not None:
            self._splitter.close()
        self._shard = Shard(None)
        self._hook_batch = None
        self._step_memory = None
        self._saved_gradients = ()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_splitter": None, "fit_engine": None, "manual": None}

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
        if self.manual is not None and self.manual.is_running:  # The step itself is asking.
            self.manual.has_moved_batch = True
            return self._move_micro_batch(batch)
        self._loader_index = dataloader_idx
        read = self._read_by_script()
        self._is_batch_whole = "batch" in read
        self._reads_output = "outputs" in read
        if isinstance(batch, Shard):
            self._shard = Shard(self._whole_batch(batch)) if self._is_batch_whole else batch
        else:
            self.observe_layout(batch, loaders.present_loader(self.module.trainer, self._loader_index))
            takes_own_rows = self.engine.ranks.size > 1 and not self._is_batch_whole
            self._shard = self.splitter.own_rows(batch, self._loader_key()) if takes_own_rows else Shard(batch)
        self._hook_batch = None  # Free the previous one first.
        self._hook_batch = HookBatch(self._shard.data, self.module.trainer, self.engine.runner)
        return self._hook_batch.for_hooks

    def training_step(self, batch: Any, *step_args: Any) -> Any:
        """Compute the whole batch's gradient, and set it aside until `backward`."""
        if not self.module.automatic_optimization:
            return self._run_manual_step(self._on_host(batch), step_args)
        runner = self.require_engine().runner
        surviving = self._gradients_that_may_survive()
        runner.clear_gradients()
        loss_fn = self._with_arguments(super().training_step, step_args)
        output = self.splitter.backward(loss_fn, self._as_shard(batch), self._training_step_now())
        if output is not None:
            self._set_gradients_aside()
        else:
            runner.clear_gradients()
        for parameter, gradient in surviving:
            parameter.grad = gradient
        return self._for_hooks(output)

    def make_training_step(self, batch: Any, *step_args: Any) -> StepRequest:
        """Describe to the engine a call of the module's `training_step` on this batch, for a dry run."""
        loss_fn = self._with_arguments(super().training_step, step_args)
        return self.splitter.request(loss_fn, self._as_shard(batch), self._training_step_now(), is_training=True)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Put back the gradients that `training_step` has computed."""
        if not self.module.automatic_optimization:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        return self._restore_gradients(closure_loss)

    def accumulate(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        """Add the gradient of `loss_fn` on the whole batch to the parameters, and return its merged output."""
        if self.module.automatic_optimization or not self.module.trainer.training:
            raise UsageError("accumulate is for training_step under manual optimisation. Otherwise, return the loss.")
        manual = self.require_manual()
        if not manual.keeps_batch_on_host:
            batch = move_data_to_device(batch, torch.device("cpu"))
        with_autocast = partial(self._call_loss_fn, loss_fn)
        try:
            with manual.accumulating(), self._without_autocast():  # Autocast must be on only for forward.
                output = self.splitter.backward(with_autocast, self._as_shard(batch), self._training_step_now())
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                raise UsageError(_OUTER_GRAPH) from error
            raise
        self._set_gradients_aside()
        self._restore_gradients(torch.zeros(()) if output is None else loss_terms(output)[LOSS])
        return output

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Step the optimizer, in memory that is reserved once the gradient is known."""
        is_stepping = False

        def checked_closure() -> Any:
            nonlocal is_stepping
            is_stepping = False
            result = closure()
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

    def require_manual(self) -> ManualStep:
        """Return the runner of this `fit`'s manual steps, which is made at the first call."""
        if self.manual is None:
            self.manual = ManualStep(self.module.trainer, self.require_engine())
        return self.manual

    def _run_manual_step(self, batch: Any, step_args: tuple[Any, ...]) -> Any:
        engine = self.require_engine()
        manual = self.require_manual()
        size = sum(Batch(batch, self.module, engine.planner.loader_state(self._loader_key()).layout).sizes)
        output = manual.run(self._with_arguments(super().training_step, step_args), batch, self._move_micro_batch)
        if not manual.accumulate_calls and not manual.has_visible_ranks:  # The engine counts the batches that it runs.
            engine.units_seen += size
        return output

    def _evaluate(self, step_fn: Callable[..., Any], batch: Any, step_args: tuple[Any, ...]) -> Any:
        # The position is the loader and the batch's index. It starts below 0, so no training step has the same one.
        position = (-1 - self._loader_index, *step_args[:1])
        step = Step(self.module.trainer.global_step, position, self._loader_key(), reads_output=self._reads_output)
        output = self.splitter.evaluate(self._with_arguments(step_fn, step_args), self._as_shard(batch), step)
        return self._for_hooks(output)

    def _with_arguments(self, step_fn: Callable[..., Any], step_args: tuple[Any, ...]) -> Callable[[Any], Any]:
        """Return a function that runs the step on a micro-batch. Under mixed precision, the step turns autocast on."""
        is_mixed = isinstance(self.precision_plugin, MixedPrecision)

        def run_step(micro_batch: Any) -> Any:
            with self._without_autocast() if is_mixed else nullcontext():
                return step_fn(micro_batch, *step_args)

        return run_step

    def _without_autocast(self) -> torch.autocast:
        """Switch autocast off for a block. Where the block turns it on, it has no cache of converted weights.

        Lightning 2.5.0 leaves that cache on. It outlasts an optimizer's step, and after a pass under `no_grad` it gives
        weights that get no gradient. The check of a layer empties it, so the result would depend on the split.
        """
        return torch.autocast(self.root_device.type, enabled=False, cache_enabled=False)

    def _training_step_now(self) -> Step:
        """Return where in the run the present training step, or its present call of `accumulate`, stands."""
        key = self._loader_key()
        calls = 0 if self.module.automatic_optimization else self.require_manual().accumulate_calls
        if calls:  # Each of a step's losses needs its own amount of memory, and so its own plan.
            key = (key, calls)
        trainer = self.module.trainer
        is_automatic = self.module.automatic_optimization
        position: tuple[int, ...] = (trainer.global_step, calls)
        if not is_automatic:  # Such a module may take several batches to one optimizer step.
            position = (trainer.global_step, _compat.batches_completed_in_epoch(trainer), calls)
        is_last = loaders.is_last_batch(trainer)
        return Step(
            trainer.global_step, position, key, is_last, self._reads_output, discards_inner_gradients=is_automatic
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
        if self._is_batch_whole:
            return self.splitter.own_rows(data, self._loader_key())
        return replace(self._shard, data=data)

    def _read_by_script(self) -> set[str]:
        """Return which of "batch" and "outputs" a script reads between steps, if the ranks are hidden from it."""
        if not self.options.hides_ranks:
            return set()
        if self.module.trainer.training and not self.module.automatic_optimization:
            return {"batch", "outputs"}  # All of `training_step` but its calls of `accumulate` is like a hook.
        return batch_hooks.arguments_read(self.module.trainer)

    def _whole_batch(self, shard: Shard) -> Any:
        """Return the batch of which each rank has loaded a shard. All ranks must call it."""
        ranks = self.require_engine().ranks
        own = Batch(shard.data, self.module, self.require_engine().planner.loader_state(self._loader_key()).layout)
        if not any(ranks.gather(own.has_split_batch or own.why_unsplittable)):
            return join_shards(shard, own, ranks).data
        assert shard.load_whole is not None
        whole = ranks.broadcast(shard.load_whole() if ranks.rank == 0 else None)
        return self.precision_plugin.convert_input(whole)

    def _for_hooks(self, output: Any) -> Any:
        return output if self._hook_batch is None else self._hook_batch.output_for_hooks(output)

    def _on_host(self, batch: Any) -> Any:
        return batch if self._hook_batch is None else self._hook_batch.for_step(batch)

    def _loader_key(self) -> Hashable:
        """Return the key under which the engine keeps what it knows of the present loader. Checkpoints hold "train"."""
        trainer = self.module.trainer
        if trainer.training:
            return "train"
        stage = "test" if trainer.testing else "validate"
        return stage, self._loader_index

    def _move_micro_batch(self, micro_batch: Any) -> Any:
        """Move a micro-batch through Lightning's hooks. Unless the user has written the move, it is made beforehand."""
        if self.manual is not None and self.manual.is_accumulating and not self.manual.keeps_batch_on_host:
            return move_data_to_device(micro_batch, self.root_device)  # The whole batch has been through the hooks.
        if self.root_device.type == "cuda":
            if batch_hooks.has_data_hook(self.module.trainer, "transfer_batch_to_device"):
                micro_batch = transfer.pin_tensors(micro_batch)
            else:
                micro_batch = transfer.move_tensors(micro_batch, self.root_device)
        return super().batch_to_device(micro_batch, dataloader_idx=self._loader_index)

    def _call_loss_fn(self, loss_fn: Callable[[Any], Any], micro_batch: Any) -> Any:
        with self.precision_plugin.train_step_context():
            return loss_fn(micro_batch)

    def _set_gradients_aside(self) -> None:
        runner = self.require_engine().runner
        self._saved_gradients = tuple((parameter, parameter.grad) for parameter in runner.parameters())
        runner.clear_gradients()

    def _restore_gradients(self, loss: Tensor) -> Tensor:
        """Add the saved gradients to the parameters, between the hooks that surround a backward pass."""
        self.precision_plugin.pre_backward(loss, self.module)
        for parameter, gradient in self._saved_gradients:
            parameter.grad = add_gradients(parameter.grad, gradient)
        self._saved_gradients = ()
        return self.precision_plugin.post_backward(loss, self.module)


def strategy_of(trainer: Trainer) -> MicroBatchStrategy:
    """Return the strategy of an `isobatch.Trainer`, for one of our callbacks. Raises `UsageError` for any other."""
    if not isinstance(trainer.strategy, MicroBatchStrategy):
        raise UsageError("isobatch's callbacks need an isobatch.Trainer. Use it in place of lightning.Trainer.")
    return trainer.strategy


def _refuse_unsplittable(module: LightningModule, trainer: Trainer) -> None:
    """Raise `UsageError` if the module or trainer uses something that cannot work on micro-batches."""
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
