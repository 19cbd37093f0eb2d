"""Opening a W&B run in a few seconds, whatever the server does."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

INIT_SECONDS = 5


def start(wandb: Any, init: Callable[..., Any], arguments: dict[str, Any], warn: Callable[[str], object]) -> Any:
    """Offline, if it cannot be opened online. A mistake in `arguments` is raised by that second try."""
    settings = arguments.get("settings") or {}
    settings = wandb.Settings(**settings) if isinstance(settings, dict) else settings
    with suppress(TypeError):  # an old client's settings are read-only
        settings.init_timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or INIT_SECONDS)
    try:
        return init(**{**arguments, "settings": settings})
    except wandb.Error as error:
        reason = type(error).__name__
    wandb.teardown()
    run = init(**{**arguments, "settings": settings, "mode": "offline"})
    warn(f"W&B could not be reached ({reason}), so runs are kept offline. `sweep sync` delivers them later.")
    return run
