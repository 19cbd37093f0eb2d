"""Decides which folders and files are a trial's own, so that it replaces no other run's.

A folder that holds no such files yet is claimed by the first trial to come, with a hidden file. So a script that names
a new folder for each run finds its files where it expects them. Any other trial gets a subfolder.
"""

from __future__ import annotations

import fnmatch
import functools
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep.script import connection

_CHECKPOINT_SUFFIX = ".ckpt"
_WEIGHTS_NAME = re.compile(r".*\.ckpt|.*(best|last|latest|final|model|weights|checkpoint|ckpt|epoch).*\.pth?(\.tar)?")
"""Any other file of torch's may be a cache of data, which must stay in step with the files beside it."""
_CLOCK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""
_FILES_BY_KIND = {"checkpoints": (f"*{_CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
"""What would be replaced in a folder of each kind."""


@dataclass(eq=False)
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

    def __post_init__(self) -> None:
        self._made: set[str] = set()
        """The files that this process has made in folders that are not the trial's."""
        self._diverted: set[str] = set()
        """The paths that have come to mean a file in the trial's subfolder."""
        self._inputs: set[str] = set()
        """The checkpoints of others that it has read. A `ModelCheckpoint` that uses their names does not hide them."""

    def folder_in(self, path: str, kind: str, may_claim: bool) -> str:
        """Return the path if the trial may write files of that kind there, and else its subfolder."""
        is_remote = "://" in path
        if self._is_private(Path(path)):
            return path
        if not is_remote and may_claim:
            self._claim(Path(path), kind)
        is_own = not is_remote and _claim_on(Path(path), kind).get("name") == self.name
        return path if is_own else f"{path.rstrip('/')}/{self.name}"

    def file_to_write(self, path: Any) -> Any:
        """Return where a checkpoint goes that Lightning saves at this path."""
        if not _is_checkpoint(path):
            return path
        folder = str(Path(path).parent)
        return path if self.folder_in(folder, "checkpoints", may_claim=True) == folder else self._divert(path)

    def file_to_replace(self, path: Any) -> Any:
        """Return where weights go that the script itself writes at this path. They replace only the trial's own."""
        if not _is_weights(path) or self._lies_in_own_folder(path):
            return path
        if self._is_others(path) or self.file_to_read(path, only_looks=True) is not path:
            return self._divert(path)
        self._made.add(_absolute(path))
        return path

    def give_up(self, path: Any) -> bool:
        """Note that the script deletes or moves this path. Return True if the file is another's, and so must stay."""
        if not _is_weights(path) or self._lies_in_own_folder(path) or os.access(self._own_file(path), os.F_OK):
            return False
        is_others = self._is_others(path) and not os.path.islink(path)  # noqa: PTH114 - `Path` is redirected.
        self._made.discard(_absolute(path))
        if is_others:
            self._diverted.add(_absolute(path))
        return is_others

    def file_to_read(self, path: Any, only_looks: bool = False) -> Any:
        """Return the weights that a script means by this path. Those are the trial's own, if it has any there.

        A checkpoint is never that of another trial of the sweep. A script that `only_looks` whether there is one to
        resume from does not find one of its earlier trials either, unless that is among its arguments.
        """
        if not _is_weights(path):
            return path
        file, own_file = _absolute(path), self._own_file(path)
        if file not in self._diverted and self._means_own_file(file, own_file, only_looks):
            self._diverted.add(file)
        if file in self._diverted:
            return own_file
        if not only_looks and _is_checkpoint(path) and os.access(file, os.F_OK):
            self._inputs.add(file)
        return path

    def files_matching(self, pattern: Any, find: Callable[[Any], Iterable[Any]]) -> list[Any] | None:
        """Return the weights that the trial sees for a pattern, which `find` expands. Another pattern gives None."""
        if not _is_weights(pattern):
            return None
        found = [*find(pattern), *find(str(self._own_file(pattern)))]
        seen = [self.file_to_read(file, only_looks=True) for file in found]
        return [file for file in dict.fromkeys(map(Path, seen)) if os.access(file, os.F_OK)]

    def is_of_earlier_attempt(self, file: str) -> bool:
        """Return whether a file in one of the trial's folders was there before this attempt started."""
        return os.access(file, os.F_OK) and Path(file).stat().st_ctime < self.started_at - _CLOCK_SECONDS

    def _means_own_file(self, file: str, own_file: Path, only_looks: bool) -> bool:
        has_own_file = os.access(own_file, os.F_OK)
        if not file.endswith(_CHECKPOINT_SUFFIX):
            return has_own_file
        folder, name = os.path.split(file)
        claim = _claim_on(Path(folder), "checkpoints")
        if claim.get("name") == self.name or file in self._inputs:
            return False
        is_neighbours = self.sweep is not None and claim.get("sweep") == self.sweep
        is_earlier_runs = claim.get("program") == self.program and not any(name in word for word in sys.argv)
        if is_neighbours:
            return True
        if only_looks and is_earlier_runs:
            if os.access(file, os.F_OK) and not has_own_file:
                _say(f"{file} is an earlier sweep's, so it is hidden. To start from it, name it in an argument.")
            return True
        # A resumed script reads its inputs again, and by then the trial may have a checkpoint of the same name.
        return has_own_file and not (self.is_of_earlier_attempt(str(own_file)) and os.access(file, os.F_OK))

    def _is_others(self, path: Any) -> bool:
        """Return whether there is a file that this process has not made. An empty one is a new temporary file."""
        file = _absolute(path)
        return os.access(file, os.F_OK) and file not in self._made and os.stat(file).st_size > 0  # noqa: PTH116

    def _lies_in_own_folder(self, path: Any) -> bool:
        folder = Path(path).parent
        is_claimed = _is_checkpoint(path) and _claim_on(folder, "checkpoints").get("name") == self.name
        return is_claimed or self._is_private(folder)

    def _is_private(self, folder: Path) -> bool:
        return self.name in folder.parts or folder.resolve().is_relative_to(Path(self.private_folder).resolve())

    def _own_file(self, path: Any) -> Path:
        return Path(path).parent / self.name / Path(path).name

    def _divert(self, path: Any) -> Path:
        """Let the path mean the file in the trial's subfolder from now on, and return that."""
        own_file = self._own_file(path)
        if not own_file.parent.is_dir():
            _say(f"{path} is saved as {own_file}, since other runs use its folder.")
        own_file.parent.mkdir(parents=True, exist_ok=True)
        self._diverted.add(_absolute(path))
        return own_file

    def _claim(self, folder: Path, kind: str) -> None:
        marker = _marker(folder, kind)
        with suppress(OSError):  # Another trial has been quicker, or the file system has no hard links.
            if marker.exists() or any(fnmatch.filter(_names_in(folder), each) for each in _FILES_BY_KIND[kind]):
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


def _absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 - `resolve` would follow a link, which the script may be about to delete.


def _say(message: str) -> None:
    print(f"[sweep] {message}", file=sys.stderr)


def _names_in(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir()] if folder.is_dir() else []


def _marker(folder: Path, kind: str) -> Path:
    return folder / f".isosweep-{kind}"


def _claim_on(folder: Path, kind: str) -> dict[str, Any]:
    """Return the `name`, `sweep` and `program` of the trial that has claimed the folder, if one has."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_marker(folder, kind).read_text(encoding="utf-8")))
    return {}


def _is_weights(path: Any) -> bool:
    """Return whether it is the path of a local file of weights. A hidden one, such as a finder's, is left alone."""
    if not isinstance(path, (str, Path)) or not str(path).endswith((_CHECKPOINT_SUFFIX, ".pt", ".pth", ".tar")):
        return False
    name = Path(path).name.lower()
    is_plain_file = "://" not in str(path) and not name.startswith(".") and not os.path.isdir(path)  # noqa: PTH112
    return is_plain_file and _WEIGHTS_NAME.fullmatch(name) is not None


def _is_checkpoint(path: Any) -> bool:
    return _is_weights(path) and str(path).endswith(_CHECKPOINT_SUFFIX)
