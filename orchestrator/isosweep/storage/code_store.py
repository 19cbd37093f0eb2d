"""Keeps the archives of shipped code in the state folder, each under its SHA-256, and names their unpacked copies."""

import hashlib
from pathlib import Path

from isosweep.checkpoints.store import writing_in
from isosweep.errors import InputError
from isosweep.files import atomic_write


class CodeStore:
    """Holds archives in `code/`. Agents that use the same state folder unpack them in `projects/`."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._copies = state_dir / "projects"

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

    def copy_dir(self, sweep_key: str, digest: str, start_key: str) -> Path:
        """Return the folder for a sweep's copy of an archive. `start_key` stands for the agent's own folder."""
        return self._copies / f"{sweep_key}-{digest[:12]}-{start_key}"

    def copy_dirs(self, sweep_key: str) -> list[Path]:
        """Return the folders of all of a sweep's own copies."""
        return sorted(self._copies.glob(f"{sweep_key}-*"))

    def shared_copy_dirs(self, digest: str) -> list[Path]:
        """Return the copies that are named after an archive alone, and so belong to all sweeps that have it."""
        return sorted(self._copies.glob(f"{digest[:12]}-*"))
