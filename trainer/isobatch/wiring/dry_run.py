"""Setting a module up as `fit` would, to run something on its first batch instead of training."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from isobatch.batches.batch import Batch
from isobatch.batches.layout import Layout
from isobatch.engine.engine import Engine, Step
from isobatch.engine.shares import share_of
from isobatch.errors import UsageError
from isobatch.step.ranks import Ranks
from isobatch.step.snapshot import own_randomness
from isobatch.wiring.loaders import first_batch
from isobatch.wiring.strategy import Splitting

T = TypeVar("T")


class _Done(Exception):
    pass


class DryRun(Callback, Generic[T]):
    """Stops a scratch trainer's `fit` as soon as the module is on its device with its optimizers."""

    def __init__(self, action: Callable[[Engine, Step, float], T], data: Any, world_size: int) -> None:
        self._action, self._data, self._world_size = action, data, world_size
        self._results: list[T] = []

    def run(self, scratch: Trainer, module: LightningModule) -> T:
        if not module.automatic_optimization:
            raise UsageError(
                "A module that optimises manually steps its optimizers inside training_step, so it cannot be run "
                "without training. `fit` probes and checks it at its first accumulate call."
            )
        attached = module._trainer
        try:
            with suppress(_Done), own_randomness():
                scratch.fit(module, self._data)
        finally:
            module.trainer = attached
            module._current_fx_name = None
        return self._results[0]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy, source = trainer.strategy, pl_module if self._data is None else self._data
        assert isinstance(strategy, Splitting)
        pl_module.on_fit_start()  # Lightning would call it after this callback
        loader = source.train_dataloader() if isinstance(source, LightningModule | LightningDataModule) else source
        try:
            data = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(first_batch(loader)))
        except StopIteration:
            raise UsageError("The training loader is empty, so there is no batch to run.") from None
        whole = Batch(data, pl_module, Layout())
        takes_index = is_param_in_hook_signature(pl_module.training_step, "batch_idx", min_args=2)
        share = share_of(whole, Ranks(0, self._world_size))
        step = strategy.training_call(share.data, *[0] * takes_index)
        self._results.append(self._action(strategy.running, step, sum(whole.sizes)))
        raise _Done
