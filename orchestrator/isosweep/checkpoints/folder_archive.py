"""Writes and reads the zip file in which a program's SWEEP_CHECKPOINT_DIR is stored."""

import json
import os
import stat
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isosweep.errors import SweepError

VERSION = 2
MANIFEST = ".isosweep.json"
_FILES_NAMED = 5


@dataclass(frozen=True)
class Entry:
    """Describes one file or symbolic link of the folder."""

    size: int
    modified: int
    """When the file was last changed, in nanoseconds since 1970."""
    target: str | None = None
    """What a link leads to. It is relative if that lies inside the folder."""


def write(zip_path: Path, folder: Path, entries: Mapping[str, Entry], fields: Mapping[str, Any]) -> None:
    """Pack those entries of the folder, with a manifest that has `fields`. A link is stored as `unzip` expects it."""
    modified = {name: entry.modified for name, entry in entries.items() if entry.target is None}
    links = {name: entry.target for name, entry in entries.items() if entry.target is not None}
    with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as zip_file:
        for name in modified:
            zip_file.write(folder / name, name)
        for name, target in links.items():
            link = zipfile.ZipInfo(name)
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            zip_file.writestr(link, target)
        zip_file.writestr(MANIFEST, json.dumps({"version": VERSION, "modified": modified, "links": links, **fields}))


def extract(zip_path: Path, folder: Path) -> dict[str, Any]:
    """Unpack into an empty folder, and return the manifest. Raises `SweepError` if a newer version wrote it."""
    with zipfile.ZipFile(zip_path) as zip_file:
        manifest: dict[str, Any] = json.loads(zip_file.read(MANIFEST))
        if manifest["version"] > VERSION:
            raise SweepError("The trial's folder was saved by a newer isosweep. Upgrade this one.")
        for name, modified in manifest["modified"].items():
            os.utime(zip_file.extract(name, folder), ns=(modified, modified))
        # Every entry is written before any link is made, so that none can be written through a link.
        links = {Path(zip_file.extract(name, folder)): target for name, target in manifest.get("links", {}).items()}
    for link, target in links.items():
        link.unlink()
        link.symlink_to(target)
    return manifest


def checksums(zip_path: Path) -> dict[str, tuple[int, int]]:
    """Return a value that is equal for two zip files with the same files, whenever they were written."""
    with zipfile.ZipFile(zip_path) as zip_file:
        return {item.filename: (item.file_size, item.CRC) for item in zip_file.infolist() if item.filename != MANIFEST}


def is_folder_archive(path: Path) -> bool:
    """Return whether a checkpoint's file is a program's folder. A recipe's is a zip file too, which torch wrote."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as zip_file:
        return MANIFEST in zip_file.namelist()
    return False


def describe_result(zip_path: Path) -> str:
    """Return sentences that say which weights a complete trial's folder holds, as far as that is known."""
    with zipfile.ZipFile(zip_path) as zip_file:
        manifest = json.loads(zip_file.read(MANIFEST))
    weights = manifest.get("weights")
    if weights is None:
        names = sorted(manifest["modified"])
        listed = ", ".join(names[:_FILES_NAMED]) + (" and others" if len(names) > _FILES_NAMED else "")
        return (
            f"It holds what the program left in SWEEP_CHECKPOINT_DIR as it ended: {listed}. "
            "Whether those gave the trial's value is not known."
        )
    which = "the weights" if weights["update"] is None else f"the weights of update {weights['update']}"
    if weights["gave_value"]:
        return f"Its {weights['name']} has {which}, which gave the trial's value."
    return (
        f"Its {weights['name']} has {which}. Whether they gave the trial's value is not known, since that was not "
        "logged at a validation or a test."
    )
