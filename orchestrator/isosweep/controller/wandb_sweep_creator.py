"""Creates a sweep's native W&B sweep in the background, and tries again for as long as that takes."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from isosweep.controller.running_sweep import RunningSweep
from isosweep.errors import SweepError
from isosweep.protocol.records import WandbSweep
from isosweep.tracking import wandb_sweep

_FIRST_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 300
_CLOSE_WAIT_SECONDS = 10
"""How long a controller that is exiting waits for W&B to create a sweep. `sweep sync` finds one made later."""


class WandbSweepCreator:
    """Runs the tries for one sweep in a thread, until W&B has it, or until a try fails and the sweep has ended.

    `locked` takes the controller's lock. `is_new` means that no earlier launch can have made the W&B sweep.
    """

    def __init__(
        self, sweep: RunningSweep, locked: Callable[[], AbstractContextManager[None]], state_dir: Path, is_new: bool
    ) -> None:
        self._sweep = sweep
        self._locked = locked
        self._state_dir = state_dir
        self._may_exist = not is_new
        self._early_run_ids: list[str] = []
        """The runs that began before the native sweep existed, and so could not join it themselves."""
        self._added_run_ids: list[str] = []
        """The runs that W&B has added to the native sweep at our request."""
        self._closing = threading.Event()
        self._cancelled = threading.Event()
        self._has_tried = threading.Event()
        self._note = "W&B has not answered yet. The sweep starts, and W&B gets it when it does."
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """Return whether the creator is still trying to create the W&B sweep."""
        return self._thread.is_alive()

    def wait_for_note(self, seconds: float) -> str:
        """Wait at most that long for the first try, and return what to tell the user."""
        self._has_tried.wait(seconds)
        return self._note

    def close(self) -> None:
        """Start no further try, and cancel the present one if it does not end soon."""
        self._closing.set()
        try:
            self._thread.join(_CLOSE_WAIT_SECONDS)
        finally:
            self._cancelled.set()
            self._thread.join(1)

    def cancel(self) -> None:
        """End the present try and start no other, without waiting."""
        self._closing.set()
        self._cancelled.set()

    def _run(self) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                self._try_once()
                return
            except wandb_sweep.Offline as reason:
                self._set_note(f"W&B is offline: {reason}. `sweep sync` can deliver the sweep later.")
                return
            except wandb_sweep.Unsupported as problem:
                self._set_note(str(problem))
                return
            except (SweepError, OSError) as error:
                if self._cancelled.is_set():
                    return
                step = "create the sweep" if self._sweep.stored.wandb is None else "add the first runs to the sweep"
                self._set_note(f"W&B did not {step} ({error}). It is tried again while the sweep runs.")
            if self._sweep.has_ended or self._closing.wait(backoff):
                return
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _try_once(self) -> None:
        """Create the native sweep if there is none, and add the runs that began before it existed."""
        sweep = self._sweep
        with wandb_sweep.creation_lock(self._state_dir, sweep.stored.key):
            if sweep.stored.wandb is None:  # `sweep sync` may have made it meanwhile.
                created = self._create_with_runs(self._started_run_ids())
                with self._locked():
                    sweep.set_wandb_sweep(created)
                    self._early_run_ids = self._started_run_ids()
        assert sweep.stored.wandb is not None
        self._set_note(f"W&B: {sweep.stored.wandb.url}")
        if self._early_run_ids != self._added_run_ids:  # Trials began while W&B was answering.
            self._create_with_runs(self._early_run_ids)

    def _create_with_runs(self, run_ids: list[str]) -> WandbSweep:
        """Have W&B create or find the native sweep, and add these runs to it."""
        stored = self._sweep.stored
        may_exist = self._may_exist
        self._may_exist = True  # W&B may create it even if its reply is lost.
        created = wandb_sweep.create(stored.spec, stored.key, run_ids, may_exist, stored.wandb, self._cancelled)
        self._added_run_ids = run_ids
        return created

    def _started_run_ids(self) -> list[str]:
        return [trial.run_id for trial in list(self._sweep.trials) if trial.has_own_run]

    def _set_note(self, note: str) -> None:
        self._note = note
        self._sweep.events.add("note", note, once=True)
        self._has_tried.set()
