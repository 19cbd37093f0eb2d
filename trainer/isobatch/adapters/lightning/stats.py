"""Defines the statistics of a training run, and the callback that reports them with the batch plan."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from isobatch.adapters.lightning import _compat
from isobatch.adapters.lightning.accumulation import grouping_of
from isobatch.engine.status import plan_fields
from isobatch.errors import UsageError
from isobatch.plan import BatchPlan

_DEFAULT_LOG_INTERVAL = 50
"""The updates between two reports when the trainer's `log_every_n_steps` is 0."""


@dataclass(frozen=True)
class TrainerStats:
    """Holds one rank's statistics at one moment. `Trainer.stats` returns it."""

    units_seen: float = 0.0
    """The training data so far on all ranks, in the notional batch's unit."""
    micro_batches: int = 0
    """How many micro-batches this rank ran for the latest update."""
    gradient_norm: float = 0.0
    """The norm of the latest update's gradient, before clipping."""
    noise_scale: float | None = None
    """The gradient noise scale, in the notional batch's unit, once there is an estimate."""
    audited_updates: int = 0
    """How many updates from the start were either run whole or followed by an audit that passed."""
    split_dependent_logs: frozenset[str] = frozenset()
    """The names of the logged values that may depend on the split, because no exact way to run their step fits."""


class StatsMonitor(Callback):
    """Reports an `isobatch.Trainer`'s statistics and batch plan to two functions, on rank 0.

    Args:
        on_stats: Gets a dict of `trainer/*` values after the first update, and then every `log_every_n_steps` updates.
        on_plan: Gets each new batch plan, as a line of text and as a dict that includes what the probe measured.
    """

    def __init__(
        self, on_stats: Callable[[dict[str, float]], None], on_plan: Callable[[str, dict[str, Any]], None]
    ) -> None:
        self._on_stats = on_stats
        self._on_plan = on_plan
        self._reported_plan: tuple[BatchPlan, str, bool | None] | None = None
        self._has_reported_stats = False
        self._learning_rates: dict[str, float] = {}
        # Throughput is measured from this time and this amount of data. It leaves out validations, and the
        # checkpoints that follow them, because the timer stops there until the next batch.
        self._timer_started: float | None = None
        self._units_at_start = 0.0

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not hasattr(trainer, "stats"):
            raise UsageError("StatsMonitor needs an isobatch.Trainer. Use it in place of lightning.Trainer.")

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        # The rates are read now, because a schedule has moved on by the batch's end.
        self._learning_rates = _learning_rates(trainer)
        if self._timer_started is None:
            self._start_timer(trainer)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._timer_started = None

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, output: Any, *batch: Any) -> None:
        if not trainer.is_global_zero:
            return
        plan = trainer.batch_plan
        if plan is not None and (plan, plan.mode, trainer.split_invariant) != self._reported_plan:
            self._reported_plan = (plan, plan.mode, trainer.split_invariant)
            device = trainer.strategy.root_device
            fields = plan_fields(plan, trainer.probe_result, device, trainer.split_invariant, trainer.memory_limit)
            self._on_plan(str(plan), fields)
        update = trainer.global_step if grouping_of(trainer).size > 1 else _compat.batches_processed(trainer)
        interval = trainer.log_every_n_steps or _DEFAULT_LOG_INTERVAL
        if not self._has_reported_stats or update % interval == 0:
            self._on_stats(self._measure(trainer, output, update))
            self._has_reported_stats = True
            self._start_timer(trainer)

    def _start_timer(self, trainer: Any) -> None:
        self._timer_started = time.perf_counter()
        self._units_at_start = trainer.stats.units_seen

    def _measure(self, trainer: Any, output: Any, update: int) -> dict[str, float]:
        """Return the values for `on_stats`, given the output of the update's `training_step`."""
        stats: TrainerStats = trainer.stats
        values = {name: float(rate) for name, rate in self._learning_rates.items()}
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            values["trainer/loss"] = float(loss) * trainer.accumulate_grad_batches  # Lightning has divided it.
        if stats.noise_scale is not None:
            values["trainer/noise_scale"] = stats.noise_scale
        seconds = time.perf_counter() - (self._timer_started or 0.0)
        return values | {
            "trainer/grad_norm": stats.gradient_norm,
            "trainer/throughput": (stats.units_seen - self._units_at_start) / seconds,
            "trainer/peak_memory": _peak_memory(trainer.strategy.root_device),
            "trainer/data_seen": stats.units_seen,
            "trainer/micro_batches": stats.micro_batches,
            "trainer/global_step": update,
        }


def _learning_rates(trainer: Any) -> dict[str, float]:
    """Return the rate of each parameter group, as `trainer/lr`, `trainer/lr_1` and so on."""
    rates: dict[str, float] = {}
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            if "lr" in group:
                name = f"trainer/lr_{len(rates)}" if rates else "trainer/lr"
                rates[name] = group["lr"]
    return rates


def _peak_memory(device: torch.device) -> int:
    """Return the most bytes used so far: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
