"""The native W&B sweep. The client runs in a subprocess, since it can block for minutes and edits the environment."""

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

from filelock import BaseFileLock, FileLock

from isosweep.errors import SweepError
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import reason_of
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking import wandb_client, wandb_sweep_process

log = logging.getLogger("isosweep")

_SECONDS = 10
_CREATION_SECONDS = 2 * wandb_sweep_process.REPLY_SECONDS
_FLAGS = {"running": "--resume", "stopping": "--resume", "paused": "--pause", "cancelled": "--cancel"}
_UPLOAD_SECONDS = 30
"""What the last runs get to upload before the sweep is marked finished."""


class Offline(SweepError):
    """W&B is switched off, or has no login."""


def creation_lock(home: Path, key: str) -> BaseFileLock:
    """Return the lock that keeps a controller and `sweep sync` from creating one sweep at the same time."""
    return FileLock(home / "synced" / f"{key}.lock")


def create(
    sweep: Sweep,
    key: str,
    prior_runs: Sequence[str],
    may_exist: bool = True,
    existing: WandbSweep | None = None,
    cancelled: threading.Event | None = None,
) -> WandbSweep:
    """Return the native sweep, with `prior_runs` in it. It is made unless it is `existing`, or is found by its `key`.

    Limits and pruning are left out of it, or W&B would act on them too. Raises `Offline`, or `SweepError` with W&B's
    reason.
    """
    if reason := wandb_client.why_switched_off():
        raise Offline(reason)
    specs = {name: parameter.model_dump(mode="json") for name, parameter in sweep.parameters.items()}
    specs = {name: {field: value for field, value in spec.items() if field != "when"} for name, spec in specs.items()}
    mark = f"isosweep key: {key}"
    config = {
        **sweep.model_dump(include={"name", "program", "command"}, exclude_none=True),
        **({"metric": sweep.metric.model_dump(include={"name", "goal"})} if sweep.metric else {}),
        "description": f"{sweep.description}\n\n{mark}" if sweep.description else mark,
        "method": "custom",
        "controller": {"type": "local"},
        "parameters": specs if sweep.recipe else sweep.grouped(specs, under=["parameters"]),
    }
    place = existing.model_dump() if existing else {"sweep_id": None, **wandb_client.run_project(sweep)}
    request = {"config": config, "mark": mark, "prior_runs": list(prior_runs), "may_exist": may_exist, **place}
    answer = json.loads(
        _python(["-m", wandb_sweep_process.__name__], _CREATION_SECONDS, json.dumps(request), cancelled)
    )
    if "offline" in answer:
        raise Offline(answer["offline"])
    if "error" in answer:
        raise SweepError(redacted(answer["error"]))
    return WandbSweep.model_validate(answer["sweep"])


def set_state(mirror: WandbSweep, state: str, seconds: float = _SECONDS) -> None:
    path = "/".join(part for part in (mirror.entity, mirror.project, mirror.sweep_id) if part)
    try:
        _python(["-m", "wandb", "sweep", _FLAGS.get(state, "--stop"), "--", path], seconds)
    except SweepError as error:
        if "already" not in str(error):
            raise SweepError(f"W&B did not take the sweep's state ({error}).") from None


class SweepStateUpdater:
    """Shows our sweeps' states on W&B's pages, in the background."""

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._sender, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._due: dict[str, tuple[float, WandbSweep, str]] = {}

    def show(self, mirror: WandbSweep | None, state: str) -> None:
        if mirror is not None and self._is_enabled:
            with self._lock:
                self._due[mirror.url] = (time.monotonic() + _UPLOAD_SECONDS * (state not in _FLAGS), mirror, state)
            self.send_due()

    def send_due(self, now: float | None = None) -> None:
        with self._lock:
            for url in [url for url, (due, _, _) in self._due.items() if due <= (now or time.monotonic())]:
                self._sender.submit(_try_state, *self._due.pop(url)[1:])

    def close(self) -> None:
        self.send_due(math.inf)
        self._sender.shutdown()


def _try_state(mirror: WandbSweep, state: str) -> None:
    try:
        set_state(mirror, state)
    except SweepError as error:
        log.warning("%s `sweep sync` sets it later.", error)


def _python(arguments: list[str], seconds: float, text: str = "", cancelled: threading.Event | None = None) -> str:
    """Run Python with `text` as its input, and return what it prints."""
    environment = {"WANDB_HTTP_TIMEOUT": str(round(seconds / 3)), **os.environ, "WANDB_SILENT": "false"}
    command, deadline = [sys.executable, "-P", *arguments], time.monotonic() + seconds
    with TemporaryFile("w+") as given, TemporaryFile("w+") as output, TemporaryFile("w+", errors="replace") as errors:
        given.write(text)
        given.seek(0)
        process = subprocess.Popen(command, stdin=given, stdout=output, stderr=errors, env=environment)
        try:
            while process.poll() is None:
                if time.monotonic() > deadline or (cancelled is not None and cancelled.is_set()):
                    raise SweepError(f"no answer in {seconds:g} s")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            process.kill()
            process.wait()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SweepError(redacted(_reason_in(errors.read())))
        return output.read()


def _reason_in(errors: str) -> str:
    """The client may print hints, or where its log is, after the error."""
    lines = errors.strip().splitlines() or ["no reason given"]
    failures = [
        line for line in lines if re.search(r'Error\b|\bERROR\b|"message"', line) and "Find detailed" not in line
    ]
    return reason_of((failures or lines)[-1])
