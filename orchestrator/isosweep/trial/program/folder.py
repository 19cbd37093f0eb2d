"""Decides when a program's SWEEP_CHECKPOINT_DIR goes to the agent, and what goes with it."""

from pathlib import Path

from isosweep.trial.program.checkpoint_dir import CheckpointDir
from isosweep.trial.program.fits import ProgramFits
from isosweep.trial.program.process import list_writers
from isosweep.trial.program.weights import ProgramWeights
from isosweep.trial.session import TrialSession


class ProgramFolder:
    """Keeps a program's folder in step with the session and with our trainer's saves."""

    def __init__(self, session: TrialSession, path: Path, work_dir: Path) -> None:
        self._session = session
        self.files = CheckpointDir(path, work_dir, session.run_info.attempt, list_writers)
        self.fits = ProgramFits(self.files.trainer_path)
        self.weights = ProgramWeights(session, path.parent, self.files.trainer_path)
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

    def on_saving(self) -> None:
        """Take note that our trainer has begun a save."""
        self._is_saving = True
        self.weights.join_checkpoint()

    def on_saved(self, has_failed: bool) -> None:
        """Take note that our trainer's save has ended."""
        self._is_saving = False
        self._has_save_failed = has_failed
        if not has_failed or not self.fits.has_checkpoint:
            self.weights.delete_replaced()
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
            archive = self.files.pack_result(self.weights.make_result())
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
