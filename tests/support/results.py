"""Fetches a trial's weights as `sweep best --checkpoint` does, and checks that a user's files are left alone."""

import io
import zipfile

import torch

from isosweep.trial.folder_archive import is_folder_archive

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


def files_outside_trials(folder):
    """Return what each file holds, apart from those in the folders that are named after a trial."""
    files = [file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    names = {file: file.relative_to(folder) for file in files}
    return {
        str(name): file.read_bytes()
        for file, name in names.items()
        if not any(part.startswith("trial-") for part in name.parts[:-1])
    }
