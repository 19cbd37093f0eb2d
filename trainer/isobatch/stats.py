"""Telling whoever watches a run its plan, and how its updates go."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from isobatch.plan import BatchPlan


class StatsMonitor(Callback):
    """On the first rank, `log` gets the first update and every `log_every_n_steps`-th, and `tell` each new plan."""

    def __init__(self, log: Callable[[dict[str, float]], None], tell: Callable[[str, dict[str, Any]], None]) -> None:
        self._log, self._tell = log, tell
        self._plan: BatchPlan | None = None
        self._rates: dict[str, float] = {}
        self._began = self._units = 0.0
        self._is_first = True

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        """By the batch's end, a schedule has moved on. Throughput leaves out validations and checkpoints."""
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups if "lr" in group]
        self._rates = {f"trainer/lr{f'_{n}' if n else ''}": group["lr"] for n, group in enumerate(groups)}
        if not self._began:
            self._began, self._units = time.perf_counter(), trainer._engine.units_seen

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._began = 0

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, output: Any, *batch: Any) -> None:
        if not trainer.is_global_zero:
            return
        if (plan := trainer.batch_plan) is not None and plan != self._plan:
            self._plan = plan
            self._tell(str(plan), _described(trainer, plan))
        update = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if self._is_first or update % (trainer.log_every_n_steps or 50) == 0:
            self._log(self._measured(trainer, output) | {"trainer/global_step": update})
            self._is_first, self._began, self._units = False, time.perf_counter(), trainer._engine.units_seen

    def _measured(self, trainer: Any, output: Any) -> dict[str, float]:
        engine, device = trainer._engine, trainer.strategy.root_device
        loss = output.get("loss") if isinstance(output, Mapping) else output
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {
            **{name: float(rate) for name, rate in self._rates.items()},
            **({"trainer/loss": float(loss)} if isinstance(loss, torch.Tensor) and loss.numel() == 1 else {}),
            **({} if engine.noise_scale is None else {"trainer/noise_scale": engine.noise_scale}),
            "trainer/grad_norm": engine.gradient_norm,
            "trainer/throughput": (engine.units_seen - self._units) / (time.perf_counter() - self._began),
            "trainer/peak_memory": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else on_host,
            "trainer/data_seen": engine.units_seen,
            "trainer/micro_batches": engine.micro_batches,
        }


def _described(trainer: Any, plan: BatchPlan) -> dict[str, Any]:
    device, fit = trainer.strategy.root_device, trainer._measurements
    probe = {"passes": fit.passes, "activation_checkpointing": fit.recomputes, **asdict(fit.memory)} if fit else {}
    return {
        **{
            name: getattr(plan, name) for name in ("micro_batch", "accumulation_steps", "max_micro_batch", "world_size")
        },
        **{f"probe.{name}": value for name, value in probe.items()},
        "split_invariant": trainer.split_invariant,
        "memory_limit": trainer.memory_limit,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }
