"""Defines `Session`, which is all that a training framework needs to know of its trial."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from isosweep.script import connection

# These are the values of `trial.messages.StopRequest`, which a program cannot import.
PRUNE = "prune"
PREEMPT = "preempt"
PAUSE = "pause"


class Session(Protocol):
    """Takes what a trainer reports and saves, and tells it when to stop. Every rank makes each call.

    A recipe has the `trial.session.TrialSession` itself. A program has a `FitSession`, which calls that over a socket.
    """

    checkpoint_every: float
    """The most seconds between two checkpoints."""
    failed_modes: Sequence[str]
    """The ways of running a batch that have failed an audit in earlier attempts."""

    @property
    def progress(self) -> int:
        """The number of updates that have been made."""

    def report(self, values: Mapping[str, Any]) -> None:
        """Log a row of values to the trial's W&B run."""

    def report_plan(self, plan: str, fields: dict[str, Any]) -> None:
        """Take note of the trainer's batch plan, as text and as fields."""

    def set_audited(self, is_audited: bool) -> None:
        """Take note of whether all updates so far are known to be exact."""

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool) -> None:
        """Take note that an audit has failed, so that the work since the last one which passed may be wrong, or all."""

    def start_again(self, cause: str) -> None:
        """Take note that the checkpoint is of another run, so that the trial must go back to its start."""

    def report_resume(self, inexact_because: Sequence[str]) -> None:
        """Take note that the trainer has resumed, and why that may not be exact."""

    def report_time_limit(self) -> None:
        """Take note that the trainer has run out of time, so that a faster machine would have got further."""

    def forbid_pause(self, cause: str) -> None:
        """Take note that a pause would lose something. `stop_request` then never asks for one."""

    def begin_pause(self) -> None:
        """Take note that the trainer has saved for the pause that was asked for, and is about to stop."""

    def stop_request(self) -> str | None:
        """Return why the trial must end before its next update, if it must."""

    def save_checkpoint(self, write: Callable[[Path], None]) -> bool:
        """Have `write` save a checkpoint to resume from, where the session chooses. Return False if that fails."""

    def end_training(self, write: Callable[[Path], None]) -> None:
        """Take note that the last update has been made, and have `write` save the weights if they are wanted."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the session to go on counting."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""


class TrialStopped(SystemExit):
    """Ends `fit` on a stop request. A program that does not catch it exits as it would on SIGTERM."""

    def __init__(self, is_pruned: bool) -> None:
        super().__init__(connection.STOPPED)
        self.is_pruned = is_pruned
