"""Sets a module up as `fit` would, and runs a function on its first batch instead of training."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from isobatch import rng
from isobatch.adapters.lightning import _compat, batch_groups
from isobatch.adapters.lightning.accumulation import grouping_of
from isobatch.adapters.lightning.strategy import strategy_of
from isobatch.batches.batch import Batch
from isobatch.data.loaders import first_batch
from isobatch.distributed import Ranks, shard_of
from isobatch.engine.engine import Engine, StepRequest
from isobatch.errors import UsageError

T = TypeVar("T")

Action = Callable[[Engine, StepRequest, float], T]
"""A function of the engine, rank 0's first training step, and the size of the whole first batch."""


class DryRun(Callback, Generic[T]):
    """Calls `action` as soon as the module is on its device with its optimizers, and then ends the `fit`.

    `data` is a loader, a data module, or None for the module's own loader. The action gets the rows that rank 0
    would get among `world_size` ranks.
    """

    def __init__(self, action: Action[T], data: Any, world_size: int) -> None:
        self._action = action
        self._data = data
        self._world_size = world_size
        self._result: T

    def run(self, trainer: Trainer, module: LightningModule) -> T:
        """Return the action's result. `trainer` must have this callback, and is of no use afterwards.

        The random generators, and the trainer to which the module is attached, are put back.
        """
        if not module.automatic_optimization:
            raise UsageError(
                "A module that optimises manually steps its optimizers inside training_step, so it cannot be run "
                "without training. `fit` plans and audits it as it trains, and then sets `batch_plan`."
            )
        previous_trainer = _compat.attached_trainer(module)
        try:
            with suppress(_Finished), rng.isolated():
                trainer.fit(module, self._data)
        finally:
            module.trainer = previous_trainer
            _compat.clear_current_hook(module)
        return self._result

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = strategy_of(trainer)
        pl_module.on_fit_start()  # Lightning would call it after this callback.
        loader, data = self._first_batch(trainer, pl_module)
        batch = Batch(data, pl_module, strategy.observe_layout(data, loader))
        shard = shard_of(batch, Ranks(0, self._world_size), strategy.options.batch_norm_group or 1)
        step_args = (0,) if _compat.takes_batch_idx(pl_module.training_step) else ()
        step = strategy.make_training_step(shard.data, *step_args)
        self._result = copy_context().run(self._action, strategy.require_engine(), step, sum(batch.sizes))
        for replay in strategy.require_engine().runner.take_snapshot().replays:
            replay.finish_batch()
        raise _Finished

    def _first_batch(self, trainer: Trainer, module: LightningModule) -> tuple[Any, Any]:
        """Return the training loader, and its first batch as Lightning would hand it to the strategy."""
        source = module if self._data is None else self._data
        loader = source.train_dataloader() if isinstance(source, LightningModule | LightningDataModule) else source
        try:
            batch = trainer.precision_plugin.convert_input(first_batch(_in_groups(loader, trainer)))
            return loader, _compat.run_before_batch_transfer(module, batch)
        except StopIteration:
            raise UsageError("The training loader is empty, so there is no batch to run.") from None


def _in_groups(loader: Any, trainer: Trainer) -> Any:
    """Return the loader, or the dict or list of them, with `accumulate_grad_batches` of its batches in each."""
    grouping = grouping_of(trainer)
    if grouping.size == 1:
        return loader
    if isinstance(loader, dict):
        return {name: _in_groups(item, trainer) for name, item in loader.items()}
    if isinstance(loader, list | tuple) and loader and all(isinstance(item, DataLoader) for item in loader):
        return [_in_groups(item, trainer) for item in loader]
    batch_groups.require_groupable(loader, grouping.size)
    options = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    return batch_groups.regroup(loader, grouping, **options)


class _Finished(Exception):
    """Ends the `fit` once the action has run."""
