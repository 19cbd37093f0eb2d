"""Applies the entries of a trial's history to its W&B run: online, offline or in `sweep sync`."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import wandb

from isosweep import _compat
from isosweep.protocol.agent_api import WandbRunInfo
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import add_tags, open_run, tear_down
from isosweep.script.wandb_steps import add_missing_rows
from isosweep.tracking import wandb_client
from isosweep.tracking.history import Entry

log = logging.getLogger("isosweep")

_QUIET_SETTINGS = {"silent": True, "console": "off"}
_SYNC_SETTINGS = {
    "init_timeout": 20,
    "finish_timeout": 120,
    "finish_timeout_raises": True,
    # Nothing about this machine may replace what the run has from the one that it ran on.
    "disable_git": True,
    "disable_code": True,
    **_compat.WANDB_NO_MACHINE_SETTINGS,
}


class WandbExporter:
    """Sends history entries to one open W&B run.

    A live exporter, which a running trial uses, never raises: it warns of a failure, and then drops every entry, which
    `sweep sync` delivers later. An exporter for `sweep sync` raises whatever the client does.
    """

    def __init__(self, is_live: bool) -> None:
        self._is_live = is_live
        self.run: Any = None
        """The `wandb.Run`. It is None if W&B is disabled or has failed, and after `finish`."""

    @classmethod
    def open_live(cls, arguments: Mapping[str, Any], run_info: WandbRunInfo, state_dir: Path) -> Self:
        """Open a running trial's run, offline if W&B cannot be used. `arguments` go to `wandb.init`."""
        exporter = cls(is_live=True)
        wandb_client.forget_other_runs()
        with exporter._handling_errors():
            exporter.run = _open_live_run(arguments, run_info, state_dir)
        return exporter

    @classmethod
    def open_for_sync(
        cls, arguments: Mapping[str, Any], run_id: str, wandb_sweep: WandbSweep, commit: str | None
    ) -> Self:
        """Open an ended trial's run online, in that native sweep. `arguments` go to `wandb.init`."""
        exporter = cls(is_live=False)
        settings = {"sweep_id": wandb_sweep.sweep_id, "git_commit": commit, **_QUIET_SETTINGS, **_SYNC_SETTINGS}
        exporter.run = wandb.init(
            **arguments,
            entity=wandb_sweep.entity,
            project=wandb_sweep.project,
            id=run_id,
            resume="allow",
            mode="online",
            settings=settings,
        )
        return exporter

    @property
    def offline_folder(self) -> str | None:
        """The folder that the run is written to, if it is offline."""
        if self.run is None or not self.run.offline:
            return None
        folder: str = self.run.settings.sync_dir
        return folder

    def apply(self, entry: Entry) -> None:
        """Make the call to W&B that an entry stands for."""
        if self.run is None:
            return
        with self._handling_errors():
            if "log" in entry:
                self.run.log(entry["log"], step=entry.get("step"), commit=entry.get("commit"))
            elif "config" in entry:
                self.run.config.update(entry["config"], allow_val_change=True)
            elif "summary" in entry:
                self.run.summary.update(entry["summary"])
            elif "define" in entry:
                self.run.define_metric(**entry["define"])
            elif "tags" in entry:
                add_tags(self.run, entry["tags"])

    def apply_missing_rows(self, entries: Iterable[Entry], counter_key: str, rows_present: int) -> int:
        """Apply the rows of an earlier attempt that come after those present, and return its last row's number."""

        def apply_row(row: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
            self.apply({"log": row, "step": step, "commit": commit})

        return add_missing_rows(self.run, apply_row, entries, counter_key, rows_present)

    def catch_up(self, take_missing_rows: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """If the run was resumed, apply the rows that the previous attempt had no time to send."""
        with self._handling_errors():
            if self.run is not None and self.run.resumed:
                missing = take_missing_rows(dict(self.run.summary))
                if missing:
                    self.apply_missing_rows(**missing)

    def finish(self, has_failed: bool, last_entries: Iterable[Entry] = ()) -> None:
        """Apply the last entries, and close the run. A live exporter gives up on a server that takes nothing more."""
        if self.run is None:
            return
        timeout = wandb_client.FinishTimeout() if self._is_live and not self.run.offline else None
        for entry in last_entries:
            self.apply(entry)
        with self._handling_errors():
            if self.run is not None:
                self.run.finish(exit_code=int(has_failed))
        self.run = None
        if self._is_live:
            tear_down(wandb)
        if timeout is not None:
            timeout.cancel()

    @contextmanager
    def _handling_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # When its own process dies, the client raises errors of several kinds.
            if not self._is_live:
                raise
            log.warning("W&B failed (%s). Trials go on, and `sweep sync` mends their runs.", type(error).__name__)
            self.run = None


def _open_live_run(arguments: Mapping[str, Any], run_info: WandbRunInfo, state_dir: Path) -> Any:
    """Return a new run, or None if W&B is disabled."""
    offline_reason = wandb_client.why_offline()
    if offline_reason == wandb_client.DISABLED:
        return None
    folder = os.environ.get("WANDB_DIR") or state_dir
    if offline_reason:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        log.info("W&B is offline: %s.", offline_reason)
        log.info("Offline runs are kept in %s.", Path(folder) / "wandb")
    arguments = {
        **arguments,
        "id": run_info.run_id,
        "dir": folder,
        "resume": "allow",
        "mode": "offline" if offline_reason else "online",
        "settings": {"sweep_id": run_info.sweep_id, "git_commit": run_info.commit, **_QUIET_SETTINGS},
    }
    return open_run(wandb, wandb.init, arguments, warn=lambda line: log.warning("%s", line))
