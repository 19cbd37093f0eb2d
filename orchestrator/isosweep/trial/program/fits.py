"""Follows a program's calls to `isobatch.Trainer.fit` during one attempt."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from isosweep.script.connection import fit_checkpoint

_LAUNCHER_VARIABLE = re.compile(r"RANK$|^SHLVL$|^(TORCHELASTIC|MASTER|SLURM|OMPI|PMI|PMIX)_")
"""Matches the environment variables that differ between the ranks and the retries of one command."""


@dataclass
class _Launch:
    """Describes one start of Python by the program, with all of its ranks."""

    command: object
    """What `_command_of` gave for the launch's first process."""
    first_number: int
    pids: set[int] = field(default_factory=set)
    rank_zero_pid: int | None = None

    def is_alive(self) -> bool:
        """Return whether its rank 0 is still running, or any rank while that is not known."""
        for pid in self.pids if self.rank_zero_pid is None else [self.rank_zero_pid]:
            with suppress(psutil.Error):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


class ProgramFits:
    """Numbers a program's calls to `fit`, and holds how far the latest has got.

    The numbers go on from one Python to the next, so that under a wrapper script none resumes another's run. Only a
    retry, which is the same command after one that did not finish its call, gets the same numbers again.
    """

    def __init__(self, trainer_folder: Path) -> None:
        self.is_training = False
        """Whether the program is in `fit`, and has come to its first update."""
        self.is_unfinished = False
        """Whether a call to `fit` has come to its first update, and has not made its last, even if it was killed."""
        self._trainer_folder = trainer_folder
        self._launch: _Launch | None = None
        self._latest_number = -1
        self._has_latest_finished = False

    @property
    def has_begun(self) -> bool:
        """Whether the program has called `fit` in this attempt."""
        return self._latest_number >= 0

    @property
    def has_checkpoint(self) -> bool:
        """Whether the trainer has a checkpoint of the latest call."""
        return fit_checkpoint(self._trainer_folder, self._latest_number).exists()

    def on_fitting(self, pid: int, index: int, is_rank_zero: bool) -> dict[str, int]:
        """Give the `number` of a call that has that index among its own process's. Ranks may ask in any order."""
        launch = self._launch
        if launch is None or not launch.is_alive() or (is_rank_zero and launch.rank_zero_pid not in (None, pid)):
            launch = self._launch = self._next_launch(pid, index)
        launch.pids.add(pid)
        number = launch.first_number + index
        if is_rank_zero:
            launch.rank_zero_pid = pid
        if launch.rank_zero_pid in (None, pid):
            self._latest_number = number
            self._has_latest_finished = False
        return {"number": number}

    def on_training(self, is_finished: bool) -> None:
        """Take note that the trainer is about to make an update, or has made its last."""
        self.is_training = True
        self.is_unfinished = not is_finished
        self._has_latest_finished = is_finished

    def on_trained(self) -> None:
        """Take note that `fit` has returned or raised."""
        self.is_training = False

    def _next_launch(self, pid: int, index: int) -> _Launch:
        previous = self._launch
        command = _command_of(pid)
        if previous and previous.command == command and not previous.is_alive() and not self._has_latest_finished:
            return _Launch(command, previous.first_number)
        return _Launch(command, first_number=self._latest_number + 1 - index)


def _command_of(pid: int) -> object:
    """Return a value that is equal for two processes with the same arguments, folder and environment variables."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        variables = {name: value for name, value in process.environ().items() if not _LAUNCHER_VARIABLE.search(name)}
        return process.cmdline(), process.cwd(), variables
    return object()
