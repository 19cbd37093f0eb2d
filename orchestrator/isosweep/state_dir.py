"""Says where the state folder and its unfinished jobs are. Every command imports this module, so it is light."""

import os
from pathlib import Path

import platformdirs


def find_state_dir() -> Path:
    """Return the folder that SWEEP_HOME names, or else the user's default. It may not exist yet."""
    return Path(os.environ.get("SWEEP_HOME") or platformdirs.user_state_path("isosweep")).expanduser()


def notes_dir(state_dir: Path) -> Path:
    """Return the folder that holds the unfinished jobs of a state folder."""
    return state_dir / "unfinished"
