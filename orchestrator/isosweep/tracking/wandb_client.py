"""Whether W&B can be used online. wandb itself is asked, without a prompt and without calling its server.

Where a trial's W&B run goes and what it is called, whoever opens it.

Ending W&B's wait to close a run once that has stopped getting anywhere.

The client's own time limit would also cut short a large upload to a healthy server.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import psutil

from isosweep.protocol.agent_api import WandbRunInfo
from isosweep.script.wandb_init import reason_of
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Params, Sweep

_OFFLINE_MODES = ("offline", "dryrun", "disabled")
DISABLED = "its mode is set to disabled"
"""The one reason for which not even an offline run is kept."""
DEFAULT_PROJECT = "isosweep"
log = logging.getLogger("isosweep")

_PING_SECONDS = 2
_QUIET_SECONDS = (2, 15, 120)
"""With no data moving, the server must answer after the first. Even so it is given up after the second, and a
second more for each 10 MB that it has been sent, up to the third."""
_MOVING_BYTES = 2**18


def why_offline() -> str | None:
    """Return why nothing will be sent to W&B, or None if it will. Call it while this process has no run open."""
    if reason := why_switched_off():
        return reason
    import wandb  # slow to import

    try:
        if (mode := _settings().mode) in _OFFLINE_MODES:
            return f"its mode is set to {mode}"
        with _quietly():
            has_login = wandb.login(prompt=False, verify=False)
    except (wandb.Error, ValueError) as error:
        return f"it refuses its settings here ({redacted(reason_of(error))})"
    finally:
        wandb.teardown()  # or the settings that it has just read would hold for the run that follows
    return None if has_login else "there is no login (run `wandb login` for the dashboard)"


def why_switched_off() -> str | None:
    """Return the part of `why_offline` that is known without importing wandb."""
    mode = os.environ.get("WANDB_MODE")
    return f"its mode is set to {mode}" if mode in _OFFLINE_MODES else None


def base_url() -> str:
    url: str = _settings().base_url
    return url


def forget_other_runs() -> None:
    """Each of these would make the client ignore our ids, or share another's process."""
    for name in ("SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE", "RUN_ID", "RESUME"):
        os.environ.pop(f"WANDB_{name}", None)


def _settings() -> Any:
    """Return what wandb makes of its settings files and the environment."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


@contextmanager
def _quietly() -> Iterator[None]:
    """Unless it is silent, a login asks the server whose it is. A look at the login is nothing to report to W&B."""
    ours = {"WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
    before = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(before)


def run_project(sweep: Sweep, tracking: WandbRunInfo | None = None) -> dict[str, str | None]:
    """That of the native sweep if there is one, since its runs must be beside it."""
    return {
        "entity": (tracking and tracking.entity) or os.environ.get("WANDB_ENTITY") or sweep.entity,
        "project": (tracking and tracking.project)
        or os.environ.get("WANDB_PROJECT")
        or sweep.project
        or DEFAULT_PROJECT,
    }


def run_name(sweep: Sweep, number: int) -> str:
    return f"{sweep.name}-trial-{number}"


def default_run_name(sweep: Sweep, number: int) -> dict[str, str]:
    """Return the argument of `wandb.init` that names a program's run, unless the environment does."""
    return {} if "WANDB_NAME" in os.environ else {"name": run_name(sweep, number)}


def run_config(sweep: Sweep, params: Params) -> dict[str, Any]:
    return dict(params) if sweep.recipe else sweep.program_config(params)


def sweep_config(sweep: Sweep, values: Mapping[str, Any]) -> dict[str, Any]:
    """A program's run is its own, so there our keys stand apart."""
    return {name if sweep.recipe else f"sweep/{name}": value for name, value in values.items()}


def run_tags(attempts: int, state: str | None = None, cause: str | None = None) -> list[str]:
    applies = {
        "resumed": attempts > 1,
        **{ending: state == ending for ending in ("pruned", "failed", "cancelled")},
        "diverged": cause == "diverged",
    }
    return [tag for tag, does in applies.items() if does]


class FinishTimeout:
    """Watches the W&B processes below this one, from now until `cancel`."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self.has_fired = False
        threading.Thread(target=self._watch, daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        since, first = time.monotonic(), None
        while not self._cancelled.wait(0.5) and (cores := _cores()):
            moved = sum(map(_bytes_moved, cores))
            if first is None:
                first = before = moved
            if moved - before > _MOVING_BYTES:
                since, before = time.monotonic(), moved
            quiet, (least, usual, most) = time.monotonic() - since, _QUIET_SECONDS
            is_over = quiet > min(usual + (moved - first) / 1e7, most) or (quiet > least and not _answers())
            if is_over and not self._cancelled.is_set():
                self.has_fired = True
                log.warning("W&B did not take the end of a run in time. `sweep sync` delivers the rest later.")
                for core in cores:
                    with suppress(psutil.Error):
                        core.kill()
                return


def _cores() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (process.name() == "wandb-core" and process.status() != psutil.STATUS_ZOMBIE)
    return found


def _bytes_moved(process: psutil.Process) -> int:
    with suppress(psutil.Error, OSError, AttributeError, ValueError, RuntimeError):
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0


def _answers() -> bool:
    """No key or data is sent, so a refusal is an answer, and the certificate does not matter."""
    try:
        with httpx.Client(base_url=base_url(), timeout=_PING_SECONDS, verify=False) as client:
            ping = {"query": "query Ping { __typename }"}
            statuses = (client.post(path, json=ping).status_code for path in ("graphql", "files/-/-/-/file_stream"))
            return all(status < 500 and status != 429 for status in statuses)
    except (httpx.HTTPError, httpx.InvalidURL):
        return False
