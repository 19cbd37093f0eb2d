"""Finds this attempt's SWEEP_CHECKPOINT_DIR, and the paths in it that an earlier attempt has stored."""

from __future__ import annotations

import re
from pathlib import Path

from isosweep.script import connection


def checkpoint_dir() -> Path:
    """Return this attempt's SWEEP_CHECKPOINT_DIR, with its links followed."""
    return Path(connection.trial_info()["trainer_folder"]).parent.resolve()


def relocate(text: str) -> str:
    """Return a path in any attempt's SWEEP_CHECKPOINT_DIR as the same path in this one's. Other texts stay."""
    if not text.startswith("/"):
        return text
    any_attempts_dir = rf"^.*{connection.trial_info()['run_id']}[^/]*/folder(?=/|$)"
    return re.sub(any_attempts_dir, lambda _: str(checkpoint_dir()), text)
