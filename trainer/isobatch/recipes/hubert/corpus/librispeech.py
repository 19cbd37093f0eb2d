"""Downloads and unpacks parts of LibriSpeech."""

import hashlib
import logging
import math
import shutil
import tarfile
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.request import urlopen

from filelock import FileLock

from isobatch.errors import UsageError
from isobatch.files import atomic_write
from isobatch.recipes.hubert.corpus.manifests import LIBRISPEECH_TRAINING
from isobatch.recipes.progress import with_progress

log = logging.getLogger("isobatch")

_BASE_URL = "https://www.openslr.org/resources/12"
_SHA256_BY_PART = {
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
}
_PARTS_BY_NAME = {part: (part,) for part in _SHA256_BY_PART} | {"train-960": LIBRISPEECH_TRAINING}
_TOP_FOLDER = "LibriSpeech"
"""The folder of each archive that holds the part's own folder."""
_BLOCK_BYTES = 2**20
_MAX_SILENT_SECONDS = 120


def download_librispeech(root: Path, names: Sequence[str]) -> None:
    """Fetch the named parts that `root` lacks. Each appears there whole or not at all."""
    parts: list[str] = []
    for name in names:
        if name not in _PARTS_BY_NAME:
            raise UsageError(f"LibriSpeech has no part {name!r}. Use one of: {', '.join(_PARTS_BY_NAME)}.")
        parts += _PARTS_BY_NAME[name]
    work_dir = root / ".download"
    for part in parts:
        if _has_part(root, part):
            continue
        log.info("Fetching LibriSpeech's %s into %s.", part, root)
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(work_dir / "lock"):
                if not _has_part(root, part):  # Another process may have fetched it while this one waited.
                    _fetch(part, work_dir, root)
        except (OSError, HTTPException, tarfile.TarError) as error:
            raise UsageError(
                f"Cannot fetch {part} ({error}). Try again, or put {part}.tar.gz "
                f"from https://www.openslr.org/12 in {work_dir}."
            ) from None


def _has_part(root: Path, part: str) -> bool:
    return (root / part).is_dir() or (root / _TOP_FOLDER / part).is_dir()


def _fetch(part: str, work_dir: Path, root: Path) -> None:
    """Unpack a part into `root`, from its archive in `work_dir`, which is downloaded unless it is there already."""
    archive = work_dir / f"{part}.tar.gz"
    if archive.exists():
        _check(archive, _SHA256_BY_PART[part])
    else:
        _download(archive, _SHA256_BY_PART[part])
    unpacked_dir = work_dir / _TOP_FOLDER
    shutil.rmtree(unpacked_dir, ignore_errors=True)  # A process that was killed leaves it behind.
    try:
        _unpack(archive, unpacked_dir)
        (unpacked_dir / part).rename(root / part)
    finally:
        shutil.rmtree(unpacked_dir, ignore_errors=True)
    archive.unlink()


def _check(archive: Path, sha256: str) -> None:
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise UsageError(f"{archive} does not have the SHA-256 of LibriSpeech's archive. Remove it, and try again.")


def _download(archive: Path, sha256: str) -> None:
    """Download the archive of that name. It is kept only if it has that SHA-256."""
    digest = hashlib.sha256()
    with urlopen(f"{_BASE_URL}/{archive.name}", timeout=_MAX_SILENT_SECONDS) as response, atomic_write(archive) as file:
        blocks = iter(lambda: response.read(_BLOCK_BYTES), b"")
        block_count = math.ceil((response.length or 0) / _BLOCK_BYTES)
        for block in with_progress(blocks, "Downloading", block_count):
            digest.update(block)
            file.write(block)
        if digest.hexdigest() != sha256:
            raise OSError("the download does not have the SHA-256 of LibriSpeech's archive")


def _unpack(archive: Path, folder: Path) -> None:
    """Write the contents of the archive's top folder into `folder`.

    Only plain files are written, with no links, owners or modes. tarfile's own filter for this needs Python 3.11.4.
    """
    log.info("Unpacking %s.", archive.name)
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            if member.isdir():
                continue
            path = PurePosixPath(member.name)
            is_inside = path.is_relative_to(_TOP_FOLDER) and ".." not in path.parts
            content = members.extractfile(member) if member.isfile() and is_inside else None
            if content is None:
                raise tarfile.TarError(f"{member.name!r} is not a plain file in the archive's {_TOP_FOLDER} folder")
            target = folder / path.relative_to(_TOP_FOLDER)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
