"""Decides which folders and files are a trial's own, so that it replaces no other run's.

A folder that holds no such files yet is claimed by the first trial to come, with a hidden file. So a script that names
a new folder for each run finds its files where it expects them. Any other trial gets a subfolder. Weights that a script
saves for itself are claimed in the same way, file by file.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep.script import connection
from isosweep.script.own_files import real_files
from isosweep.script.own_files.claims import FileClaims, claim_folder, folder_holder
from isosweep.script.own_files.model_folders import ModelFolders
from isosweep.script.own_files.searches import is_named_by_user
from isosweep.script.own_files.weights_files import (
    Content,
    file_holds_weights,
    is_checkpoint,
    is_named_as_weights,
    may_be_weights,
)

_CLOCK_SECONDS = 0.02
"""How far a file's time may lag the clock."""


@dataclass(eq=False)
class Owner:
    """Identifies a trial since it last started from its beginning."""

    name: str
    """The name of the trial's subfolders."""
    sweep: str | None
    """The name of the trial's sweep, or None outside a sweep."""
    program: str
    private_folder: str
    """A folder that is the trial's own without any claim."""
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
        """Others' checkpoints that the trial has read. A `ModelCheckpoint` that uses their names does not hide them."""
        self._saved_models: dict[str, Content] = {}
        """The paths, of any name, at which this process has saved a model."""
        self._told_folders: set[str] = set()
        """The folders of which the log has said that they hide files."""
        self._real_private_folder = real_files.resolve(self.private_folder) + b"/"
        self._claimant = {"name": self.name, "sweep": self.sweep, "program": self.program}
        self.file_claims = FileClaims(Path(self.claims_folder), self._claimant)
        self.model_folders = ModelFolders(self.name, Path(self.private_folder, "model-folders"))

    def folder_in(self, path: str, kind: str, may_claim: bool) -> str:
        """Return the path if the trial may write files of that kind there, and else its subfolder."""
        is_remote = "://" in path
        if self.is_private(path):
            return path
        if not is_remote and may_claim:
            claim_folder(Path(path), kind, self._claimant)
        is_own = not is_remote and folder_holder(Path(path), kind).get("name") == self.name
        return path if is_own else f"{path.rstrip('/')}/{self.name}"

    def file_to_write(self, path: Any) -> Any:
        """Return where a checkpoint goes that Lightning saves at this path."""
        if not is_checkpoint(path):
            return path
        folder = str(Path(path).parent)
        return path if self.folder_in(folder, "checkpoints", may_claim=True) == folder else self._divert(path)

    def file_to_replace(self, path: Any) -> Any:
        """Return where weights go that the script itself writes at this path. They replace only the trial's own."""
        path = self.model_folders.file_to_write(path)
        if not self._is_shared_weights(path):
            return path
        file = _absolute(path)
        if self._is_others(path) or self._is_diverted(path):
            return self._divert(path)
        # Anything else that is written only once may be a download, or prepared for all trials.
        is_result_of_training = self._saved_models.get(file) is Content.TRAINED_MODEL or real_files.has_content(file)
        if is_result_of_training and not self.file_claims.take(file):
            return self._divert(path)
        self._made.add(file)
        return path

    @contextmanager
    def saving(self, path: Any, content: Content) -> Iterator[Any]:
        """Give the `file_to_replace` for a block that writes all of it. A model needs no name such as "best"."""
        if content is not Content.OTHER and isinstance(path, (str, os.PathLike)):
            self._saved_models[_absolute(path)] = content
        target = self.file_to_replace(path)
        yield target
        if self._is_shared_weights(target):
            self.file_claims.finish(_absolute(target))

    def content_of(self, path: Any) -> Content:
        """Return what the trial has saved at this path, and so what a copy of the file holds."""
        if not isinstance(path, (str, os.PathLike)):
            return Content.OTHER
        file = _absolute(path)
        if file in self._saved_models or not may_be_weights(file):
            return self._saved_models.get(file, Content.OTHER)
        is_in_subfolder = Path(file).parent.name == self.name or real_files.exists(self._own_file(file))
        return Content.TRAINED_MODEL if is_in_subfolder or self.file_claims.is_own(file) else Content.OTHER

    @contextmanager
    def changing_time_of(self, path: Any) -> Iterator[Any]:
        """Give the `file_seen_at` this path for a block that changes its time, and keep the trial's claim on it."""
        is_claimed = self._is_weights(path) and self.file_claims.is_own(_absolute(path))
        yield self.file_seen_at(path)
        if is_claimed:
            self.file_claims.finish(_absolute(path))

    def link_to_make(self, path: Any) -> Any:
        """Return where a symbolic link goes that the script makes at this path."""
        return self._divert(path) if self._is_diverted(path) else path

    def give_up(self, path: Any) -> bool:
        """Note that the script deletes or moves this path. Return True if the file is another's, and so must stay."""
        if not self._is_shared_weights(path) or real_files.exists(self._own_file(path)):
            return False
        file = _absolute(path)
        if real_files.is_link(file):
            return self._is_diverted(path)
        is_others = self._is_others(path)
        self._made.discard(file)
        self.file_claims.release(file)
        if is_others:
            self._diverted.add(file)
        return is_others

    def file_seen_at(self, path: Any, only_looks: bool = False) -> Any:
        """Return the weights that a script means by this path. Those are the trial's own, if it has any there.

        They are never those that another trial of the program has saved, unless that is of an earlier sweep and the
        user has named them. What Lightning has saved in an earlier sweep is hidden only from a script that
        `only_looks` whether there is a checkpoint to resume from.
        """
        in_model_folder = self.model_folders.seen_at(path, only_looks)
        if in_model_folder is not path or not self._is_weights(path):
            return in_model_folder
        file, own_file = _absolute(path), self._own_file(path)
        return own_file if file in self._diverted or self._means_own_file(file, own_file, only_looks) else path

    def file_to_read(self, path: Any, only_looks: bool = False) -> Any:
        """Return the `file_seen_at` this path, and let the path go on meaning that file."""
        seen = self.file_seen_at(path, only_looks)
        if seen is not path:
            self._diverted.add(_absolute(path))
        elif not only_looks and is_checkpoint(path) and real_files.exists(path):
            self._inputs.add(_absolute(path))
        return seen

    def gets_others_file(self, path: Any) -> bool:
        """Return whether the path leads the trial to a file that it has not made, in a folder that others use too."""
        return self.file_seen_at(path) is path and not self._lies_in_own_folder(path) and self._is_others(path)

    def may_hide_files_in(self, folder: str) -> bool:
        """Return False if each path in the folder is sure to mean the file that is there."""
        place = Path(_absolute(folder))
        return (
            self.file_claims.has_any_in(str(place))
            or bool(folder_holder(place))
            or real_files.exists(place / self.name)
            or self.model_folders.own_path(folder) is not None
            or any(Path(file).parent == place for file in list(self._diverted))
        )

    def is_private(self, folder: Any) -> bool:
        """Return whether the folder is, or lies in, one that no other trial uses."""
        is_in_private_folder = (real_files.resolve(folder) + b"/").startswith(self._real_private_folder)
        return is_in_private_folder or self.name in Path(folder).parts

    def is_of_earlier_attempt(self, file: str) -> bool:
        """Return whether a file was there before this attempt started."""
        status = real_files.status(file)
        return status is not None and status.st_ctime < self.started_at - _CLOCK_SECONDS

    def _is_weights(self, path: Any) -> bool:
        """Return whether the path's name says so, or some trial has saved a model there."""
        if not may_be_weights(path):
            return False
        file = _absolute(path)
        if is_named_as_weights(file) or file in self._saved_models or file in self._diverted:
            return True
        folder, name = os.path.split(file)
        if real_files.exists(os.path.join(folder, self.name, name)):
            return True
        return self.file_claims.has_any_in(folder) and bool(self.file_claims.holder(file))

    def _is_shared_weights(self, path: Any) -> bool:
        """Return whether the script would write or delete weights, of any name, in a folder that others use too."""
        if not may_be_weights(path) or self._lies_in_own_folder(path):
            return False
        file = _absolute(path)
        return self._is_weights(file) or (self.is_of_earlier_attempt(file) and file_holds_weights(file))

    def _is_diverted(self, path: Any) -> bool:
        return self.file_to_read(path, only_looks=True) is not path

    def _means_own_file(self, file: str, own_file: Path, only_looks: bool) -> bool:
        has_own_file = real_files.exists(own_file)
        if has_own_file and not is_checkpoint(file):
            return True
        file_claim = self.file_claims.holder(file)
        claim = file_claim or (folder_holder(Path(file).parent) if is_checkpoint(file) else {})
        if claim.get("name") == self.name or file in self._inputs:
            return False
        if self.sweep is not None and claim.get("sweep") == self.sweep:
            self._tell_of_hidden(file, "another trial's", "If all trials need it, copy it to a new name")
            return True
        if (only_looks or file_claim) and claim.get("program") == self.program and not is_named_by_user(file):
            self._tell_of_hidden(file, "an earlier sweep's", "To start from it, name it in an argument")
            return True
        # A resumed script reads its inputs again, and by then the trial may have a checkpoint of the same name.
        return has_own_file and not (self.is_of_earlier_attempt(str(own_file)) and real_files.exists(file))

    def _tell_of_hidden(self, file: str, whose: str, remedy: str) -> None:
        folder = os.path.dirname(file)
        if folder not in self._told_folders and real_files.exists(file):
            self._told_folders.add(folder)
            _say(f"{file} is {whose}, so it is hidden, as are others like it. {remedy}.")

    def _is_others(self, path: Any) -> bool:
        """Return whether there is a file that this trial has not made. An empty one is a new temporary file."""
        file = _absolute(path)
        return real_files.has_content(file) and file not in self._made and not self.file_claims.is_own(file)

    def _lies_in_own_folder(self, path: Any) -> bool:
        folder = Path(path).parent
        is_claimed = is_checkpoint(path) and folder_holder(folder).get("name") == self.name
        return is_claimed or self.is_private(folder)

    def _own_file(self, path: Any) -> Path:
        return Path(path).parent / self.name / Path(path).name

    def _divert(self, path: Any) -> Path:
        """Let the path mean the file in the trial's subfolder from now on, and return that."""
        own_file = self._own_file(path)
        if not own_file.parent.is_dir():
            _say(f"{path} is saved as {own_file.absolute()}, since other runs use its folder.")
        own_file.parent.mkdir(parents=True, exist_ok=True)
        self._diverted.add(_absolute(path))
        return own_file


@functools.cache
def program_owner() -> Owner:
    """Return the trial that has started this program."""
    return Owner(**connection.trial_info()["owner"])


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(path)  # `resolve` would follow a link, which the script may be about to delete.


def _say(message: str) -> None:
    print(f"[sweep] {message}", file=sys.stderr)
