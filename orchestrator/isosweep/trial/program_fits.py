"""Follows a program's calls to `isobatch.Trainer.fit` during one attempt."""

from pathlib import Path

import psutil

from isosweep.script.connection import fit_checkpoint


class ProgramFits:
    """Numbers the calls, and holds how far the latest has got.

    The numbers go on from one Python process to the next, so that under a wrapper script none resumes another's run.
    """

    def __init__(self, trainer_folder: Path) -> None:
        self.is_training = False
        """Whether the program is in `fit`, and has come to its first update."""
        self.is_unfinished = False
        """Whether the latest call has come to its first update, and has not made its last. It may have been killed."""
        self.is_saving = False
        """Whether the trainer has begun a save, which may have several files, and has not ended it."""
        self._trainer_folder = trainer_folder
        self._count = 0
        self._latest_pid: int | None = None
        """Rank 0 of the latest call."""
        self._first_number_of_process = 0

    @property
    def has_checkpoint(self) -> bool:
        """Whether the trainer has a checkpoint of the latest call."""
        return fit_checkpoint(self._trainer_folder, self._count - 1).exists()

    def on_fitting(self, pid: int, index: int, is_rank_zero: bool) -> dict[str, int]:
        """Give the `number` of a call that has that index among its own process's. Ranks may ask in any order."""
        if not is_rank_zero:
            has_rank_zero_asked = self._latest_pid is not None and psutil.pid_exists(self._latest_pid)
            first_number = self._first_number_of_process if has_rank_zero_asked else self._count
            return {"number": first_number + index}
        number = self._count
        self._count += 1
        self._latest_pid = pid
        self._first_number_of_process = number - index
        return {"number": number}

    def on_saving(self) -> None:
        """Take note that the trainer has begun a save."""
        self.is_saving = True

    def on_trained(self) -> None:
        """Take note that `fit` has returned or raised."""
        self.is_training = False
