"""Gives a trial folders of its own for what Lightning writes, so that it replaces no other run's files.

A folder that holds no such files yet is claimed by the first trial to come, with a hidden file. So a script that names
a new folder for each run finds its files where it expects them. Any other trial gets a subfolder.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep import _compat

_CHECKPOINT_SUFFIX = ".ckpt"
_FILES_BY_KIND = {"checkpoints": (f"*{_CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
"""What would be replaced in a folder of each kind."""


@dataclass(frozen=True)
class Owner:
    """Identifies a trial since it last started from its beginning."""

    name: str
    """The name of its subfolders."""
    sweep: str | None
    """None outside a sweep."""
    private_folder: str
    """A folder that is its own in any case."""

    def folder_in(self, path: str, kind: str, may_claim: bool) -> str:
        """Return the path if the trial may write files of that kind there, and else its subfolder."""
        is_remote = "://" in path
        if self.name in Path(path).parts or Path(path).resolve().is_relative_to(Path(self.private_folder).resolve()):
            return path
        if not is_remote and may_claim:
            self._claim(Path(path), kind)
        is_own = not is_remote and _claim_on(Path(path), kind) == self._claim_text
        return path if is_own else f"{path.rstrip('/')}/{self.name}"

    def file_to_read(self, path: Any) -> Any:
        """Return the checkpoint that a script means by this path: the trial's own, and never another of its sweep's."""
        if not isinstance(path, (str, Path)) or not str(path).endswith(_CHECKPOINT_SUFFIX):
            return path
        folder = Path(path).parent
        own_file = folder / self.name / Path(path).name
        claim = _claim_on(folder, "checkpoints") or ""
        is_neighbours = claim != self._claim_text and claim.partition("\n")[2] == self.sweep
        return own_file if is_neighbours or os.access(own_file, os.F_OK) else path

    @property
    def _claim_text(self) -> str:
        return f"{self.name}\n{self.sweep or ''}"

    def _claim(self, folder: Path, kind: str) -> None:
        marker = _marker(folder, kind)
        with suppress(OSError):  # Another trial has been quicker, or the file system has no hard links.
            if marker.exists() or any(next(folder.glob(pattern), None) for pattern in _FILES_BY_KIND[kind]):
                return
            folder.mkdir(parents=True, exist_ok=True)
            draft = marker.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_text(self._claim_text, encoding="utf-8")
                os.link(draft, marker)
            finally:
                draft.unlink(missing_ok=True)


def redirect_checkpoints(callback_class: Any, owner: Owner) -> None:
    """Make each `ModelCheckpoint` write in a folder of the trial's, and the script read its own checkpoints."""

    def own_folder(trainer: Any, folder: Any) -> str:
        return owner.folder_in(os.fspath(folder), "checkpoints", may_claim=trainer.is_global_zero)

    _compat.wrap_checkpoint_folder(callback_class, own_folder)
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")  # It holds the claim.
    _redirect_reading(owner)


def redirect_logs(logger_class: Any, owner: Owner) -> None:
    """Make a `CSVLogger` or a `TensorBoardLogger` write in a folder of the trial's."""
    original = logger_class.log_dir.fget

    @functools.wraps(original)
    def log_dir(logger: Any) -> str:
        return owner.folder_in(original(logger), "logs", may_claim=_compat.is_lightning_rank_zero(logger))

    logger_class.log_dir = property(log_dir)


@functools.cache
def _redirect_reading(owner: Owner) -> None:
    """Let a script that spells out a checkpoint's path, as in `torch.load("out/best.ckpt")`, get the trial's own."""

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            return function(owner.file_to_read(path), *args, **kwargs)

        return call

    original_open = builtins.open

    @functools.wraps(original_open)
    def open_own(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original_open(owner.file_to_read(file) if mode == "rb" else file, mode, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_own
    for holder, names in ((os.path, ("exists", "isfile")), (Path, ("exists", "is_file"))):
        for name in names:
            setattr(holder, name, redirected(getattr(holder, name)))


def _marker(folder: Path, kind: str) -> Path:
    return folder / f".isosweep-{kind}"


def _claim_on(folder: Path, kind: str) -> str | None:
    with suppress(OSError):
        return _marker(folder, kind).read_text(encoding="utf-8", errors="replace")
    return None
