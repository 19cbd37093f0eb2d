"""The native W&B sweep. The client runs in a subprocess, since it can block for minutes and edits the environment."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from typing import Any

from isosweep.errors import SweepError
from isosweep.protocol.records import Mirror
from isosweep.redaction import redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking import labels

_SECONDS = 10
_FLAGS = {"running": "--resume", "stopping": "--resume", "paused": "--pause", "cancelled": "--cancel"}
_UPLOAD_SECONDS = 30
"""What the last runs get to upload before the sweep is marked finished."""


def create(sweep: Sweep, seconds: float = _SECONDS) -> Mirror:
    """Limits and pruning are left out of it, or W&B would act on them too."""
    specs = {name: parameter.model_dump(mode="json") for name, parameter in sweep.parameters.items()}
    specs = {name: {key: value for key, value in spec.items() if key != "when"} for name, spec in specs.items()}
    config = {
        **sweep.model_dump(include={"name", "description", "program", "command"}, exclude_none=True),
        **({"metric": sweep.metric.model_dump(include={"name", "goal"})} if sweep.metric else {}),
        "method": "custom",
        "controller": {"type": "local"},
        "parameters": specs if sweep.recipe else sweep.grouped(specs, under=["parameters"]),
    }
    request = json.dumps({"config": config, **labels.place(sweep)})
    return Mirror.model_validate_json(_python(["-m", __name__], seconds, request))


def set_state(mirror: Mirror, state: str, seconds: float = _SECONDS) -> None:
    path = "/".join(part for part in (mirror.entity, mirror.project, mirror.sweep_id) if part)
    try:
        _python(["-m", "wandb", "sweep", _FLAGS.get(state, "--stop"), "--", path], seconds)
    except SweepError as error:
        if "already" not in str(error):
            raise SweepError(f"W&B did not take the sweep's state ({error}).") from None


class States:
    """Shows our sweeps' states on W&B's pages, in the background."""

    def __init__(self) -> None:
        self._sender, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._due: dict[str, tuple[float, Mirror, str]] = {}

    def show(self, mirror: Mirror | None, state: str) -> None:
        if mirror is not None:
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


def _try_state(mirror: Mirror, state: str) -> None:
    """`sweep sync` makes up for a failure."""
    with suppress(SweepError):
        set_state(mirror, state)


def _python(arguments: list[str], seconds: float, text: str = "") -> str:
    environment = {"WANDB_HTTP_TIMEOUT": str(round(seconds / 3)), **os.environ, "WANDB_SILENT": "false"}
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=seconds, env=environment)
    except subprocess.TimeoutExpired:
        raise SweepError(f"no answer in {seconds:g} s") from None
    if done.returncode:
        raise SweepError(redacted((done.stderr.strip().splitlines() or ["no reason given"])[-1]))
    return done.stdout


def _create_here(request: dict[str, Any]) -> dict[str, str]:
    import wandb

    with redirect_stdout(sys.stderr):
        try:
            sweep_id = wandb.sweep(request["config"], request["entity"], request["project"])
        except wandb.errors.CommError:  # a server may not know the method "custom"
            config = {key: value for key, value in request["config"].items() if key != "controller"}
            sweep_id = wandb.sweep({**config, "method": "random"}, request["entity"], request["project"])
    entity, project = (os.environ.get(f"WANDB_{name.upper()}") or request[name] for name in ("entity", "project"))
    url = f"{wandb.setup().settings.app_url}/{entity}/{project}/sweeps/{sweep_id}"
    return {"sweep_id": sweep_id, "entity": entity, "project": project, "url": url}


if __name__ == "__main__":
    print(json.dumps(_create_here(json.load(sys.stdin))))
