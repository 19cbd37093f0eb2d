"""Keeps the archives of shipped code in the state folder, each under its SHA-256, and names their unpacked copies."""

import hashlib
from pathlib import Path

from isosweep.checkpoint_store import writing_in
from isosweep.errors import InputError
from isosweep.files import atomic_write


class CodeStore:
    """Holds archives in `code/`. Agents that use the same state folder unpack them in `projects/`."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir

    def path(self, digest: str) -> Path:
        """Return where that archive belongs, whether or not it exists."""
        return self._state_dir / "code" / f"{digest}.zip"

    def put(self, digest: str, content: bytes) -> None:
        """Store an archive. Raises `InputError` if it does not have that digest."""
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError("The code was damaged on its way: its checksum differs. Launch again.")
        path = self.path(digest)
        with writing_in(self._state_dir):
            path.parent.mkdir(exist_ok=True)
            with atomic_write(path) as file:
                file.write(content)

    def copy_dir(self, digest: str, key: str) -> Path:
        """Return the folder for one of the archive's copies."""
        return self._state_dir / "projects" / f"{digest[:12]}-{key}"

    def copy_dirs(self, digest: str) -> list[Path]:
        """Return the folders of all of the archive's copies."""
        pattern = self.copy_dir(digest, "*")
        return sorted(pattern.parent.glob(pattern.name))
