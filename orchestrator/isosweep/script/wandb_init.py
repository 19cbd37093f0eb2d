"""Opening a W&B run, and letting go of W&B, in a few seconds, whatever it does."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

INIT_SECONDS = 5
_TEARDOWN_SECONDS = 3


def start(wandb: Any, init: Callable[..., Any], arguments: dict[str, Any], warn: Callable[[str], object]) -> Any:
    """Offline, if it cannot be opened online. A mistake in `arguments` is raised by that second try."""
    settings = arguments.get("settings") or {}
    settings = wandb.Settings(**settings) if isinstance(settings, dict) else settings
    with suppress(TypeError):  # an old client's settings are read-only
        settings.init_timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or INIT_SECONDS)
    try:
        return init(**{**arguments, "settings": settings})
    except wandb.Error as error:
        reason = reason_of(error)
    tear_down(wandb)
    run = init(**{**arguments, "settings": settings, "mode": "offline"})
    warn(f"W&B did not open a run ({reason}), so runs are kept offline. `sweep sync` delivers them later.")
    return run


def reason_of(error: BaseException | str) -> str:
    """Return the server's own words if the client's error holds them, and else the error's first line."""
    text = str(error).strip()
    if messages := re.findall(r'"message": ?"((?:[^"\\]|\\.)*)"', text):
        return "; ".join(messages)[:500]
    return text.partition("\n")[0].rstrip(".")[:500] or type(error).__name__


def tear_down(wandb: Any) -> None:
    """wandb-core misses the order to end if it is writing as the client hangs up, and the client then waits for ever.

    One that is left behind ends with this process.
    """

    def quietly() -> None:
        with suppress(Exception):
            wandb.teardown()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(_TEARDOWN_SECONDS)
