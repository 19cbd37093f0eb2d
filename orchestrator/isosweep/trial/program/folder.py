"""Decides when a program's SWEEP_CHECKPOINT_DIR goes to the agent, and what goes with it."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from isosweep.script.connection import RESULT_STEM, delete
from isosweep.trial.program.checkpoint_dir import CheckpointDir
from isosweep.trial.program.fits import ProgramFits
from isosweep.trial.session import TrialSession

_WEIGHTS_FILES = "weights-*"
"""Matches a file of Lightning's, and a folder of Hugging Face's."""


class ProgramFolder:
    """Keeps a program's folder in step with the session and with our trainer's saves.

    The file of the weights that gave the value is written beside the folder. It joins the trainer's files with the next
    checkpoint, whose session names it, so that a resumed trial never has a value without its weights.
    """

    def __init__(self, session: TrialSession, path: Path, work_dir: Path) -> None:
        self._session = session
        self.files = CheckpointDir(path, work_dir, session.run_info.attempt)
        self.fits = ProgramFits(self.files.trainer_path)
        self._is_saving = False
        """Whether the trainer has begun a save, which may have several files, and has not ended it."""
        self._has_save_failed = False
        """Whether the trainer's latest save has failed, as it does for a state that only pickle could store."""
        self._restored_iterations = 0
        """How many iterations the restored folder stands for. It is 0 once the program has logged the next."""
        if session.job.resume_from is not None:
            session.load_state_dict(self.files.restore(session.job.resume_from))
            self._restored_iterations = session.iterations

    def before_value(self) -> None:
        """Take note that a value of the metric is about to count. The first shows whether the program has resumed."""
        self.files.open_files.note_iteration()
        was_ignored = self.files.was_ignored()
        if self._restored_iterations and was_ignored:
            self._session.count_from_start()
            self.files.pair_with(self._session.state_dict())
        elif self._restored_iterations:
            print(f"[sweep] resumed after iteration {self._restored_iterations}", flush=True)
        self._restored_iterations = 0

    def has_weights_for(self, value: float | None) -> bool:
        """Return whether the weights that are kept are the ones for that value."""
        weights = self._session.weights
        return weights is not None and value is not None and weights["value"] == value

    def on_weights(self, name: str, update: int | None, value: float | None, gave_value: bool) -> None:
        """Take in a new file of weights, the value that it goes with, and whether it is known to have given that."""
        self._session.weights = {"name": name, "update": update, "value": value, "gave_value": gave_value}
        self._delete_other_weights(self.files.path.parent)

    def on_saving(self) -> None:
        """Take note that our trainer has begun a save, and move a new file of weights among its files."""
        self._is_saving = True
        if file := self._find_weights(self.files.path.parent):
            with suppress(OSError):  # The save then fails too.
                self.files.trainer_path.mkdir(exist_ok=True)
                file.replace(self.files.trainer_path / file.name)

    def on_saved(self, has_failed: bool) -> None:
        """Take note that our trainer's save has ended."""
        self._is_saving = False
        self._has_save_failed = has_failed
        if not has_failed or not self.fits.has_checkpoint:
            self._delete_other_weights(self.files.trainer_path)  # No checkpoint there names them.
        self.files.scan(self._session.state_dict(), now=True)

    def scan_between_calls(self, now: bool = False) -> None:
        """Look for changes. In training, one outside a save may be from an update with no audit."""
        has_changed = self.files.scan(self._session.state_dict(), now)
        if has_changed and self.fits.is_unfinished and not self._is_saving:
            self._session.set_audited(False)

    def send(self, is_last: bool) -> None:
        """Send the folder to resume from, if it has changed. Unless the program has ended, that may be put off."""
        if self._session.job.checkpoints is None or not self._is_safe_to_resume():
            return
        try:
            archive = self.files.pack() if is_last else self.files.pack_if_due()
        except OSError as error:
            self._session.warn_once(f"Warning: the checkpoint folder was not saved. {error.strerror} on the agent.")
            if is_last:
                self._session.lose_weights(error.strerror)
            return
        if archive is not None:
            self._session.send_checkpoint(archive, resumable=True, is_result=False)

    def send_result(self) -> None:
        """Send the folder of a complete trial, with the weights that gave its value."""
        if self._session.job.checkpoints is None:
            return
        try:
            archive = self.files.pack_result(self._place_result_weights())
        except OSError as error:
            self._session.lose_weights(error.strerror or error)
            return
        if archive is not None:
            self._session.send_checkpoint(archive, resumable=False, is_result=True)

    def _is_safe_to_resume(self) -> bool:
        """Return whether the trainer's save is whole, and a later attempt could tell which updates have no audit.

        Only the trainer's checkpoint records those. Without it, a script might resume from a checkpoint of its own.
        If the trainer cannot save at all, that is the only way not to lose the trial's work.
        """
        is_in_doubt = self.fits.is_unfinished and not self._session.is_audited
        return not self._is_saving and (self.fits.has_checkpoint or self._has_save_failed or not is_in_doubt)

    def _place_result_weights(self) -> dict[str, Any] | None:
        """Move the weights to the top of SWEEP_CHECKPOINT_DIR, under a free name, and return what is known of them."""
        weights = self._session.weights
        file = self._find_weights(self.files.path.parent) or self._find_weights(self.files.trainer_path)
        if weights is None or file is None:
            return None
        first_choice = self.files.path / f"{RESULT_STEM}{file.suffix}"
        choices = (first_choice.with_stem("sweep-" * extra + first_choice.stem) for extra in count())
        target = next(path for path in choices if not path.exists() and not path.is_symlink())
        file.replace(target)
        gave_value = weights["gave_value"] and self.has_weights_for(self._session.value)
        return {"name": target.name + "/" * target.is_dir(), "update": weights["update"], "gave_value": gave_value}

    def _find_weights(self, folder: Path) -> Path | None:
        """Return the file of the session's weights, if it is in that folder.

        Its name may come from another agent's checkpoint, so it is only compared, and never becomes part of a path.
        """
        weights = self._session.weights
        if weights is None:
            return None
        return next((file for file in folder.glob(_WEIGHTS_FILES) if file.name == weights["name"]), None)

    def _delete_other_weights(self, folder: Path) -> None:
        kept = self._find_weights(folder)
        for file in folder.glob(_WEIGHTS_FILES):
            if file != kept:
                delete(file)
