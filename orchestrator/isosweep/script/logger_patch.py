"""Gives Lightning's file loggers a folder of the trial's own, inside a program."""

from __future__ import annotations

from typing import Any

from isosweep.script import connection, own_folders


def patch(module: Any) -> None:
    """Patch the module that defines `CSVLogger`, or the one that defines `TensorBoardLogger`."""
    logger_class = module.CSVLogger if hasattr(module, "CSVLogger") else module.TensorBoardLogger
    own_folders.redirect_logs(logger_class, own_folders.Owner(**connection.trial_info()["owner"]))
