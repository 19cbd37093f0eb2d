"""Writes and reads a checkpoint file in Lightning's format that holds nothing which runs code when it is loaded."""

from pathlib import Path
from typing import Any

from isobatch.attributes import checkpoint_file

VERSION = 2
SECTION = checkpoint_file.SECTION
"""The key under which a checkpoint holds what `ExactResume` adds to Lightning's."""

_REBUILT_SECTIONS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "lr_schedulers")
"""The sections that a resumed run makes again. An entry in them that cannot be stored, as a function, is left out."""


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Write the checkpoint whole or not at all.

    Raises `OSError` if the disk refuses it, and `UsageError` if it holds an object of the user's own class.
    """
    checkpoint_file.write(checkpoint, path, VERSION, _REBUILT_SECTIONS)


def read(path: Path) -> dict[str, Any]:
    """Return the checkpoint, with its tensors on the host. Raises `UsageError` if a newer version wrote it."""
    return checkpoint_file.read(path, VERSION)
