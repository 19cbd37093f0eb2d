"""Joins `MicroBatchStrategy` to Lightning's strategies for one device and for DDP."""

from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor

from isobatch import _compat, one_device
from isobatch.distributed import Ranks
from isobatch.errors import UsageError
from isobatch.options import SplitOptions
from isobatch.strategy import MicroBatchStrategy

T = TypeVar("T")


class SingleDeviceMicroBatchStrategy(MicroBatchStrategy, SingleDeviceStrategy):
    """Runs micro-batches on one device."""


class DDPMicroBatchStrategy(MicroBatchStrategy, DDPStrategy):
    """Runs each rank's rows in micro-batches. To a step, the ranks look like one device."""

    @property
    def world_size(self) -> int:
        return 1 if one_device.is_active() else super().world_size

    @property
    def global_rank(self) -> int:
        return 0 if one_device.has_whole_batch() else super().global_rank

    @property
    def is_global_zero(self) -> bool:
        return super().global_rank == 0

    def configure_ddp(self) -> None:
        """Give every rank the first one's weights. The engine sums gradients itself, so the module is not wrapped."""
        if self.model is not None:
            ranks = Ranks(self.global_rank, self.world_size)
            ranks.copy_from_first([*self.model.parameters(), *self.model.buffers()])

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Gather as DDP does. What every rank has collected from steps on the whole batch comes back only once."""
        gathered = super().all_gather(tensor, *args, **kwargs)
        if self.engine is None or not self.engine.has_replicated_steps(self.module.trainer.training):
            return gathered
        is_replicated = torch.allclose(gathered, gathered[:1], atol=0, equal_nan=True)
        return gathered[:1] if is_replicated else gathered

    def all_gather_object(self, item: T) -> list[T]:
        return [item] if one_device.is_active() else super().all_gather_object(item)


_REPLACEMENTS: dict[type, type] = {
    SingleDeviceStrategy: SingleDeviceMicroBatchStrategy,
    DDPStrategy: DDPMicroBatchStrategy,
}


def convert_strategy(strategy: Strategy, options: SplitOptions) -> MicroBatchStrategy:
    """Turn the strategy that Lightning chose into ours in place, which keeps its launcher and every option given."""
    new_class = _REPLACEMENTS.get(type(strategy), type(strategy))
    if new_class not in _REPLACEMENTS.values():
        raise UsageError(
            f"isobatch.Trainer works on one device or with DDP, not with {new_class.__name__}. Leave `strategy` out."
        )
    _compat.change_strategy_class(strategy, new_class)
    assert isinstance(strategy, MicroBatchStrategy)
    strategy.options = options
    return strategy
