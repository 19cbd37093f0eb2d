"""A trial's W&B run."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from isosweep.protocol.agents import Tracking
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.tracking.login import DEFAULT_PROJECT, is_disabled, why_offline

log = logging.getLogger("isosweep")

_AXIS = "trainer/global_step"


class Run:
    def __init__(self, sweep: Sweep, number: int, params: Params, tracking: Tracking, folder: Path) -> None:
        self._metric = sweep.metric.name
        self._run: Any = None
        for name in ("WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SERVICE", "WANDB_RUN_ID"):
            os.environ.pop(name, None)  # each would make the client ignore our ids, or share another's process
        arguments = {
            "entity": tracking.entity or os.environ.get("WANDB_ENTITY") or sweep.entity,
            "project": tracking.project or os.environ.get("WANDB_PROJECT") or sweep.project or DEFAULT_PROJECT,
            "id": tracking.run_id,
            "name": f"{sweep.name}-trial-{number}",
            "group": sweep.name,
            "config": dict(params),
            "dir": os.environ.get("WANDB_DIR") or folder,
        }
        with self._tolerated():
            self._run = None if is_disabled() else _start(arguments, tracking.sweep_id)
            if self._run is not None:
                self._run.define_metric(_AXIS)
                self._run.define_metric("*", step_metric=_AXIS)
                # W&B would copy each logged value to the summary, also from an attempt that has lost its lease.
                self._run.define_metric(self._metric, step_metric=_AXIS, summary="none")

    @property
    def client(self) -> Any:
        """The `wandb.Run`; None if W&B is disabled or has failed."""
        return self._run

    def configure(self, values: Mapping[str, Any]) -> None:
        with self._tolerated():
            if self._run is not None:
                self._run.config.update(values, allow_val_change=True)

    def log(self, values: Mapping[str, float], update: int) -> None:
        with self._tolerated():
            if self._run is not None:
                self._run.log({**values, _AXIS: update})

    def finish(self, outcome: TrialRecord | None) -> None:
        """`outcome` is what the controller accepted; None if the trial will be run again."""
        with self._tolerated():
            if self._run is None:
                return
            if outcome is not None:
                self._run.summary["state"] = outcome.state
                if outcome.value is not None:
                    self._run.define_metric(self._metric, step_metric=_AXIS, overwrite=True)
                    self._run.summary[self._metric] = outcome.value
                if outcome.state != "complete":
                    self._run.tags += (outcome.state,)
            self._run.finish(exit_code=int(outcome is None or outcome.state == "failed"))
            self._run = None
            wandb.teardown()

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except (wandb.Error, OSError) as error:
            log.warning("W&B failed (%s). The trial goes on without it.", error)
            self._run = None


def _start(arguments: dict[str, Any], sweep_id: str | None) -> Any:
    def init(mode: Any) -> Any:
        settings = wandb.Settings(sweep_id=sweep_id, init_timeout=10, finish_timeout=20, silent=True, console="off")
        return wandb.init(**arguments, resume="allow", mode=mode, settings=settings)

    if (reason := why_offline()) is None:
        try:
            return init("online")
        except wandb.Error as error:
            reason = f"it could not be reached ({type(error).__name__})"
            wandb.teardown()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    log.info("W&B is offline: %s.", reason)
    log.info("Offline runs are kept in %s.", Path(arguments["dir"]) / "wandb")
    return init("offline")
