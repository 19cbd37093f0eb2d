"""Finds W&B's login and project, and bounds the wait for a run to finish.

wandb is slow to import, so only the functions that need it import it.
"""

import logging
import os
import threading
import time
from contextlib import AbstractContextManager, suppress
from typing import Any

import httpx
import psutil

from isosweep import _compat, private_names
from isosweep.environment import variables_set
from isosweep.protocol.agent_api import WandbRunInfo
from isosweep.script.wandb_init import reason_of
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Sweep

log = logging.getLogger("isosweep")

DEFAULT_PROJECT = "isosweep"
_MODE_REASON = "its mode is set to {}"
DISABLED = _MODE_REASON.format("disabled")
"""The one answer of `why_offline` for which not even an offline run is kept."""
_OFFLINE_MODES = ("offline", "dryrun", "disabled")

_POLL_SECONDS = 0.5
_PING_TIMEOUT_SECONDS = 2
_PROGRESS_BYTES = 2**18
"""An upload that has moved less than this since it last made progress is idle."""
_IDLE_SECONDS_BEFORE_PING = 2
_IDLE_SECONDS_ALLOWED = 15
_BYTES_PER_EXTRA_SECOND = 1e7
_MAX_IDLE_SECONDS = 120


def why_offline() -> str | None:
    """Return why nothing will be sent to W&B, or None if it will. Call it while this process has no run open.

    wandb itself is asked, without a prompt and without a call to its server.
    """
    if reason := why_switched_off():
        return reason
    import wandb

    if problem := private_names.WANDB_ONLINE.problem():
        return problem.removesuffix(".")
    try:
        mode = _wandb_settings().mode
        if mode in _OFFLINE_MODES:
            return _MODE_REASON.format(mode)
        with _silenced():
            has_login = wandb.login(prompt=False, verify=False)
    except (wandb.Error, ValueError) as error:
        return f"it refuses its settings here ({redacted(reason_of(error))})"
    finally:
        wandb.teardown()  # Otherwise the settings that it has just read would hold for the run that follows.
    return None if has_login else "there is no login (run `wandb login` for the dashboard)"


def why_switched_off() -> str | None:
    """Return the part of `why_offline` that is known without importing wandb."""
    mode = os.environ.get("WANDB_MODE")
    return _MODE_REASON.format(mode) if mode in _OFFLINE_MODES else None


def forget_other_runs() -> None:
    """Remove the variables that would make the client ignore our ids, or share another program's W&B process."""
    for name in ("SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE", "RUN_ID", "RESUME"):
        os.environ.pop(f"WANDB_{name}", None)


def run_project(sweep: Sweep, run_info: WandbRunInfo | None = None) -> dict[str, str | None]:
    """Return the `entity` and `project` of a run. Those of a native sweep win, since its runs must be beside it."""
    entity = os.environ.get("WANDB_ENTITY") or sweep.entity
    project = os.environ.get("WANDB_PROJECT") or sweep.project or DEFAULT_PROJECT
    if run_info is None:
        return {"entity": entity, "project": project}
    return {"entity": run_info.entity or entity, "project": run_info.project or project}


def _wandb_settings() -> Any:
    """Return what wandb makes of its settings files and the environment."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def _silenced() -> AbstractContextManager[None]:
    """Keep a login from calling out. Unless it is silent, it asks the server whose it is, and it may report errors."""
    return variables_set(WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")


class FinishTimeout:
    """Kills the W&B processes below this one if their upload stalls before `cancel` is called.

    The client's own time limit would also cut short a large upload to a healthy server. Here, an idle upload ends after
    2 seconds if the server does not answer. Otherwise it gets 15 seconds, and one more for each 10 MB that it has
    moved, up to 120.
    """

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self.has_fired = False
        threading.Thread(target=self._watch, daemon=True).start()

    def cancel(self) -> None:
        """Stop watching."""
        self._cancelled.set()

    def _watch(self) -> None:
        progress_at = time.monotonic()
        bytes_at_start = None
        bytes_at_progress = 0
        while not self._cancelled.wait(_POLL_SECONDS):
            processes = _wandb_processes()
            if not processes:
                return
            bytes_now = sum(map(_bytes_moved, processes))
            if bytes_at_start is None:
                bytes_at_start = bytes_at_progress = bytes_now
            if bytes_now - bytes_at_progress > _PROGRESS_BYTES:
                progress_at = time.monotonic()
                bytes_at_progress = bytes_now
            has_stalled = _has_stalled(time.monotonic() - progress_at, bytes_now - bytes_at_start)
            if has_stalled and not self._cancelled.is_set():
                self._fire(processes)
                return

    def _fire(self, processes: list[psutil.Process]) -> None:
        self.has_fired = True
        log.warning("W&B did not take the end of a run in time. `sweep sync` delivers the rest later.")
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _has_stalled(idle_seconds: float, bytes_moved: int) -> bool:
    allowed_seconds = min(_IDLE_SECONDS_ALLOWED + bytes_moved / _BYTES_PER_EXTRA_SECOND, _MAX_IDLE_SECONDS)
    if idle_seconds > allowed_seconds:
        return True
    return idle_seconds > _IDLE_SECONDS_BEFORE_PING and not _server_answers()


def _wandb_processes() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name() == _compat.WANDB_CORE_PROCESS and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _bytes_moved(process: psutil.Process) -> int:
    """Return how much the process has read and written, or 0 if the system does not say."""
    with suppress(psutil.Error, OSError, AttributeError, ValueError, RuntimeError):
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0


def _server_answers() -> bool:
    """Return whether W&B's server is up. No key or data is sent, so a refusal counts, and any certificate will do."""
    try:
        with httpx.Client(base_url=_wandb_settings().base_url, timeout=_PING_TIMEOUT_SECONDS, verify=False) as client:
            for path in ("graphql", _compat.WANDB_FILE_STREAM_PATH):
                status = client.post(path, json={"query": "query Ping { __typename }"}).status_code
                if status >= 500 or status == 429:
                    return False
    except (httpx.HTTPError, httpx.InvalidURL):
        return False
    return True
