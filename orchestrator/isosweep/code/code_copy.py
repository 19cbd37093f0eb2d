"""Keeps the folders into which an agent unpacks shipped code.

A folder outlives its agent, because trials write their own files there. `sweep delete` removes those of its machine.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isosweep.code import archive
from isosweep.errors import SweepError
from isosweep.storage.code_store import CodeStore


@dataclass(frozen=True)
class CodeCopy:
    """Holds an archive that has been unpacked on this machine."""

    folder: Path
    manifest: archive.Manifest

    @property
    def working_dir(self) -> Path:
        """The folder in which trials run."""
        return self.folder if self.manifest.is_project else Path.cwd()

    @property
    def import_dirs(self) -> list[Path]:
        """The folders that go at the front of a trial's import path."""
        folders = [self.working_dir / name for name in self.manifest.import_dirs]
        return folders if self.manifest.is_project else [self.folder, *folders]

    def enter(self) -> None:
        """Make this process, and those that it starts, run and import the shipped code."""
        import_dirs = [str(folder) for folder in self.import_dirs]
        os.environ["SWEEP_CODE_DIR"] = str(self.folder)
        os.environ["PWD"] = str(self.working_dir)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*import_dirs, os.environ.get("PYTHONPATH")]))
        sys.path[:0] = import_dirs
        os.chdir(self.working_dir)

    def link_local_files(self, data_paths: Sequence[str]) -> None:
        """Let trials see the agent's own data and secrets, by linking them into the copy.

        Those are the paths that the launcher left out, `data_paths`, and the folders of data that the copy lacks.
        """
        if not self.manifest.is_project:
            return
        for name in (*self.manifest.not_shipped, *filter(archive.is_inside, data_paths)):
            self._link(Path(name))
        for path in Path().iterdir():
            if self._may_hold_data(path) and not os.path.lexists(self.folder / path):
                self._link(path)

    def _may_hold_data(self, path: Path) -> bool:
        """Return whether something in the agent's folder is a visible folder, with no code and not the copy itself."""
        if path.name.startswith((".", "__")) or not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
            return False
        return not (path / "__init__.py").exists() and not self.folder.resolve().is_relative_to(path.resolve())

    def _link(self, path: Path) -> None:
        source = path.absolute()
        link = self.folder / path
        if not path.parts or not source.exists() or not link.parent.resolve().is_relative_to(self.folder.resolve()):
            return
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Another agent of this machine has been quicker.
                link.symlink_to(source)
        elif source.is_dir() and link.is_dir() and not link.is_symlink():
            for child in path.iterdir():
                self._link(child)


def fetch_copy(state_dir: Path, sweep_key: str, digest: str, download: Callable[[], Iterable[bytes]]) -> CodeCopy:
    """Return the sweep's copy of that archive, which is downloaded and unpacked if need be.

    No two sweeps share a copy, since trials may cache their data in it. Nor do agents that were started in different
    folders, since each copy links to its agent's files. Raises `SweepError` if the archive is unsound.
    """
    start_key = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:8]
    folder = CodeStore(state_dir).copy_dir(sweep_key, digest, start_key)
    if not (folder / archive.MANIFEST_FILE).exists():
        content = b"".join(download())
        if hashlib.sha256(content).hexdigest() != digest:
            raise SweepError("its shipped code is damaged. Launch the sweep again.")
        folder.parent.mkdir(exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
        try:
            archive.unpack(content, unfinished)
            with suppress(OSError):  # Another agent of this machine has been quicker.
                unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return CodeCopy(folder, archive.read_manifest(folder))
