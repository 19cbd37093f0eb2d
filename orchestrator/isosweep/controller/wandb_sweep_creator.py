"""Creating each sweep's native W&B sweep in the background, for as long as that takes."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from isosweep.controller.running_sweep import RunningSweep
from isosweep.errors import SweepError
from isosweep.protocol.records import WandbSweep
from isosweep.tracking import wandb_sweep

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 300
_CLOSING_SECONDS = 10
"""How long a controller that is leaving waits for a try that is under way. `sweep sync` finds what that has made."""

Changing = Callable[[], AbstractContextManager[None]]


class WandbSweepCreator:
    """The tries for one sweep. They end when W&B has it, or when a try fails and the sweep has ended."""

    def __init__(self, sweep: RunningSweep, changing: Changing, home: Path, is_new: bool) -> None:
        self._sweep, self._changing, self._home = sweep, changing, home
        self._may_exist = not is_new
        self._earlier_runs: list[str] = []
        """Those that began before the native sweep existed, and so could not join it themselves."""
        self._adopted: list[str] = []
        self._closing, self._cancelled, self._has_tried = threading.Event(), threading.Event(), threading.Event()
        self._note = "W&B has not answered yet. The sweep starts, and W&B gets it when it does."
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def note(self, seconds: float) -> str:
        """Wait that long for the first try, and return what to tell the user."""
        self._has_tried.wait(seconds)
        return self._note

    def close(self) -> None:
        self._closing.set()
        try:
            self._thread.join(_CLOSING_SECONDS)
        finally:
            self._cancelled.set()
            self._thread.join(1)

    def _run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                self._try()
                return
            except wandb_sweep.Offline as reason:
                self._say(f"W&B is offline: {reason}. `sweep sync` can deliver the sweep later.")
                return
            except (SweepError, OSError) as error:
                if self._cancelled.is_set():
                    return
                what = "create the sweep" if self._sweep.stored.wandb is None else "add the first runs to the sweep"
                self._say(f"W&B did not {what} ({error}). It is tried again while the sweep runs.")
            if self._sweep.ended or self._closing.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _try(self) -> None:
        sweep = self._sweep
        with wandb_sweep.creation_lock(self._home, sweep.stored.key):
            if sweep.stored.wandb is None:  # or else `sweep sync` has made it meanwhile
                made = self._ask_wandb(self._started_runs())
                with self._changing():
                    sweep.set_wandb(made)
                    self._earlier_runs = self._started_runs()
        assert sweep.stored.wandb is not None
        self._say(f"W&B: {sweep.stored.wandb.url}")
        if self._earlier_runs != self._adopted:  # trials began while W&B was answering
            self._ask_wandb(self._earlier_runs)

    def _ask_wandb(self, runs: list[str]) -> WandbSweep:
        stored, may_exist, self._may_exist = self._sweep.stored, self._may_exist, True
        mirror = wandb_sweep.create(stored.spec, stored.key, runs, may_exist, stored.wandb, self._cancelled)
        self._adopted = runs
        return mirror

    def _started_runs(self) -> list[str]:
        return [trial.run_id for trial in list(self._sweep.tally.trials) if trial.attempts]

    def _say(self, note: str) -> None:
        self._note = note
        self._sweep.journal.add(note, once=True)
        self._has_tried.set()
