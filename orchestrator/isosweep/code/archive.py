"""Defines the archive of a sweep's code: a zip file with a manifest, whose bytes depend only on what is in it."""

import io
import json
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from isosweep.errors import SweepError
from isosweep.protocol.records import MAX_ARCHIVE_BYTES

VERSION = 1
MANIFEST_FILE = ".isosweep-code.json"


def is_inside(name: str) -> bool:
    """Return whether a path stays inside whichever folder it is joined to."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _require_inside(name: str) -> str:
    if not is_inside(name):
        raise ValueError(f"{name!r} leads out of its folder")
    return name


_InnerPath = Annotated[str, AfterValidator(_require_inside)]


class Manifest(BaseModel):
    """Says how to run the code in an archive, and what that needs of a machine."""

    version: int = VERSION
    is_project: bool = True
    """Whether trials run in the unpacked folder. If it holds only a function, they run in the agent's own."""
    commit: str | None = None
    import_dirs: list[_InnerPath] = []
    """The folders to put on the import path, such as `src`."""
    not_shipped: list[_InnerPath] = []
    """The paths that the launcher's folder had but did not ship. An agent links those that its own folder has."""
    packages: list[str] = []
    """The top-level names that every trial imports from its environment."""
    optional_packages: list[str] = []
    """The top-level names that trials import only in a function or a branch."""
    python_version: str | None = None
    """The version, such as 3.11, that a pickled function needs."""


def pack(manifest: Manifest, files: Mapping[str, Path | bytes]) -> bytes:
    """Return the archive of those files, which are given by name as a path or as their contents."""
    stream = io.BytesIO()
    members = {**files, MANIFEST_FILE: manifest.model_dump_json().encode()}
    with zipfile.ZipFile(stream, "w") as archive:
        for name, source in sorted(members.items()):
            is_executable = isinstance(source, Path) and source.stat().st_mode & stat.S_IXUSR
            member = zipfile.ZipInfo(name)  # It has a fixed date.
            member.external_attr = (0o755 if is_executable else 0o644) << 16
            content = source.read_bytes() if isinstance(source, Path) else source
            archive.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return stream.getvalue()


def unpack(content: bytes, folder: Path) -> None:
    """Write an archive's files into an empty folder, as plain files. Raises `SweepError` for any unsound archive."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
                raise ValueError("it is too large")
            for member in members:
                _require_inside(member.filename)
            _parse_manifest(archive.read(MANIFEST_FILE))
            for member in members:
                file = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & stat.S_IXUSR:
                    file.chmod(0o755)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise SweepError(f"its shipped code cannot be unpacked ({error}). Launch the sweep again.") from None


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest of an archive that has been unpacked in that folder."""
    return _parse_manifest((folder / MANIFEST_FILE).read_bytes())


def _parse_manifest(text: bytes) -> Manifest:
    if json.loads(text)["version"] > VERSION:
        raise SweepError("its code was shipped by a newer isosweep. Upgrade this agent.")
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
