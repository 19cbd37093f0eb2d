"""Where a trial's W&B run goes and what it is called, whoever opens it."""

import os
from collections.abc import Mapping
from typing import Any

from isosweep.protocol.agents import Tracking
from isosweep.sweepfile.schema import Params, Sweep

DEFAULT_PROJECT = "isosweep"


def place(sweep: Sweep, tracking: Tracking | None = None) -> dict[str, str | None]:
    """That of the native sweep if there is one, since its runs must be beside it."""
    return {
        "entity": (tracking and tracking.entity) or os.environ.get("WANDB_ENTITY") or sweep.entity,
        "project": (tracking and tracking.project)
        or os.environ.get("WANDB_PROJECT")
        or sweep.project
        or DEFAULT_PROJECT,
    }


def name(sweep: Sweep, number: int) -> str:
    return f"{sweep.name}-trial-{number}"


def default_name(sweep: Sweep, number: int) -> dict[str, str]:
    """Return the argument of `wandb.init` that names a program's run, unless the environment does."""
    return {} if "WANDB_NAME" in os.environ else {"name": name(sweep, number)}


def config(sweep: Sweep, params: Params) -> dict[str, Any]:
    return dict(params) if sweep.recipe else sweep.program_config(params)


def ours(sweep: Sweep, values: Mapping[str, Any]) -> dict[str, Any]:
    """A program's run is its own, so there our keys stand apart."""
    return {name if sweep.recipe else f"sweep/{name}": value for name, value in values.items()}


def tags(attempts: int, state: str | None = None, cause: str | None = None) -> list[str]:
    applies = {
        "resumed": attempts > 1,
        **{ending: state == ending for ending in ("pruned", "failed", "cancelled")},
        "diverged": cause == "diverged",
    }
    return [tag for tag, does in applies.items() if does]
