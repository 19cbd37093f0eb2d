"""Gives W&B whatever it lacks of a sweep, and remembers which runs it has taken."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path

from isosweep import private_names
from isosweep.client.operator_client import OperatorClient
from isosweep.errors import InputError, SweepError
from isosweep.operations.control import apply_action
from isosweep.operations.results import open_results
from isosweep.protocol.operator_api import ActionRequest, SyncEntry, SyncManifest
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import tear_down
from isosweep.settings import Settings
from isosweep.storage.results import Results
from isosweep.tracking import history, wandb_client, wandb_sweep

_RUN_CLOSING_SECONDS = 6
"""How long a W&B run may stay open after its trial has ended."""
_SET_STATE_SECONDS = 60
_TRY_AGAIN = "Nothing is lost: run `sweep sync` again when W&B is back."


def sync_sweep(name: str | None, database: str | None, report: Callable[[str], None]) -> None:
    """Give W&B whatever it lacks of a sweep's ended trials, and create the native sweep if there is none.

    `report` is called with each line that says what was done.
    """
    source = open_results(database)
    manifest = source.sync_manifest(name)
    runs_closed_at = time.monotonic() - manifest.quiet_seconds + _RUN_CLOSING_SECONDS
    _go_online()
    Settings.load().require_writable()
    native_sweep = manifest.wandb or _create_native_sweep(manifest, source, database)
    synced = _SyncedRuns(native_sweep)
    ended = [entry for entry in manifest.entries if entry.trial.has_ended]
    pending = [entry for entry in ended if entry.run_id not in synced.run_ids]
    delivered_count = 0
    try:
        if pending:
            if manifest.state != "running":  # A finished sweep may not take runs.
                wandb_sweep.set_state(native_sweep, "running", _SET_STATE_SECONDS)
                synced.add_sweep_state("running")
            time.sleep(max(0, runs_closed_at - time.monotonic()))
            delivered_count = _sync_trials(source, manifest, native_sweep, pending, synced, report)
        if pending or synced.sweep_state != manifest.state:
            wandb_sweep.set_state(native_sweep, manifest.state, _SET_STATE_SECONDS)
            if pending:
                synced.add_run(pending[-1].run_id)
            synced.add_sweep_state(manifest.state)
    except SweepError as error:
        raise SweepError(f"{error} {_TRY_AGAIN}") from None
    if delivered_count:
        report(f"Delivered {delivered_count} run(s) of {manifest.sweep.name}.")
    elif pending and not manifest.sweep.recipe:  # A program closes its run before its trial's state is known.
        report("Nothing was missing of what the trials logged. Each run's summary now also has `sweep/state`.")
    else:
        report("Nothing was missing.")
    report(f"W&B has all {len(ended)} ended trial(s): {native_sweep.url}")
    if unended_count := len(manifest.entries) - len(ended):
        report(f"{unended_count} trial(s) have not ended. Run `sweep sync` again when they have.")


def _go_online() -> None:
    """Switch W&B on, whatever mode the trials ran with. Raises `InputError` if it still cannot be used."""
    os.environ.update(WANDB_MODE="online", WANDB_SILENT="true")
    wandb_client.forget_other_runs()
    if reason := wandb_client.why_offline():
        raise InputError(f"W&B cannot be used: {reason}. Mend that, and run `sweep sync` again.")
    if problem := private_names.WANDB_SYNC.problem():
        raise SweepError(problem)


def _create_native_sweep(manifest: SyncManifest, source: OperatorClient | Results, database: str | None) -> WandbSweep:
    """Create the sweep in W&B, and store its id in the database.

    A running controller may be trying to create it too, and an earlier try may have done so and lost the reply.
    """
    name = manifest.sweep.name
    run_ids = [entry.run_id for entry in manifest.entries if entry.trial.has_own_run]
    with wandb_sweep.creation_lock(Settings.load().home, manifest.key):
        existing = source.sync_manifest(name).wandb
        if existing is not None:
            return existing
        try:
            created = wandb_sweep.create(manifest.sweep, manifest.key, run_ids)
        except wandb_sweep.Unsupported:
            raise
        except SweepError as error:
            raise SweepError(f"W&B did not create the sweep ({error}). {_TRY_AGAIN}") from None
        apply_action("set-wandb-sweep", ActionRequest(sweep=name, wandb=created), database)
    return source.sync_manifest(name).wandb or created


def _sync_trials(
    source: OperatorClient | Results,
    manifest: SyncManifest,
    native_sweep: WandbSweep,
    pending: list[SyncEntry],
    synced: "_SyncedRuns",
    report: Callable[[str], None],
) -> int:
    """Bring each pending run up to date, and return how many of them lacked something.

    A run closes without complaint if the key is refused meanwhile. So it counts as synced only once W&B has taken
    something after it, and the caller adds the last one.
    """
    import wandb  # It is slow to import, and so is the next.

    from isosweep.tracking.wandb_sync import TrialSync

    def read_history(trial: int, attempt: int) -> Iterator[history.Entry]:
        return history.read(source.wandb_history(manifest.sweep.name, trial, attempt))

    delivered_count = 0
    previous_run_id = None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["WANDB_DIR"] = folder
        try:
            for entry in pending:
                number = entry.trial.number
                was_missing = TrialSync(manifest.sweep, native_sweep, entry, partial(read_history, number)).run()
                if was_missing:
                    delivered_count += 1
                    report(f"trial {number} was delivered")
                if previous_run_id is not None:
                    synced.add_run(previous_run_id)
                previous_run_id = entry.run_id
        finally:
            tear_down(wandb)
            del os.environ["WANDB_DIR"]
    return delivered_count


class _SyncedRuns:
    """Remembers in a file what this machine has seen W&B take. Without the file, a sync only takes longer.

    The attributes say what the file held when this object was made.
    """

    def __init__(self, native_sweep: WandbSweep) -> None:
        file_name = sha256(native_sweep.url.encode()).hexdigest()[:16]
        self._file: Path = Settings.load().folder("synced") / file_name
        self.run_ids: set[str] = set()
        self.sweep_state: str | None = None
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        for line in lines:
            kind, _, value = line.partition(" ")
            if kind == "run":
                self.run_ids.add(value)
            elif kind == "state":
                self.sweep_state = value

    def add_run(self, run_id: str) -> None:
        """Record that W&B has the whole run."""
        self._append(f"run {run_id}")

    def add_sweep_state(self, state: str) -> None:
        """Record that the native sweep has been given this state."""
        self._append(f"state {state}")

    def _append(self, line: str) -> None:
        with self._file.open("a") as file:
            file.write(f"{line}\n")
