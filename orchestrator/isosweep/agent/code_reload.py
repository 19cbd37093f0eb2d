"""Notices that code which this agent or its fork server has imported has since changed on disk."""

import os
import site
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import isobatch
import isosweep
from isosweep.agent import processes
from isosweep.trial.messages import TaskResult

_FileVersions = dict[str, tuple[int, int] | None]
"""Each file's modification time and size, by its path. A file that does not exist has None."""
_INSTALLED_FILES_SECONDS = 10
"""How often the thousands of files in site-packages are looked at. An install shows at once, in the folder's time."""


class PreloadedCode:
    """Remembers the versions of the files that the agent and its fork server have imported.

    Create it before the fork server starts, and call `note_libraries` once that has started.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._agent_files = _read_versions(_source_files(isosweep.__file__))
        self._library_files = _versions_before_import()
        self._installed_files: _FileVersions = {}
        self._installed_files_checked_at = time.monotonic()

    def note_libraries(self) -> None:
        """Ask the fork server which files it has imported, and watch those as well."""
        result = processes.call("isosweep.trial.inventory:loaded_files", None)
        if isinstance(result, TaskResult):
            files = set(result.fields["files"]) - self._library_files.keys()
            installed = {file for file in files if file.startswith(tuple(site.getsitepackages()))}
            self._installed_files = _read_versions(installed)
            self._library_files |= _read_versions(files - installed)

    def is_agent_outdated(self) -> bool:
        """Return whether isosweep itself has changed, which only a new agent process can load."""
        return _has_changed(self._agent_files)

    def refresh_libraries(self) -> bool:
        """Replace the fork server if anything that it has imported has changed, and return whether it had."""
        with self._lock:
            if not _has_changed(self._library_files) and not self._has_installed_file_changed():
                return False
            self._library_files = _versions_before_import()
            processes.retire_fork_server()
            self.note_libraries()
            return True

    def _has_installed_file_changed(self) -> bool:
        if time.monotonic() - self._installed_files_checked_at < _INSTALLED_FILES_SECONDS:
            return False
        self._installed_files_checked_at = time.monotonic()
        return _has_changed(self._installed_files)


def _versions_before_import() -> _FileVersions:
    """Return the versions that must be read before the fork server imports anything.

    They are those of isobatch, which may be edited while it is being imported, and of the site-packages folders, whose
    modification times change when any package is installed.
    """
    return _read_versions([*_source_files(isobatch.__file__), *site.getsitepackages(), site.getusersitepackages()])


def _source_files(package_file: str) -> list[str]:
    """Return the paths of all modules of the package whose `__init__.py` is given."""
    return [str(file) for file in Path(package_file).parent.rglob("*.py")]


def _has_changed(versions: _FileVersions) -> bool:
    return _read_versions(versions.keys()) != versions


def _read_versions(files: Iterable[str]) -> _FileVersions:
    versions: _FileVersions = {}
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116, as pathlib would double the time for thousands of files
        except OSError:
            versions[file] = None
        else:
            versions[file] = (status.st_mtime_ns, status.st_size)
    return versions
