"""Decides which folders and files are a trial's own, so that it replaces no other run's.

A folder that holds no such files yet is claimed by the first trial to come, with a hidden file. So a script that names
a new folder for each run finds its files where it expects them. Any other trial gets a subfolder. Weights that a script
saves for itself are claimed in the same way, file by file.
"""

from __future__ import annotations

import fnmatch
import functools
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep.script import connection
from isosweep.script.file_claims import FileClaims
from isosweep.script.weights_files import CHECKPOINT_SUFFIX, is_checkpoint, is_named_as_weights, may_be_weights

_CLOCK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""
_FILES_BY_KIND = {"checkpoints": (f"*{CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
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
    claims_folder: str
    """Where `FileClaims` keeps its records."""
    started_at: float
    """When this attempt started, in seconds since 1970."""

    def __post_init__(self) -> None:
        self._made: set[str] = set()
        """The files that this process has made in folders that are not the trial's."""
        self._diverted: set[str] = set()
        """The paths that have come to mean a file in the trial's subfolder."""
        self._inputs: set[str] = set()
        """The checkpoints of others that it has read. A `ModelCheckpoint` that uses their names does not hide them."""
        self._saved_weights: set[str] = set()
        """The paths, of any name, at which this process has saved a model."""
        self._read_from_earlier_sweeps: set[str] = set()
        """The weights of the program's earlier sweeps that it has read, although no argument names them."""
        self._claimant = {"name": self.name, "sweep": self.sweep, "program": self.program}
        self._file_claims = FileClaims(Path(self.claims_folder), self._claimant)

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
        if not is_checkpoint(path):
            return path
        folder = str(Path(path).parent)
        return path if self.folder_in(folder, "checkpoints", may_claim=True) == folder else self._divert(path)

    def file_to_replace(self, path: Any) -> Any:
        """Return where weights go that the script itself writes at this path. They replace only the trial's own."""
        if not self._is_shared_weights(path):
            return path
        file = _absolute(path)
        if file in self._read_from_earlier_sweeps:
            raise FileExistsError(
                f"This trial has read {file}, which an earlier sweep saved, and now saves it again. So it seems to "
                "have resumed that sweep's run. Delete the file, or name it in an argument to start each trial from it."
            )
        if self._is_others(path) or self._is_diverted(path):
            return self._divert(path)
        # What is written only once, and is not known to be a model, may be a download that all trials need.
        is_result_of_training = file in self._saved_weights or _has_content(file)
        if is_result_of_training and not self._file_claims.take(file):
            return self._divert(path)
        self._made.add(file)
        return path

    @contextmanager
    def saving(self, path: Any, is_model: bool) -> Iterator[Any]:
        """Give the `file_to_replace` for a block that writes all of it. A model counts as weights under any name."""
        if is_model and isinstance(path, (str, os.PathLike)):
            self._saved_weights.add(_absolute(path))
        target = self.file_to_replace(path)
        yield target
        if self._is_shared_weights(target):
            self._file_claims.finish(_absolute(target))

    def has_saved_model_at(self, path: Any) -> bool:
        """Return whether this process has saved a model at this path, so that a copy of the file is a model too."""
        return isinstance(path, (str, os.PathLike)) and _absolute(path) in self._saved_weights

    def link_to_make(self, path: Any) -> Any:
        """Return where a symbolic link goes that the script makes at this path."""
        return self._divert(path) if self._is_diverted(path) else path

    def give_up(self, path: Any) -> bool:
        """Note that the script deletes or moves this path. Return True if the file is another's, and so must stay."""
        if not self._is_shared_weights(path) or os.path.lexists(self._own_file(path)):
            return False
        file = _absolute(path)
        if os.path.islink(file):  # noqa: PTH114 - `Path` is redirected.
            return self._is_diverted(path)
        is_others = self._is_others(path)
        self._made.discard(file)
        self._file_claims.release(file)
        if is_others:
            self._diverted.add(file)
        return is_others

    def file_to_read(self, path: Any, only_looks: bool = False) -> Any:
        """Return the weights that a script means by this path. Those are the trial's own, if it has any there.

        They are never those of another trial of the sweep. A script that `only_looks` whether there are any to resume
        from does not find those of its earlier sweeps either, unless they are among its arguments.
        """
        if not self._is_weights(path):
            return path
        file, own_file = _absolute(path), self._own_file(path)
        if file not in self._diverted and self._means_own_file(file, own_file, only_looks):
            self._diverted.add(file)
        if file in self._diverted:
            return own_file
        if not only_looks and self._is_earlier_sweeps(file, self._file_claims.holder(file)):
            self._read_from_earlier_sweeps.add(file)
        if not only_looks and is_checkpoint(path) and os.access(file, os.F_OK):
            self._inputs.add(file)
        return path

    def files_matching(self, pattern: Any, find: Callable[[Any], Iterable[Any]]) -> list[Any] | None:
        """Return the weights that the trial sees for a pattern, which `find` expands. Another pattern gives None."""
        if not may_be_weights(pattern):
            return None
        seen: dict[Path, Any] = {}
        for found in (*find(pattern), *find(str(self._own_file(pattern)))):
            file = self.file_to_read(found, only_looks=True)
            if os.path.lexists(file):
                seen.setdefault(Path(file), file)
        return list(seen.values())

    def is_of_earlier_attempt(self, file: str) -> bool:
        """Return whether a file in one of the trial's folders was there before this attempt started."""
        return os.access(file, os.F_OK) and Path(file).stat().st_ctime < self.started_at - _CLOCK_SECONDS

    def _is_weights(self, path: Any) -> bool:
        """Return whether the path's name says so, or some trial has saved a model there."""
        if not may_be_weights(path):
            return False
        file = _absolute(path)
        if is_named_as_weights(file) or file in self._saved_weights or file in self._diverted:
            return True
        return os.access(self._own_file(file), os.F_OK) or bool(self._file_claims.holder(file))

    def _is_shared_weights(self, path: Any) -> bool:
        return self._is_weights(path) and not self._lies_in_own_folder(path)

    def _is_diverted(self, path: Any) -> bool:
        return self.file_to_read(path, only_looks=True) is not path

    def _means_own_file(self, file: str, own_file: Path, only_looks: bool) -> bool:
        has_own_file = os.access(own_file, os.F_OK)
        if has_own_file and not is_checkpoint(file):
            return True
        claim = self._file_claims.holder(file)
        if not claim and is_checkpoint(file):
            claim = _claim_on(Path(file).parent, "checkpoints")
        if claim.get("name") == self.name or file in self._inputs or file in self._read_from_earlier_sweeps:
            return False
        hides_a_file = os.access(file, os.F_OK) and not has_own_file
        if self.sweep is not None and claim.get("sweep") == self.sweep:
            if hides_a_file and not only_looks:
                _say(f"{file} is another trial's, so it is hidden. If all trials need it, make it before the launch.")
            return True
        if only_looks and self._is_earlier_sweeps(file, claim):
            if hides_a_file:
                _say(f"{file} is an earlier sweep's, so it is hidden. To start from it, name it in an argument.")
            return True
        # A resumed script reads its inputs again, and by then the trial may have a checkpoint of the same name.
        return has_own_file and not (self.is_of_earlier_attempt(str(own_file)) and os.access(file, os.F_OK))

    def _is_earlier_sweeps(self, file: str, claim: dict[str, Any]) -> bool:
        """Return whether another run of this program holds the claim, on a file that no argument names."""
        is_named = any(Path(file).name in word for word in sys.argv)
        return claim.get("program") == self.program and claim["name"] != self.name and not is_named

    def _is_others(self, path: Any) -> bool:
        """Return whether there is a file that this trial has not made. An empty one is a new temporary file."""
        file = _absolute(path)
        return _has_content(file) and file not in self._made and not self._file_claims.is_own(file)

    def _lies_in_own_folder(self, path: Any) -> bool:
        folder = Path(path).parent
        is_claimed = is_checkpoint(path) and _claim_on(folder, "checkpoints").get("name") == self.name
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
                draft.write_text(json.dumps(self._claimant))
                os.link(draft, marker)
            finally:
                draft.unlink(missing_ok=True)


@functools.cache
def program_owner() -> Owner:
    """Return the trial that has started this program."""
    return Owner(**connection.trial_info()["owner"])


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(path)  # noqa: PTH100 - `resolve` would follow a link, which the script may be about to delete.


def _has_content(file: str) -> bool:
    return os.access(file, os.F_OK) and os.stat(file).st_size > 0  # noqa: PTH116 - `Path` is redirected.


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
