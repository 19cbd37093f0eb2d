"""Gives a `ModelCheckpoint` a folder of the trial's own, and keeps track of its best files from one attempt on.

Lightning stores their absolute paths, and forgets their scores when the callback's folder has changed.
"""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isosweep.script import connection, lightning_folders, own_folders

_PATH_KEYS = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")


def patch(module: Any) -> None:
    """Redirect its files, and make a state that another machine wrote point at this SWEEP_CHECKPOINT_DIR."""
    lightning_folders.redirect_checkpoints(module.ModelCheckpoint, own_folders.program_owner())
    original_load_state_dict = module.ModelCheckpoint.load_state_dict

    @functools.wraps(original_load_state_dict)
    def load_state_dict(callback: Any, state_dict: dict[str, Any]) -> None:
        original_load_state_dict(callback, _with_paths_moved(state_dict, relocate))

    module.ModelCheckpoint.load_state_dict = load_state_dict


def relocate(text: str) -> str:
    """Return a path in any attempt's SWEEP_CHECKPOINT_DIR as the same path in this one's. Other texts stay."""
    if not text.startswith("/"):
        return text
    any_attempts_dir = rf"^.*{connection.trial_info()['run_id']}[^/]*/folder(?=/|$)"
    return re.sub(any_attempts_dir, lambda _: str(_checkpoint_dir()), text)


def keep_best_files(callback: Any, store: Path) -> None:
    """Copy the callback's best files into `store`, unless they are in SWEEP_CHECKPOINT_DIR already."""
    if not _is_local(callback.dirpath) or Path(callback.dirpath).is_relative_to(_checkpoint_dir()):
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


def restore_best_files(callback: Any, store: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Put the files in `store` into the callback's own folder, and return its saved state with their new paths."""
    if not _is_local(callback.dirpath) or not _is_local(state.get("dirpath")):
        return state
    if connection.is_rank_zero() and store.is_dir():
        shutil.copytree(store, callback.dirpath, dirs_exist_ok=True)
    old_folder = state["dirpath"]

    def move(path: str) -> str:
        return callback.dirpath + path.removeprefix(old_folder) if path.startswith(old_folder) else path

    return _with_paths_moved(state, move)


def _checkpoint_dir() -> Path:
    return Path(connection.trial_info()["trainer_folder"]).parent.resolve()


def _is_local(dirpath: Any) -> bool:
    return isinstance(dirpath, str) and "://" not in dirpath


def _with_paths_moved(state: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """Return a copy of a `ModelCheckpoint`'s state, with `move` applied to each of its paths."""
    moved = dict(state)
    for key in _PATH_KEYS:
        if isinstance(state.get(key), str):
            moved[key] = move(state[key])
    if "best_k_models" in state:
        moved["best_k_models"] = {move(str(path)): score for path, score in state["best_k_models"].items()}
    return moved
