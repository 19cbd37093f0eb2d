"""Keeping track of a `ModelCheckpoint`'s best files from one attempt to the next.

Lightning stores their absolute paths, and forgets their scores when the callback's folder has changed.
"""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isosweep.script import connection

_PATH_KEYS = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")


def patch(module: Any) -> None:
    """Make a state that another machine wrote point at this attempt's SWEEP_CHECKPOINT_DIR."""
    theirs, facts = module.ModelCheckpoint.load_state_dict, connection.trial_info()
    any_attempts_folder = re.compile(rf"^.*{facts['run_id']}[^/]*/folder(?=/|$)")
    folder = str(Path(facts["trainer_folder"]).parent.resolve())

    @functools.wraps(theirs)
    def load_state_dict(callback: Any, state_dict: dict[str, Any]) -> None:
        theirs(callback, _with_paths(state_dict, lambda path: any_attempts_folder.sub(lambda _: folder, path)))

    module.ModelCheckpoint.load_state_dict = load_state_dict


def keep_best_files(callback: Any, store: Path) -> None:
    """Copy the callback's best files into `store`, unless they travel with SWEEP_CHECKPOINT_DIR as it is."""
    travelling = Path(connection.trial_info()["trainer_folder"]).parent.resolve()
    if callback.monitor is None or not _is_local(callback.dirpath) or Path(callback.dirpath).is_relative_to(travelling):
        return
    best = [Path(path) for path in callback.best_k_models]
    copies = {
        store / file.relative_to(callback.dirpath): file for file in best if file.is_relative_to(callback.dirpath)
    }
    for copy, file in copies.items():
        if file.is_file() and (not copy.exists() or copy.stat().st_mtime_ns != file.stat().st_mtime_ns):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy)
    for stale in [file for file in store.rglob("*") if file.is_file() and file not in copies]:
        stale.unlink()


def restore_best_files(callback: Any, store: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Put the files in `store` into the callback's present folder, and return its saved state with their new paths."""
    if not store.is_dir() or not _is_local(callback.dirpath):
        return state
    if connection.is_rank_zero():
        shutil.copytree(store, callback.dirpath, dirs_exist_ok=True)
    before = state["dirpath"]
    return _with_paths(state, lambda path: callback.dirpath + path[len(before) :] if path.startswith(before) else path)


def _is_local(dirpath: Any) -> bool:
    return isinstance(dirpath, str) and "://" not in dirpath


def _with_paths(state: dict[str, Any], moved: Callable[[str], str]) -> dict[str, Any]:
    changed = {key: moved(state[key]) for key in _PATH_KEYS if isinstance(state.get(key), str)}
    if "best_k_models" in state:
        return {
            **state,
            **changed,
            "best_k_models": {moved(str(path)): score for path, score in state["best_k_models"].items()},
        }
    return {**state, **changed}
