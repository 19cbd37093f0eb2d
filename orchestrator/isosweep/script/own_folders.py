"""Gives a trial folders of its own for what Lightning writes, so that it replaces no other run's files.

A folder that holds no such files yet is claimed by the first trial to come, with a hidden file. So a script that names
a new folder for each run finds its files where it expects them. Any other trial gets a subfolder.
"""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import sys
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isosweep import _compat
from isosweep.script import connection

_CHECKPOINT_SUFFIX = ".ckpt"
_CLOCK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""
_FILES_BY_KIND = {"checkpoints": (f"*{_CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
"""What would be replaced in a folder of each kind."""


@dataclass(frozen=True)
class Owner:
    """Identifies a trial since it last started from its beginning."""

    name: str
    """The name of its subfolders."""
    sweep: str | None
    """None outside a sweep."""
    program: str
    private_folder: str
    """A folder that is its own in any case."""
    started_at: float
    """When this attempt started, in seconds since 1970."""
    inputs: list[str] = field(default_factory=list, compare=False)
    """The checkpoints of others that it has read. Their paths keep that meaning once it has a file of the same name."""

    def folder_in(self, path: str, kind: str, may_claim: bool) -> str:
        """Return the path if the trial may write files of that kind there, and else its subfolder."""
        is_remote = "://" in path
        if self.name in Path(path).parts or Path(path).resolve().is_relative_to(Path(self.private_folder).resolve()):
            return path
        if not is_remote and may_claim:
            self._claim(Path(path), kind)
        is_own = not is_remote and _claim_on(Path(path), kind).get("name") == self.name
        return path if is_own else f"{path.rstrip('/')}/{self.name}"

    def file_to_write(self, path: Any) -> Any:
        """Return where a checkpoint goes that the script saves at this path. A finder's hidden one stays there."""
        if not _is_checkpoint(path) or Path(path).name.startswith("."):
            return path
        return Path(self.folder_in(str(Path(path).parent), "checkpoints", may_claim=True), Path(path).name)

    def file_to_read(self, path: Any, only_looks: bool = False) -> Any:
        """Return the checkpoint that a script means by this path. That is the trial's own, if it has one.

        It is never that of another trial of the sweep. A script that `only_looks` whether there is one to resume from
        does not find one of its earlier trials either, unless that is among its arguments.
        """
        if not _is_checkpoint(path):
            return path
        file = Path(path).absolute()
        own_file = file.parent / self.name / file.name
        claim = _claim_on(file.parent, "checkpoints")
        if claim.get("name") == self.name or str(file) in self.inputs:
            return path
        is_neighbours = self.sweep is not None and claim.get("sweep") == self.sweep
        is_earlier_runs = claim.get("program") == self.program and not any(file.name in word for word in sys.argv)
        if is_neighbours or (only_looks and is_earlier_runs):
            return own_file
        with suppress(OSError):
            if own_file.stat().st_ctime >= self.started_at - _CLOCK_SECONDS or not os.access(file, os.F_OK):
                return own_file
        if not only_looks and os.access(file, os.F_OK):
            self.inputs.append(str(file))
        return path

    def _claim(self, folder: Path, kind: str) -> None:
        marker = _marker(folder, kind)
        with suppress(OSError):  # Another trial has been quicker, or the file system has no hard links.
            if marker.exists() or any(next(folder.glob(pattern), None) for pattern in _FILES_BY_KIND[kind]):
                return
            folder.mkdir(parents=True, exist_ok=True)
            draft = marker.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_text(json.dumps({"name": self.name, "sweep": self.sweep, "program": self.program}))
                os.link(draft, marker)
            finally:
                draft.unlink(missing_ok=True)


@functools.cache
def program_owner() -> Owner:
    """Return the trial that has started this program."""
    return Owner(**connection.trial_info()["owner"])


def redirect_checkpoints(callback_class: Any, owner: Owner) -> None:
    """Make each `ModelCheckpoint` write in a folder of the trial's, and the script read its own checkpoints."""

    def own_folder(trainer: Any, folder: Any) -> str:
        return owner.folder_in(os.fspath(folder), "checkpoints", may_claim=trainer.is_global_zero)

    _compat.wrap_checkpoint_folder(callback_class, own_folder)
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")  # It holds the claim.
    _redirect_reading(owner)


def redirect_checkpoint_io(io_class: Any, owner: Owner) -> None:
    """Make `trainer.save_checkpoint` write in a folder of the trial's, and `ckpt_path` find the file there."""
    original_save = io_class.save_checkpoint
    original_load = io_class.load_checkpoint

    @functools.wraps(original_save)
    def save_checkpoint(plugin: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        own_path = owner.file_to_write(path)
        if Path(own_path) != Path(path):
            print(f"[sweep] {path} is saved as {own_path}, since other runs use its folder.", file=sys.stderr)
        original_save(plugin, checkpoint, own_path, *args, **kwargs)

    @functools.wraps(original_load)
    def load_checkpoint(plugin: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original_load(plugin, owner.file_to_read(path), *args, **kwargs)

    io_class.save_checkpoint = save_checkpoint
    io_class.load_checkpoint = load_checkpoint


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
            return function(owner.file_to_read(path, only_looks=True), *args, **kwargs)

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


def _claim_on(folder: Path, kind: str) -> dict[str, Any]:
    """Return the `name`, `sweep` and `program` of the trial that has claimed the folder, if one has."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_marker(folder, kind).read_text(encoding="utf-8")))
    return {}


def _is_checkpoint(path: Any) -> bool:
    return isinstance(path, (str, Path)) and str(path).endswith(_CHECKPOINT_SUFFIX) and "://" not in str(path)
