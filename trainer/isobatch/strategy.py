"""Lightning strategies whose step is the engine's."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from isobatch import loaders
from isobatch.batches.batch import Batch
from isobatch.data_order import ResumePosition
from isobatch.distributed import Ranks, Shard, shard_of, wait_for_gloo_before_forks
from isobatch.engine.engine import Engine, Step
from isobatch.engine.gradients import NonFiniteGuard
from isobatch.engine.planner import SplitOptions
from isobatch.errors import UsageError
from isobatch.memory import memory_of
from isobatch.step.runner import StepRunner

_USE_ACCUMULATE = (
    "This module optimises manually, so its own backward pass would see the whole notional batch on the host. "
    "Replace `loss = loss_fn(batch); self.manual_backward(loss)` with "
    "`loss = self.trainer.accumulate(loss_fn, batch)`, which runs loss_fn and backward on each micro-batch."
)


class MicroBatchStrategy(Strategy):
    """Keeps the batch on the host, and runs forward and backward inside the step, a micro-batch at a time.

    Lightning zeroes gradients between the step and `backward`, so they are set aside and put back there. Every hook
    is therefore called once per update, as for an unsplit batch.
    """

    settings: SplitOptions
    engine: Engine | None = None
    trained: Engine | None = None
    """The engine of the latest `fit`, which a later `validate` or `test` does not replace."""
    start: ResumePosition | None = None
    """Set for a run that can be resumed."""
    _share = Shard(None)
    _loader_index = 0
    _calls = 0
    """`accumulate` calls in this step."""
    _set_aside: tuple[tuple[Tensor, Tensor | None], ...] = ()
    _in_micro_batch = False

    @property
    def running(self) -> Engine:
        if self.engine is None:
            raise UsageError("This call works only while the trainer is running, from a hook or step of the module.")
        return self.engine

    @property
    def module(self) -> LightningModule:
        return self.running.runner.module

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        module = trainer.lightning_module
        _refuse_unsplittable(module, trainer)
        optimizers = self.optimizers if trainer.training else []
        runner = StepRunner(module, optimizers, memory_of(self.root_device, self.settings.memory_limit))
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        if ranks.size > 1:
            wait_for_gloo_before_forks()
        loaders.share_generators(ranks)
        self.engine = Engine(
            runner, self.settings, ranks, NonFiniteGuard(getattr(self.precision_plugin, "scaler", None))
        )
        if trainer.training:
            self.trained = self.engine

    def teardown(self) -> None:
        if self.engine is not None:
            self.engine.runner.memory.close()
        self._share, self._set_aside = Shard(None), ()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "engine": None, "trained": None}

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self.lightning_module.trainer if self.lightning_module is not None else None
        return dataloader if trainer is None else loaders.prepare(dataloader, trainer, self.start)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self.engine is None or self.module.trainer.predicting or batch is None:
            return super().batch_to_device(batch, device, dataloader_idx)
        self._loader_index = dataloader_idx
        if isinstance(batch, Shard):
            self._share = batch
        elif self.engine.ranks.size > 1:
            layout = self.engine.planner.lane(self._lane()).layout
            self._share = shard_of(Batch(batch, self.module, layout), self.engine.ranks)
        else:
            self._share = Shard(batch)
        return self._share.data

    def training_step(self, batch: Any, *rest: Any) -> Any:
        self._calls = 0
        if not self.module.automatic_optimization:
            return super().training_step(batch, *rest)
        output = self.running.train(self.training_call(batch, *rest))
        if output is not None:
            self._set_aside = tuple((p, p.grad) for p in self.running.runner.parameters())
        self.running.runner.clear_gradients()
        return output

    def training_call(self, batch: Any, *rest: Any) -> Step:
        return self._training(batch, partial(self._on_device, super().training_step, rest))

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        if not self.module.automatic_optimization:
            raise UsageError(_USE_ACCUMULATE)
        return self._deliver(closure_loss)

    def accumulate(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        if self.module.automatic_optimization or not self.module.trainer.training:
            raise UsageError("accumulate is for training_step under manual optimisation. Otherwise, return the loss.")
        parameters = self.running.runner.parameters()
        earlier, scale = [parameter.grad for parameter in parameters], self.running.guard.scale
        with torch.autocast(self.root_device.type, enabled=False):  # for backward; `_forward` turns it on again
            output = self.running.train(self._training(batch, partial(self._on_device, self._forward, (loss_fn,))))
        self._calls += 1
        if (lowered := self.running.guard.scale / scale) != 1:
            earlier = [None if gradient is None else gradient.mul_(lowered) for gradient in earlier]
        sums = (_added(before, parameter.grad) for before, parameter in zip(earlier, parameters, strict=True))
        self._set_aside = tuple(zip(parameters, sums, strict=True))
        self._deliver(torch.zeros(()) if output is None else output if isinstance(output, Tensor) else output["loss"])
        return output

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def checked() -> Any:
            result = closure()
            if not self.module.automatic_optimization and not self._calls:
                raise UsageError(_USE_ACCUMULATE)
            return result

        return super().optimizer_step(optimizer, checked, model, **kwargs)

    def validation_step(self, batch: Any, *rest: Any) -> Any:
        return self._evaluate(super().validation_step, batch, rest)

    def test_step(self, batch: Any, *rest: Any) -> Any:
        return self._evaluate(super().test_step, batch, rest)

    def _evaluate(self, step: Callable[..., Any], batch: Any, rest: tuple[Any, ...]) -> Any:
        position = (-1 - self._loader_index, *rest[:1])
        forward = partial(self._on_device, step, rest)
        return self.running.evaluate(Step(self._lane(), self._shared(batch), forward, None, position))

    def _training(self, batch: Any, forward: Callable[[Any], Any]) -> Step:
        def backward(loss: Tensor) -> None:
            self.precision_plugin.backward(self.running.guard.scaled(loss), self.module, None)

        lane = (self._lane(), self._calls) if self._calls else self._lane()
        return Step(lane, self._shared(batch), forward, backward, (self.module.trainer.global_step, self._calls))

    def _shared(self, batch: Any) -> Shard:
        return Shard(batch, self._share.first_row, self._share.is_empty, self._share.origin)

    def _lane(self) -> Hashable:
        trainer = self.module.trainer
        return "train" if trainer.training else ("test" if trainer.testing else "validate", self._loader_index)

    def _on_device(self, step: Callable[..., Any], rest: tuple[Any, ...], data: Any) -> Any:
        self._in_micro_batch = True
        try:
            return step(super().batch_to_device(data, dataloader_idx=self._loader_index), *rest)
        finally:
            self._in_micro_batch = False

    def _forward(self, data: Any, loss_fn: Callable[[Any], Any]) -> Any:
        with self.precision_plugin.train_step_context():
            return loss_fn(data)

    def _deliver(self, loss: Tensor) -> Tensor:
        """Put the gradients in place, between the hooks that surround a backward pass."""
        self.precision_plugin.pre_backward(loss, self.module)
        for parameter, gradient in self._set_aside:
            parameter.grad = gradient
        self._set_aside = ()
        return self.precision_plugin.post_backward(loss, self.module)


class SingleDeviceMicroBatchStrategy(MicroBatchStrategy, SingleDeviceStrategy):
    pass


class DDPMicroBatchStrategy(MicroBatchStrategy, DDPStrategy):
    def configure_ddp(self) -> None:
        """The engine reduces gradients once per update, so the module is not wrapped; it only starts out equal."""
        if self.model is not None:
            Ranks(self.global_rank, self.world_size).copy_from_first([*self.model.parameters(), *self.model.buffers()])

    def all_gather(self, *args: Any, **kwargs: Any) -> Tensor:
        self._refuse_in_step("all_gather")
        return super().all_gather(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Tensor:
        self._refuse_in_step("reduce")
        return super().reduce(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_step("broadcast")
        return super().broadcast(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_in_step("barrier")
        super().barrier(*args, **kwargs)

    def _refuse_in_step(self, call: str) -> None:
        if self._in_micro_batch:
            raise UsageError(
                f"The step calls {call}, but ranks run different numbers of micro-batches and would never meet there. "
                "Collect what you need in the step, and call self.trainer.gather_outputs in a hook after it."
            )


def convert_strategy(strategy: Strategy, settings: SplitOptions) -> MicroBatchStrategy:
    """Turn the strategy that Lightning chose into ours in place, which keeps its launcher and every option given."""
    ours = {SingleDeviceStrategy: SingleDeviceMicroBatchStrategy, DDPStrategy: DDPMicroBatchStrategy}.get(
        type(strategy), type(strategy)
    )
    if ours not in (SingleDeviceMicroBatchStrategy, DDPMicroBatchStrategy):
        raise UsageError(
            f"isobatch.Trainer works on one device or with DDP, not with {ours.__name__}. Leave `strategy` out."
        )
    strategy.__class__ = ours
    assert isinstance(strategy, MicroBatchStrategy)
    strategy.settings = settings
    return strategy


def _added(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left.add_(right)


def _refuse_unsplittable(module: LightningModule, trainer: Trainer) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise UsageError("isobatch.Trainer accumulates by itself. Remove accumulate_grad_batches and its scheduler.")
    for name in ("training_step", "validation_step", "test_step"):
        if is_param_in_hook_signature(getattr(module, name), "dataloader_iter", explicit=True):
            raise UsageError(f"{name} takes `dataloader_iter`, so there is no batch to split. Make it take `batch`.")
    if trainer.world_size > 1 and any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules()):
        raise UsageError(
            "SyncBatchNorm needs every rank to run the same micro-batches, and its result depends on them. "
            "Use GroupNorm or LayerNorm, or drop sync_batchnorm."
        )
    if trainer.world_size > 1 and any(getattr(layer, "dist_sync_on_step", False) for layer in module.modules()):
        raise UsageError("Drop dist_sync_on_step: a metric that the step logs is already that of all ranks' rows.")
