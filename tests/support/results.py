"""Fetches a trial's weights as `sweep best --checkpoint` does, and checks that a user's files are left alone."""

import io
import zipfile
import zlib
from pathlib import Path

import torch

from isosweep.checkpoints.folder_archive import is_folder_archive

USERS_FILES = {
    "checkpoints/best.ckpt": "three weeks of training",
    "checkpoints/last.ckpt": "and a day more",
    "logs/lightning_logs/version_0/metrics.csv": "the curves of that run",
}


def load_weights(file):
    """Return the Lightning checkpoint in a fetched file, which is a recipe's or a program's."""
    if is_folder_archive(file):
        with zipfile.ZipFile(file) as folder:
            file = io.BytesIO(folder.read("best.ckpt"))
    return torch.load(file, weights_only=True)


def files_outside_trials(project):
    """Return each file's checksum, except in a folder that is named after a trial, or that one has made and claimed."""
    users_folders = {Path(), *(Path(name).parent for name in USERS_FILES)}
    claimed = {marker.parent.relative_to(project) for marker in project.rglob(".isosweep-*")} - users_folders
    names = [file.relative_to(project) for file in project.rglob("*") if file.is_file()]
    return {
        str(name): zlib.crc32((project / name).read_bytes())
        for name in names
        if name.parent not in claimed and not any(part.startswith(("trial-", "__pycache__")) for part in name.parts)
    }
