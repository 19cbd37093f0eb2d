"""A Lightning Trainer that cuts each batch to fit the device and still makes the whole batch's update.

Setting a module up as `fit` would, to run something on its first batch instead of training.
"""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

import lightning
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from isobatch.batches import containers
from isobatch.batches.batch import Batch, Layout
from isobatch.distributed import Ranks, shard_of
from isobatch.engine.engine import Engine, Step
from isobatch.engine.planner import Planner, SplitOptions
from isobatch.engine.probe import ProbeResult
from isobatch.engine.split_check import SplitCheckResult, compare
from isobatch.errors import UsageError
from isobatch.loaders import SetEpoch, first_batch
from isobatch.plan import BatchPlan
from isobatch.step.snapshot import own_randomness
from isobatch.strategy import MicroBatchStrategy, convert_strategy
from isobatch.units import parse_bytes

T = TypeVar("T")


class _Done(Exception):
    pass


class DryRun(Callback, Generic[T]):
    """Stops a scratch trainer's `fit` as soon as the module is on its device with its optimizers."""

    def __init__(self, action: Callable[[Engine, Step, float], T], data: Any, world_size: int) -> None:
        self._action, self._data, self._world_size = action, data, world_size
        self._results: list[T] = []

    def run(self, scratch: lightning.Trainer, module: LightningModule) -> T:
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

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: LightningModule) -> None:
        strategy, source = trainer.strategy, pl_module if self._data is None else self._data
        assert isinstance(strategy, MicroBatchStrategy)
        pl_module.on_fit_start()  # Lightning would call it after this callback
        loader = source.train_dataloader() if isinstance(source, LightningModule | LightningDataModule) else source
        try:
            data = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(first_batch(loader)))
        except StopIteration:
            raise UsageError("The training loader is empty, so there is no batch to run.") from None
        whole = Batch(data, pl_module, Layout())
        takes_index = is_param_in_hook_signature(pl_module.training_step, "batch_idx", min_args=2)
        share = shard_of(whole, Ranks(0, self._world_size))
        step = strategy.training_call(share.data, *[0] * takes_index)
        self._results.append(self._action(strategy.running, step, sum(whole.sizes)))
        raise _Done


class Trainer(lightning.Trainer):
    """A `lightning.Trainer` for loaders that yield the whole notional batch, as if memory were unlimited.

    Args:
        max_micro_batch: The most that one forward pass may hold, in the notional batch's unit. Skips the probe.
        memory_limit: Bytes, or a size such as "2GiB", that each process's tensors must stay within.
        accumulation_steps: Micro-batches per device per update. Skips the probe.
        equal_micro_batches: Use the largest divisor of the batch that fits.
    """

    callbacks: list[lightning.Callback]

    def __init__(
        self,
        max_micro_batch: float | None = None,
        memory_limit: int | str | None = None,
        accumulation_steps: int | None = None,
        equal_micro_batches: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = SplitOptions(max_micro_batch, accumulation_steps, equal_micro_batches)
        super().__init__(**kwargs)
        schedulers = [item for item in self.callbacks if isinstance(item, GradientAccumulationScheduler)]
        if self.accumulate_grad_batches != 1 or schedulers:
            steps = "N" if schedulers else self.accumulate_grad_batches
            raise UsageError(
                f"isobatch.Trainer does not take accumulate_grad_batches. Multiply the loader's batch_size by {steps} "
                f"and leave it out: the trainer cuts each batch to fit. To choose the cut, pass "
                f"accumulation_steps={steps}."
            )
        self._arguments = kwargs
        self._splitting = convert_strategy(self.strategy, settings)
        self._probed: Planner | None = None
        self.memory_limit = memory_limit
        self._accelerator_connector.use_distributed_sampler = False
        self.callbacks.insert(0, SetEpoch())
        if str(kwargs.get("precision")) in ("16", "16-mixed") and self.strategy.root_device.type == "cpu":
            # Lightning would switch to bf16 on a CPU, which would make the arithmetic depend on the machine.
            self.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        _show_messages()

    @property
    def memory_limit(self) -> int | None:
        """May be lowered while training: a batch that no longer fits is run again, cut finer."""
        return self._splitting.settings.memory_limit

    @memory_limit.setter
    def memory_limit(self, size: int | str | None) -> None:
        limit = self._splitting.settings.memory_limit = None if size is None else parse_bytes(size)
        if self._engine is not None:
            self._engine.runner.memory.limit = limit

    @property
    def batch_plan(self) -> BatchPlan | None:
        """This rank's plan for training; None before the first batch or `probe`."""
        return self._planner.plan if self._planner else None

    @property
    def split_invariant(self) -> bool | None:
        """Whether the first batch gave the same gradient at two splits; None if no two rows could run together."""
        verdict = self._splitting.trained.verdict if self._splitting.trained else None
        return None if verdict is None else verdict.split_invariant

    @property
    def noise_scale(self) -> float | None:
        """An estimate of the largest useful batch. None until enough updates have been made in several parts."""
        return self._splitting.trained.noise_scale if self._splitting.trained else None

    @property
    def _measurements(self) -> ProbeResult | None:
        return self._planner.fit if self._planner else None

    def probe(self, model: LightningModule, data: Any = None) -> BatchPlan:
        """The plan that `fit(model, data)` would start with. Nothing is trained, logged or changed."""

        def plan(engine: Engine, step: Step, notional: float) -> Planner:
            planner = Planner(engine.runner, self._splitting.settings, self.world_size)
            work, lane, _ = engine.prepare(step)
            planner.cutter(lane, work, notional)
            return planner

        self._probed = self._dry_run(plan, model, data, self.world_size)
        self._splitting.trained = None
        assert self._probed.plan is not None
        return self._probed.plan

    def accumulate(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        """Under manual optimisation, `loss = loss_fn(batch); self.manual_backward(loss)`, a micro-batch at a time.

        `loss_fn` gets each micro-batch on the device, and returns what `training_step` would under automatic
        optimisation. The whole batch's gradient is added to the parameters, and its loss is returned.
        """
        return self._splitting.accumulate(loss_fn, batch)

    def gather_outputs(self, named: Mapping[Any, T] | Iterable[tuple[Any, T]]) -> dict[Any, T]:
        """Every rank's outputs by name, sorted by name, with tensors on the host. All ranks must call it."""
        own = list(named.items() if isinstance(named, Mapping) else named)
        ranks = self._splitting.running.ranks
        pairs = [
            pair for theirs in ranks.gather([(n, containers.mapped(v, _on_host)) for n, v in own]) for pair in theirs
        ]
        gathered = dict(sorted(pairs, key=lambda pair: pair[0]))
        if len(gathered) < len(pairs):
            repeated = next(name for name, count in Counter(name for name, _ in pairs).items() if count > 1)
            raise UsageError(
                f"{repeated!r} names more than one output. Give each example its own name, and clear the collected "
                "outputs after each validation."
            )
        return gathered

    @property
    def _engine(self) -> Engine | None:
        return self._splitting.engine

    @property
    def _planner(self) -> Planner | None:
        return self._splitting.trained.planner if self._splitting.trained else self._probed

    def verify(self, model: LightningModule, data: Any = None) -> SplitCheckResult | None:
        """Compare the first update's gradient as planned and with each micro-batch in two. Nothing is changed.

        Print the result, or read its `split_invariant`. It is None if no two rows fit together.
        """

        def verify(engine: Engine, step: Step, notional: float) -> SplitCheckResult | None:
            work, lane, _ = engine.prepare(step)
            cuts = engine.planner.cutter(lane, work, notional).cut(work.batch)
            with engine.guard.borrowed():
                return compare(engine.runner, work, cuts, engine.guard.lower_scale)

        return self._dry_run(verify, model, data, world_size=1)

    def _dry_run(
        self, action: Callable[[Engine, Step, float], T], model: LightningModule, data: Any, world_size: int
    ) -> T:
        dry_run, device = DryRun(action, data, world_size), self.strategy.root_device
        kept = ("precision", "plugins", "max_steps", "max_epochs", "limit_train_batches", "inference_mode")
        scratch = Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            callbacks=[dry_run],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{name: value for name, value in self._arguments.items() if name in kept},
        )
        scratch._splitting.settings = replace(self._splitting.settings)
        return dry_run.run(scratch, model)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _show_messages() -> None:
    """Print the plan and other notes, unless the program has set up logging itself."""
    log = logging.getLogger("isobatch")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stderr))
