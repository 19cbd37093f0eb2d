"""Gives a trial a subfolder of each folder in which Hugging Face's libraries save, and leads the script's paths there.

A model is several files that belong together, and compiled code writes some of them. So the whole folder is the
trial's own, and not each file.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from isosweep.script.own_files import real_files
from isosweep.script.own_files.searches import is_named_by_user

CHECKPOINT_FOLDER = re.compile(r"checkpoint-(\d+)")
"""Matches the name of a folder in which a `Trainer` has saved a checkpoint."""


class ModelFolders:
    """Lists the shared folders in which a trial saves models. `record` passes them on to its later processes."""

    def __init__(self, trial_name: str, record: Path) -> None:
        self._trial_name = trial_name
        self._record = record
        lines = record.read_text().splitlines() if real_files.exists(record) else []
        self._folders: list[str] = list(dict.fromkeys(map(json.loads, lines)))

    def add(self, folder: Any) -> str:
        """Return the trial's own version of a folder, which the script's paths into that folder may then mean."""
        if self.own_path(folder) is None:
            self._folders.append(os.path.abspath(folder))
            with self._record.open("a") as record:
                print(json.dumps(self._folders[-1]), file=record)
        own_folder = self.own_path(folder)
        assert own_folder is not None
        for each in (folder, own_folder):
            os.makedirs(os.fsencode(each), exist_ok=True)
        return own_folder

    def own_path(self, path: Any) -> str | None:
        """Return the trial's version of a path in one of the folders, whether or not it exists, and else None."""
        if not self._folders or not isinstance(path, (str, os.PathLike)) or isinstance(os.fspath(path), bytes):
            return None
        absolute = os.path.abspath(path)
        if self._trial_name in absolute:
            return None
        for folder in self._folders:  # A folder keeps its place when one that holds it is added later.
            if absolute == folder or absolute.startswith(folder + os.sep):
                return os.path.join(folder, self._trial_name) + absolute[len(folder) :]
        return None

    def saved_folder(self, path: Any) -> str | None:
        """Return the folder of the trial's own that a path means or names, if there is one among these."""
        own = self.own_path(path)
        if own is None and self._folders and isinstance(path, (str, os.PathLike)):
            named = Path(os.path.abspath(os.fsdecode(path)))
            is_own = any(named.is_relative_to(Path(folder, self._trial_name)) for folder in self._folders)
            own = str(named) if is_own else None
        return own if own is not None and real_files.is_folder(own) and not real_files.is_link(own) else None

    def seen_at(self, path: Any, only_looks: bool) -> Any:
        """Return the trial's version of a path if it has one. Whatever `only_looks` sees no other checkpoint."""
        own_path = self.own_path(path)
        if own_path is None or os.path.abspath(path) in self._folders:
            return path
        is_checkpoint = only_looks and CHECKPOINT_FOLDER.fullmatch(os.path.basename(own_path))
        is_hidden = is_checkpoint and not is_named_by_user(os.path.abspath(path))
        return own_path if is_hidden or real_files.exists(own_path) else path

    def file_to_write(self, path: Any) -> Any:
        """Return the trial's version of a file if it has one, or if only the trial has the file's folder."""
        own_path = self.own_path(path)
        if own_path is None:
            return path
        has_shared_folder = real_files.exists(os.path.dirname(os.path.abspath(path)))
        return own_path if real_files.exists(own_path if has_shared_folder else os.path.dirname(own_path)) else path
