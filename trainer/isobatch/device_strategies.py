"""Joins `MicroBatchStrategy` to Lightning's strategies for one device and for DDP."""

from typing import Any, TypeVar

from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor

from isobatch import _compat
from isobatch.distributed import Ranks
from isobatch.errors import UsageError
from isobatch.options import SplitOptions
from isobatch.strategy import MicroBatchStrategy

T = TypeVar("T")


class SingleDeviceMicroBatchStrategy(MicroBatchStrategy, SingleDeviceStrategy):
    """Runs micro-batches on one device."""


class DDPMicroBatchStrategy(MicroBatchStrategy, DDPStrategy):
    """Runs each rank's rows in micro-batches, and refuses a collective inside a step, where it would hang."""

    def configure_ddp(self) -> None:
        """Give every rank the first one's weights. The engine sums gradients itself, so the module is not wrapped."""
        if self.model is not None:
            ranks = Ranks(self.global_rank, self.world_size)
            ranks.copy_from_first([*self.model.parameters(), *self.model.buffers()])

    def all_gather(self, *args: Any, **kwargs: Any) -> Tensor:
        self._refuse_in_step("all_gather")
        return super().all_gather(*args, **kwargs)

    def all_gather_object(self, item: T) -> list[T]:
        self._refuse_in_step("all_gather_object")
        return super().all_gather_object(item)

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
                "Leave it out of a loss, which sees all ranks' rows already. For outputs, collect them in the step, "
                "and call self.trainer.gather_outputs in a hook after it."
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
