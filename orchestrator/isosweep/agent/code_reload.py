"""Noticing that code which this agent or its fork server has imported has since changed on disk."""

import os
import site
import threading
from collections.abc import Iterable
from pathlib import Path

import isobatch
import isosweep
from isosweep.agent import processes
from isosweep.trial.messages import TaskResult

_Stamps = dict[str, tuple[int, int] | None]


class PreloadedCode:
    """Make it before the fork server starts, and call `note_libraries` once that has started."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own = _stamps(_source_files(isosweep.__file__))
        self._libraries = _before_import()

    def note_libraries(self) -> None:
        found = processes.call("isosweep.trial.inventory:loaded_files", None)
        if isinstance(found, TaskResult):
            self._libraries = _stamps(found.fields["files"]) | self._libraries

    def is_agent_outdated(self) -> bool:
        """Return whether isosweep itself has changed, which only a new agent process can load."""
        return _stamps(self._own) != self._own

    def refresh_libraries(self) -> bool:
        """Replace the fork server if anything that it has imported has changed, and return whether it had."""
        with self._lock:
            if _stamps(self._libraries) == self._libraries:
                return False
            self._libraries = _before_import()
            processes.retire_fork_server()
            self.note_libraries()
            return True


def _before_import() -> _Stamps:
    """The trainer may be edited while the fork server imports it. Installing any package changes the date of a site."""
    return _stamps([*_source_files(isobatch.__file__), *site.getsitepackages(), site.getusersitepackages()])


def _source_files(package_file: str) -> list[str]:
    return [str(file) for file in Path(package_file).parent.rglob("*.py")]


def _stamps(files: Iterable[str]) -> _Stamps:
    """Return each file's date and size, or None if it is gone."""
    stamps: _Stamps = {}
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116, as pathlib would double the time for thousands of files
        except OSError:
            stamps[file] = None
        else:
            stamps[file] = (status.st_mtime_ns, status.st_size)
    return stamps
