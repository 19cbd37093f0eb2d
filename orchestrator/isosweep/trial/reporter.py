"""Validating at even points of the budget, and telling the agent and W&B what happens."""

import math
import time
from collections.abc import Mapping
from functools import reduce
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from isobatch import DivergedError
from isosweep.errors import InputError, suggest
from isosweep.protocol.agent_api import Outcome, Progress, Report
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking.wandb_exporter import Run
from isosweep.trial.messages import Channel, StillRunning

NEVER = 2**62
_NEWS_SECONDS = 0.25


class Reporter(Callback):
    """`run` is None on all ranks but the first, which alone reports."""

    def __init__(self, sweep: Sweep, max_updates: int, channel: Channel, run: Run | None) -> None:
        self._metric, self._channel, self.run = sweep.objective, channel, run
        self._max_updates, self._due = max_updates, sweep.training.validation_updates(max_updates)
        self._logged_name = self._metric.name.partition("/dataloader_idx_")[0]
        self._values: list[float] = []
        self._validated_at = -1
        self._pruned = False
        self._told_at = 0.0
        self.updates = 0
        self.applied_lr: float | None = None

    @property
    def has_just_validated(self) -> bool:
        return self._validated_at == self.updates

    def is_at_result(self, is_last: bool) -> bool:
        """Whether the present weights gave what is, so far, the trial's value."""
        is_result = self._values[-1:] == [self._result()] if self._metric.summary == "best" else is_last
        return self.has_just_validated and is_result and not self._pruned

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "values": list(self._values)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates, self._values = state_dict["updates"], list(state_dict["values"])

    def outcome(self, pruned: bool = False) -> Outcome:
        if self._pruned or pruned:
            return Outcome(state="pruned", value=self._result(), updates=self.updates)
        if not self._values:
            raise InputError(
                f"Training ended after {self.updates} updates, before any validation. Is the loader empty?"
            )
        return Outcome(state="complete", value=self._result(), updates=self.updates)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.fit_loop.epoch_loop.batch_progress.current.ready:
            raise InputError("The training loader yields no more batches. Give a loader, not a one-time iterator.")

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        self.updates += 1
        if self.run is not None:
            self._show_life()
        due = self.updates in self._due
        trainer.val_check_batch = 1 if due else NEVER
        if due and not (trainer.enable_validation and sum(trainer.num_val_batches)):
            self._report(trainer)

    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer._engine.objective = self._logged_name

    def on_validation_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        if self.run is not None:
            self._show_life(is_validating=True)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._report(trainer)

    def log_vitals(self, vitals: dict[str, float]) -> None:
        if self.run is not None:
            self.run.log(vitals, int(vitals["trainer/global_step"]))

    def tell_plan(self, plan: str, described: dict[str, Any]) -> None:
        if self.run is not None:
            self._channel.send(Progress.of_plan(plan, described).model_copy(update={"applied_lr": self.applied_lr}))
            self.run.configure(described)

    def _show_life(self, is_validating: bool = False) -> None:
        if time.monotonic() - self._told_at > _NEWS_SECONDS:
            self._told_at = time.monotonic()
            self._channel.send(StillRunning(self.updates, is_validating))

    def _result(self) -> float | None:
        return reduce(self._metric.result, self._values, None)

    def _report(self, trainer: Any) -> None:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        name = self._metric.name
        if name not in logged:
            fix = suggest(name, logged) if logged else f"Call self.log({name!r}, ...) in validation_step."
            raise InputError(f"The sweep's metric is {name!r}, but the module did not log it. {fix}")
        if not math.isfinite(logged[name]):
            raise DivergedError(f"Training diverged: {name} is {logged[name]} after {self.updates} updates.")
        if self.run is not None and self._logged_name in trainer._engine.split_logs:
            self._channel.send(Progress(split_invariant=False))
            self.run.configure({"split_invariant": False})
        finite = {name: value for name, value in logged.items() if math.isfinite(value)}
        for _ in range(max(1, self._due.count(self.updates))):
            self._values.append(logged[name])
            place = {"step": len(self._values) - 1, "updates": self.updates, "noise_scale": trainer._engine.noise_scale}
            report = Report(value=logged[name], result=self._result(), metrics=finite, **place)
            self._pruned = trainer.strategy.broadcast(self.run is not None and self._channel.ask(report).prune)
            if self._pruned:
                break
        self._validated_at = self.updates
        trainer.should_stop |= self._pruned or self.updates >= self._max_updates


class RunLogger(Logger):
    """Sends what the module logs to the W&B run, against the number of updates."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter
        self.trainer: Any = None

    @property
    def name(self) -> str:
        return "isosweep"

    @property
    def version(self) -> int:
        return 0

    @property
    def experiment(self) -> Any:
        return (self._reporter.run and self._reporter.run.client) or DummyLogger().experiment

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The run's config already holds the trial's parameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._reporter.run is not None:
            seen = {"trainer/data_seen": self.trainer._engine.units_seen}
            self._reporter.run.log({**metrics, **seen}, self._reporter.updates)
