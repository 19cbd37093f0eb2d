"""Taking checkpoints, and ending a trial early when it is told to."""

import logging
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule

from isobatch import UsageError
from isobatch.resume import ExactResume
from isosweep.trial.messages import Channel, Saved, Saving, StopRequest
from isosweep.trial.reporter import Reporter

log = logging.getLogger("isosweep")


class Interrupted(Exception):
    def __init__(self, order: StopRequest) -> None:
        self.order = order


class Keeper(Callback):
    """With no `folder`, nothing is saved."""

    def __init__(
        self, resumable: ExactResume, reporter: Reporter, channel: Channel, folder: Path | None, every: float
    ) -> None:
        self._resumable, self._reporter, self._channel = resumable, reporter, channel
        self._folder, self._every = folder, every
        self._saved_at, self._saved_updates = 0.0, 0

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        # Lightning's own SIGTERM handler calls a collective from wherever a rank happens to be, and hangs.
        trainer._signal_connector.register_signal_handlers = lambda: None

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._saved_at, self._saved_updates = time.monotonic(), self._reporter.updates

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        is_due = self._reporter.has_just_validated or time.monotonic() - self._saved_at >= self._every
        orders, dues = zip(*trainer._engine.ranks.gather((self._channel.order(), is_due)), strict=True)
        if StopRequest.PRUNE in orders:
            raise Interrupted(StopRequest.PRUNE)
        if (any(dues) or any(orders)) and self._reporter.updates > self._saved_updates:
            self._save(trainer, resumable=True)
        if any(orders):
            raise Interrupted(StopRequest.PREEMPT)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if self._reporter.is_at_result(is_last=True):
            self._save(trainer, resumable=False)

    def _save(self, trainer: Any, resumable: bool) -> None:
        if self._folder is None:
            return
        updates, is_result = self._reporter.updates, self._reporter.is_at_result(is_last=not resumable)
        file = self._folder / f"update{updates}.ckpt"
        if trainer.is_global_zero:
            self._channel.send(Saving())
        try:
            self._resumable.save(trainer, file)
        except OSError as error:
            log.warning("Warning: no checkpoint was saved. %s on the agent; training goes on.", error.strerror)
        except UsageError as error:
            log.warning("Warning: no checkpoint was saved. %s", error)
        else:
            if trainer.is_global_zero:
                self._channel.send(Saved(file, updates, resumable, is_result))
        self._saved_at, self._saved_updates = time.monotonic(), updates
