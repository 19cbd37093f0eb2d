"""Joins `MicroBatchStrategy` to Lightning's strategies for one device and for DDP."""

from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, distributed

from isobatch import one_device
from isobatch.adapters.lightning import _compat
from isobatch.adapters.lightning.hidden_ranks import callers, collectives
from isobatch.adapters.lightning.strategy import MicroBatchStrategy
from isobatch.data.loaders import length_of
from isobatch.distributed import Ranks
from isobatch.errors import UsageError
from isobatch.options import SplitOptions

T = TypeVar("T")


class SingleDeviceMicroBatchStrategy(MicroBatchStrategy, SingleDeviceStrategy):
    """Runs micro-batches on one device."""


class DDPMicroBatchStrategy(MicroBatchStrategy, DDPStrategy):
    """Runs each rank's rows in micro-batches. To a step, the ranks look like one device.

    After `hide_ranks`, they do so to the rest of the script too.
    """

    @property
    def world_size(self) -> int:
        return 1 if one_device.is_active() or self.is_hidden_from_caller() else super().world_size

    @property
    def num_processes(self) -> int:
        return 1 if self.is_hidden_from_caller() else super().num_processes

    @property
    def num_nodes(self) -> int:
        return 1 if self.is_hidden_from_caller() else super().num_nodes

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        DDPStrategy.num_nodes.fset(self, num_nodes)  # type: ignore[attr-defined]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0} if self.is_hidden_from_caller() else super().distributed_sampler_kwargs

    @property
    def global_rank(self) -> int:
        if one_device.is_active():
            return 0 if one_device.has_whole_batch() else super().global_rank
        return 0 if self.options.hides_ranks and callers.wants_rank_zero() else super().global_rank

    @property
    def is_global_zero(self) -> bool:
        return super().global_rank == 0

    def hide_ranks(self) -> None:
        self.options.hides_ranks = super().world_size > 1
        collectives.set_hidden(self.options.hides_ranks)

    def is_hidden_from_caller(self) -> bool:
        return self.options.hides_ranks and (one_device.is_active() or callers.wants_size_one())

    def setup_environment(self) -> None:
        collectives.set_hidden(self.options.hides_ranks)  # A spawned rank has only a copy of the strategy.
        super().setup_environment()

    def process_dataloader(self, dataloader: object) -> object:
        if self.options.hides_ranks and distributed.is_initialized():
            _refuse_sharded_data(dataloader, Ranks(self.global_rank, self.world_size))
        return super().process_dataloader(dataloader)

    def configure_ddp(self) -> None:
        """Give every rank the first one's weights. The engine sums gradients itself, so the module is not wrapped."""
        if self.model is not None:
            ranks = Ranks(self.global_rank, self.world_size)
            ranks.copy_from_first([*self.model.parameters(), *self.model.buffers()])

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Gather as DDP does. What every rank has collected from steps on the whole batch comes back only once."""
        gathered = super().all_gather(tensor, *args, **kwargs)
        if self.options.hides_ranks:
            is_hidden = one_device.is_active() or callers.is_script()
            return gathered[0] if is_hidden and not callers.wants_rank_axis() else gathered
        if self.engine is None or not self.engine.has_replicated_steps(self.module.trainer.training):
            return gathered
        is_replicated = torch.allclose(gathered, gathered[:1], atol=0, equal_nan=True)
        return gathered[:1] if is_replicated else gathered

    def all_gather_object(self, item: T) -> list[T]:
        return [item] if one_device.is_active() else super().all_gather_object(item)


def _refuse_sharded_data(loader: object, ranks: Ranks) -> None:
    """Raise `UsageError` if the ranks' data sets differ in length, since each loads its rows by rank 0's indices."""
    lengths = ranks.gather(length_of(getattr(loader, "dataset", None)))
    if len(set(lengths)) > 1:
        raise UsageError(
            f"The ranks' data sets differ: their lengths are {lengths}. Give every rank all the data, and do not shard "
            "it by the local rank or an environment variable. The trainer shares out each batch itself."
        )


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
