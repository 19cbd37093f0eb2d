"""Keeps the file of the weights that gave a program's value. `script.value_weights` writes each one."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from isosweep.script.connection import RESULT_FILE
from isosweep.trial.session import TrialSession

_PATTERN = "weights-*.ckpt"


class ProgramWeights:
    """Moves the file that the session's `weights` names from place to place.

    It is written beside SWEEP_CHECKPOINT_DIR. It joins the trainer's folder together with the next checkpoint, whose
    session names it, so that a resumed trial never has a value without its weights. At the end it becomes `best.ckpt`.
    """

    def __init__(self, session: TrialSession, new_folder: Path, trainer_folder: Path) -> None:
        self._session = session
        self._new_folder = new_folder
        self._trainer_folder = trainer_folder

    def goes_with(self, value: float | None) -> bool:
        """Return whether the weights that are kept are the ones for that value."""
        weights = self._session.weights
        return weights is not None and value is not None and weights["value"] == value

    def on_lacks_weights(self) -> dict[str, bool]:
        """Tell the trainer whether the trial's value still has no weights."""
        return {"answer": not self.goes_with(self._session.value)}

    def on_weights(self, name: str, update: int | None, value: float | None, gave_value: bool) -> None:
        """Take in a new file, the value that it goes with, and whether it is known to have given that."""
        self._session.weights = {"name": name, "update": update, "value": value, "gave_value": gave_value}
        self._delete_others(self._new_folder)

    def join_checkpoint(self) -> None:
        """Move a new file into the trainer's folder. Call it as the trainer begins a save."""
        weights = self._session.weights
        if weights is not None and (self._new_folder / weights["name"]).exists():
            with suppress(OSError):  # The save then fails too.
                self._trainer_folder.mkdir(exist_ok=True)
                (self._new_folder / weights["name"]).replace(self._trainer_folder / weights["name"])

    def delete_replaced(self) -> None:
        """Delete the earlier files in the trainer's folder. Call it once no checkpoint there names them."""
        self._delete_others(self._trainer_folder)

    def make_result(self) -> dict[str, Any] | None:
        """Move the file to the top of SWEEP_CHECKPOINT_DIR, under a free name, and return what is known of it."""
        weights = self._session.weights
        if weights is None:
            return None
        files = [folder / weights["name"] for folder in (self._new_folder, self._trainer_folder)]
        file = next(filter(Path.exists, files), None)
        if file is None:
            return None
        first_choice = self._trainer_folder.parent / RESULT_FILE
        choices = (first_choice.with_stem("sweep-" * extra + first_choice.stem) for extra in count())
        target = next(path for path in choices if not path.exists() and not path.is_symlink())
        file.replace(target)
        gave_value = weights["gave_value"] and self.goes_with(self._session.value)
        return {"name": target.name, "update": weights["update"], "gave_value": gave_value}

    def _delete_others(self, folder: Path) -> None:
        weights = self._session.weights
        for file in folder.glob(_PATTERN):
            if weights is None or file.name != weights["name"]:
                file.unlink()
