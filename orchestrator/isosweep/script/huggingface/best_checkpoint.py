"""Carries a `Trainer`'s best checkpoint from one attempt to the next, for `load_best_model_at_end`."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from isosweep.script import connection
from isosweep.script.huggingface.folders import checkpoints_in, is_from_earlier_attempt, partial_checkpoints


def keep(best_folder: str | None, store: Path) -> None:
    """Make `store` hold a copy of the best checkpoint, without its optimizer. Raises `OSError` if the disk refuses."""
    if best_folder is None or not Path(best_folder).is_dir():
        return
    copy = store / Path(best_folder).name
    if not copy.exists():
        draft = store / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(best_folder, draft, ignore=shutil.ignore_patterns(OPTIMIZER_NAME))
        draft.rename(copy)


def delete_others(best_folder: str | None, store: Path) -> None:
    """Delete the earlier copies, once the trial's checkpoint no longer names them."""
    for copy in store.glob("*"):
        if best_folder is None or copy.name != Path(best_folder).name:
            shutil.rmtree(copy)


def restore(state: dict[str, Any], store: Path, output_dir: str) -> None:
    """Put the copy into `output_dir`, and make the saved `TrainerState` point to it there."""
    if state["best_model_checkpoint"] is None:
        return
    name = Path(state["best_model_checkpoint"]).name
    state["best_model_checkpoint"] = str(Path(output_dir, name))
    partial_checkpoints.add(state["best_model_checkpoint"])
    if connection.is_rank_zero() and (store / name).is_dir():
        shutil.copytree(store / name, state["best_model_checkpoint"], dirs_exist_ok=True)


def delete_discarded(output_dir: str, updates: int) -> None:
    """Delete what an earlier attempt on this machine saved after that many updates, since that work is done again."""
    if not connection.is_rank_zero():
        return
    for saved_updates, folder in checkpoints_in(output_dir).items():
        is_unfinished = not (folder / TRAINER_STATE_NAME).exists()
        if saved_updates > updates and (is_unfinished or is_from_earlier_attempt(folder)):
            shutil.rmtree(folder)
