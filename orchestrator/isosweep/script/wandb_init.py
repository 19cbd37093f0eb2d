"""Opens, tags and lets go of a W&B run, waiting only a few seconds whatever W&B does.

A trial's exporter and a program's patched `wandb.init` both use it.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

_INIT_SECONDS = 5
_TEARDOWN_SECONDS = 3
_MAX_REASON_LENGTH = 500


def open_run(wandb: Any, init: Callable[..., Any], arguments: dict[str, Any], warn: Callable[[str], object]) -> Any:
    """Return the run that `init` opens. If W&B does not open it in time, warn and open it offline.

    A mistake in `arguments` is raised by that second try.
    """
    settings = arguments.get("settings") or {}
    if isinstance(settings, dict):
        settings = wandb.Settings(**settings)
    with suppress(TypeError):  # An old client's settings are read-only.
        settings.init_timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or _INIT_SECONDS)
    arguments = {**arguments, "settings": settings}
    try:
        return init(**arguments)
    except wandb.Error as error:
        reason = reason_of(error)
    tear_down(wandb)
    arguments["mode"] = "offline"
    run = init(**arguments)
    warn(f"W&B did not open a run ({reason}), so runs are kept offline. `sweep sync` delivers them later.")
    return run


def add_tags(run: Any, tags: Iterable[str]) -> None:
    """Give the run those of the tags that it lacks."""
    present = tuple(run.tags or ())
    new = [tag for tag in dict.fromkeys(tags) if tag not in present]
    if new:
        run.tags = (*present, *new)


def reason_of(error: BaseException | str) -> str:
    """Return the server's own words if the client's error holds them, and else the error's first line."""
    text = str(error).strip()
    if messages := re.findall(r'"message": ?"((?:[^"\\]|\\.)*)"', text):
        return "; ".join(messages)[:_MAX_REASON_LENGTH]
    first_line = text.partition("\n")[0].rstrip(".")
    return first_line[:_MAX_REASON_LENGTH] or type(error).__name__


def tear_down(wandb: Any) -> None:
    """End W&B's own process, but wait only a few seconds for it. One that is left behind ends with this process.

    wandb-core misses the request to end if it is writing as the client hangs up, and the client then waits for ever.
    """

    def tear_down_quietly() -> None:
        with suppress(Exception):
            wandb.teardown()

    thread = threading.Thread(target=tear_down_quietly, daemon=True)
    thread.start()
    thread.join(_TEARDOWN_SECONDS)
