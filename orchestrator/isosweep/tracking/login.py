"""Whether W&B can be used online. wandb itself is asked, without a prompt and without calling its server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from isosweep.redaction import redacted
from isosweep.script.starting import reason_of

_OFFLINE_MODES = ("offline", "dryrun", "disabled")
DISABLED = "its mode is set to disabled"
"""The one reason for which not even an offline run is kept."""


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
