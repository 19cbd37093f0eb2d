"""Creates the native W&B sweep, and sets its state.

The client runs in a subprocess, since it can block for minutes and edits the environment.
"""

import json
import logging
import math
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock

from isosweep.errors import SweepError
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import reason_of
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking import wandb_client, wandb_sweep_process

log = logging.getLogger("isosweep")

_STATE_SECONDS = 10
_CREATION_SECONDS = 2 * wandb_sweep_process.REPLY_SECONDS
_UPLOAD_SECONDS = 30
"""How long the last runs get to upload before the sweep is marked finished."""
_STATE_FLAGS = {"running": "--resume", "stopping": "--resume", "paused": "--pause", "cancelled": "--cancel"}
"""The flag of `wandb sweep` for each of our states. Any other state finishes the sweep."""


class Offline(SweepError):
    """W&B is switched off, or has no login."""


class Unsupported(SweepError):
    """The installed wandb lacks a private name that is needed to create a sweep."""


def creation_lock(state_dir: Path, key: str) -> BaseFileLock:
    """Return the lock that keeps a controller and `sweep sync` from creating one sweep at the same time."""
    return FileLock(state_dir / "synced" / f"{key}.lock")


def create(
    sweep: Sweep,
    key: str,
    prior_runs: Sequence[str],
    may_exist: bool = True,
    existing: WandbSweep | None = None,
    cancelled: threading.Event | None = None,
) -> WandbSweep:
    """Return the native sweep, with `prior_runs` in it. It is made unless it is `existing`, or is found by its `key`.

    Raises `Offline`, `Unsupported`, or `SweepError` with W&B's reason.
    """
    if reason := wandb_client.why_switched_off():
        raise Offline(reason)
    key_line = f"isosweep key: {key}"
    location = existing.model_dump() if existing else {"sweep_id": None, **wandb_client.run_project(sweep)}
    request = {
        "config": _sweep_config(sweep, key_line),
        "key_line": key_line,
        "prior_runs": list(prior_runs),
        "may_exist": may_exist,
        **location,
    }
    output = _run_python(["-m", wandb_sweep_process.__name__], _CREATION_SECONDS, json.dumps(request), cancelled)
    reply = json.loads(output)
    if "offline" in reply:
        raise Offline(reply["offline"])
    if "unsupported" in reply:
        raise Unsupported(reply["unsupported"])
    if "error" in reply:
        raise SweepError(redacted(reply["error"]))
    return WandbSweep.model_validate(reply["sweep"])


def set_state(sweep: WandbSweep, state: str, seconds: float = _STATE_SECONDS) -> None:
    """Show one of our sweep states on W&B's page. Raises `SweepError` if W&B does not take it in that time."""
    path = "/".join(part for part in (sweep.entity, sweep.project, sweep.sweep_id) if part)
    try:
        _run_python(["-m", "wandb", "sweep", _STATE_FLAGS.get(state, "--stop"), "--", path], seconds)
    except SweepError as error:
        if "already" not in str(error):
            raise SweepError(f"W&B did not take the sweep's state ({error}).") from None


class _PendingState(NamedTuple):
    due_at: float
    sweep: WandbSweep
    state: str


class SweepStateUpdater:
    """Sends our sweeps' states to W&B in the background. A later state replaces one that is still waiting."""

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._sender = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._pending_by_url: dict[str, _PendingState] = {}

    def set_state(self, sweep: WandbSweep | None, state: str) -> None:
        """Send the state now, or if it finishes the sweep, once the last runs have had time to upload."""
        if sweep is None or not self._is_enabled:
            return
        delay = 0 if state in _STATE_FLAGS else _UPLOAD_SECONDS
        with self._lock:
            self._pending_by_url[sweep.url] = _PendingState(time.monotonic() + delay, sweep, state)
        self.send_due()

    def send_due(self, now: float | None = None) -> None:
        """Start sending the states whose time has come."""
        with self._lock:
            for url, pending in list(self._pending_by_url.items()):
                if pending.due_at <= (now or time.monotonic()):
                    del self._pending_by_url[url]
                    self._sender.submit(_set_state_or_warn, pending.sweep, pending.state)

    def close(self) -> None:
        """Send every state that is waiting, and wait for W&B's replies."""
        self.send_due(math.inf)
        self._sender.shutdown()


def _sweep_config(sweep: Sweep, key_line: str) -> dict[str, Any]:
    """Return the sweep as W&B stores it. Limits and pruning are left out, or W&B would act on them too."""
    parameters = {}
    for name, parameter in sweep.parameters.items():
        parameters[name] = parameter.model_dump(mode="json")
        parameters[name].pop("when", None)
    config = sweep.model_dump(include={"name", "program", "command"}, exclude_none=True)
    if sweep.metric:
        config["metric"] = sweep.metric.model_dump(include={"name", "goal"})
    return config | {
        "description": f"{sweep.description}\n\n{key_line}" if sweep.description else key_line,
        "method": "custom",
        "controller": {"type": "local"},
        "parameters": parameters if sweep.owns_wandb_runs else sweep.grouped(parameters, under=["parameters"]),
    }


def _set_state_or_warn(sweep: WandbSweep, state: str) -> None:
    try:
        set_state(sweep, state)
    except SweepError as error:
        log.warning("%s `sweep sync` sets it later.", error)


def _run_python(arguments: list[str], seconds: float, text: str = "", cancelled: threading.Event | None = None) -> str:
    """Run Python with `text` as its input, and return what it prints. Raises `SweepError` if it fails or is late."""
    environment = {"WANDB_HTTP_TIMEOUT": str(round(seconds / 3)), **os.environ, "WANDB_SILENT": "false"}
    command = [sys.executable, "-P", *arguments]
    deadline = time.monotonic() + seconds
    # These are files, since wandb-core would keep a pipe open after Python has ended.
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+", errors="replace") as stderr:
        stdin.write(text)
        stdin.seek(0)
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment)
        try:
            while process.poll() is None:
                if time.monotonic() > deadline or (cancelled is not None and cancelled.is_set()):
                    raise SweepError(f"no answer in {seconds:g} s")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SweepError(redacted(_reason_in(stderr.read())))
        return stdout.read()


def _reason_in(error_output: str) -> str:
    """Return the reason in the client's last error line. It may print hints, or where its log is, after that."""
    lines = error_output.strip().splitlines() or ["no reason given"]
    for line in reversed(lines):
        if re.search(r'Error\b|\bERROR\b|"message"', line) and "Find detailed" not in line:
            return reason_of(line)
    return reason_of(lines[-1])
