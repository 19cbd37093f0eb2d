"""Carries the best files of a program's `ModelCheckpoint` callbacks from one attempt to the next."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

import isobatch
from isosweep.script import connection
from isosweep.script.checkpoint_dir import checkpoint_dir
from isosweep.script.patches.lightning import with_paths_moved
from isosweep.script.remote_session import FitSession


class BestFiles(Callback):
    """Copies the files beside the trial's checkpoint, and puts them back before `resume` loads their paths."""

    def __init__(self, session: FitSession, resume: isobatch.ExactResume) -> None:
        self._session = session
        self._resume = resume

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        states = self._resume.saved_callback_states
        for callback, store in self._stores(trainer):
            if callback.state_key in states:
                states[callback.state_key] = _restore(callback, store, states[callback.state_key])

    def keep(self, trainer: Any) -> None:
        """Copy the best files as they are now. A failure only warns."""
        try:
            for callback, store in self._stores(trainer):
                _keep(callback, store)
        except OSError as error:
            connection.warn(f"Warning: a resumed trial may not find ModelCheckpoint's best file. {error}")

    def _stores(self, trainer: Any) -> list[tuple[ModelCheckpoint, Path]]:
        """Return each `ModelCheckpoint`, with the folder that holds the copies of its files."""
        callbacks = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
        folder, number = self._session.folder, self._session.number
        return [(callback, folder / f"best{number}-{index}") for index, callback in enumerate(callbacks)]


def _keep(callback: Any, store: Path) -> None:
    """Copy the callback's best files into `store`, unless they are in SWEEP_CHECKPOINT_DIR already."""
    if not _is_local(callback.dirpath) or Path(callback.dirpath).is_relative_to(checkpoint_dir()):
        return
    paths = list(callback.best_k_models)
    if callback.monitor is None and callback.every_n_epochs != 1:  # Its latest file counts as best, and may stay so.
        paths = [callback.best_model_path]
    best_files = [Path(path) for path in paths if Path(path).is_relative_to(callback.dirpath)]
    copies = {store / file.relative_to(callback.dirpath): file for file in best_files}
    for copy, file in copies.items():
        if file.is_file() and (not copy.exists() or copy.stat().st_mtime_ns != file.stat().st_mtime_ns):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy)
    for stale in [file for file in store.rglob("*") if file.is_file() and file not in copies]:
        stale.unlink()


def _restore(callback: Any, store: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Put the files in `store` into the callback's own folder, and return its saved state with their new paths."""
    if not _is_local(callback.dirpath) or not _is_local(state.get("dirpath")):
        return state
    if connection.is_rank_zero() and store.is_dir():
        shutil.copytree(store, callback.dirpath, dirs_exist_ok=True)
    old_folder = state["dirpath"]

    def move(path: str) -> str:
        return callback.dirpath + path.removeprefix(old_folder) if path.startswith(old_folder) else path

    return with_paths_moved(state, move)


def _is_local(dirpath: Any) -> bool:
    return isinstance(dirpath, str) and "://" not in dirpath
