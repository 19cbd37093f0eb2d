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
from isosweep.redaction import redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking.login import DEFAULT_PROJECT

_TIMEOUT = 20
_FLAGS = {"running": "--resume", "stopping": "--resume", "paused": "--pause", "cancelled": "--cancel"}
_UPLOAD_SECONDS = 30
"""What the last runs get to upload before the sweep is marked finished."""


def create(sweep: Sweep) -> dict[str, str]:
    """The new sweep's `sweep_id`, `entity`, `project` and `url`."""
    request = {
        "config": {
            "name": sweep.name,
            "method": "custom",
            "controller": {"type": "local"},
            "metric": {"name": sweep.metric.name, "goal": sweep.metric.goal},
            "parameters": {name: parameter.model_dump(mode="json") for name, parameter in sweep.parameters.items()},
        },
        "entity": os.environ.get("WANDB_ENTITY") or sweep.entity,
        "project": os.environ.get("WANDB_PROJECT") or sweep.project or DEFAULT_PROJECT,
    }
    created: dict[str, str] = json.loads(_python(["-m", __name__], json.dumps(request)))
    return created


class States:
    """Shows our sweeps' states on W&B's pages, in the background."""

    def __init__(self) -> None:
        self._sender, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._due: dict[str, tuple[float, dict[str, str], str]] = {}

    def show(self, created: dict[str, str] | None, state: str) -> None:
        flag = _FLAGS.get(state, "--stop")
        if created is not None:
            with self._lock:
                self._due[created["url"]] = (time.monotonic() + _UPLOAD_SECONDS * (flag == "--stop"), created, flag)
            self.send_due()

    def send_due(self, now: float | None = None) -> None:
        with self._lock:
            for url in [url for url, (due, _, _) in self._due.items() if due <= (now or time.monotonic())]:
                self._sender.submit(_set_state, *self._due.pop(url)[1:])

    def close(self) -> None:
        self.send_due(math.inf)
        self._sender.shutdown()


def _set_state(created: dict[str, str], flag: str) -> None:
    """The state is only shown on W&B's page, so a failure is let pass."""
    with suppress(SweepError):
        _python(["-m", "wandb", "sweep", flag, "{entity}/{project}/{sweep_id}".format(**created)])


def _python(arguments: list[str], text: str = "") -> str:
    environment = {"WANDB_HTTP_TIMEOUT": "5", **os.environ}
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=_TIMEOUT, env=environment)
    except subprocess.TimeoutExpired:
        raise SweepError(f"no answer in {_TIMEOUT} s") from None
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
