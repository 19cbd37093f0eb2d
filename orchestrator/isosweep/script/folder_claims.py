"""Records which trial has claimed a folder for Lightning's checkpoints or logs, in a hidden file of that folder."""

from __future__ import annotations

import fnmatch
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep.script import real_files
from isosweep.script.file_claims import read_claim
from isosweep.script.weights_files import CHECKPOINT_SUFFIX

_FILES_BY_KIND = {"checkpoints": (f"*{CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
"""What would be replaced in a folder of each kind."""


def take(folder: Path, kind: str, claimant: dict[str, Any]) -> None:
    """Claim the folder for files of that kind, unless it holds some already or another trial has claimed it."""
    marker = _marker(folder, kind)
    with suppress(OSError):  # Another trial has been quicker, or the file system has no hard links.
        if marker.exists() or _holds_files(folder, kind):
            return
        folder.mkdir(parents=True, exist_ok=True)
        draft = marker.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps(claimant))
            os.link(draft, marker)
        finally:
            draft.unlink(missing_ok=True)


def holder(folder: Path, kind: str) -> dict[str, Any]:
    """Return the `name`, `sweep` and `program` of the trial that has claimed the folder, if one has."""
    return read_claim(_marker(folder, kind))


def _holds_files(folder: Path, kind: str) -> bool:
    names = real_files.names_in(folder)
    return any(fnmatch.filter(names, pattern) for pattern in _FILES_BY_KIND[kind])


def _marker(folder: Path, kind: str) -> Path:
    return folder / f".isosweep-{kind}"
