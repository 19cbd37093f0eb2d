"""`sweep sync`."""

import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from isosweep.cli import output, sources, steering
from isosweep.client.operator_client import OperatorClient
from isosweep.errors import InputError, SweepError
from isosweep.protocol.operator_api import ActionRequest, SyncEntry, SyncManifest
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import tear_down
from isosweep.settings import Settings
from isosweep.storage.results import Results
from isosweep.tracking import history, wandb_client, wandb_sweep

_CLOSING_SECONDS = 6
"""A run may be open for this long after its trial has ended."""
_PATIENT_SECONDS = 60
_AGAIN = "Nothing is lost: run `sweep sync` again when W&B is back."


def sync(name: str | None, database: str | None) -> None:
    source = sources.results(database)
    ledger, quiet_since = source.ledger(name), time.monotonic()
    quiet_since -= ledger.quiet_seconds
    os.environ |= {"WANDB_MODE": "online", "WANDB_SILENT": "true"}  # it was asked for, whatever the trials ran with
    wandb_client.forget_other_runs()
    if reason := wandb_client.why_offline():
        raise InputError(f"W&B cannot be used: {reason}. Mend that, and run `sweep sync` again.")
    Settings.load().require_writable()
    mirror = ledger.wandb or _new_mirror(ledger, source, database)
    receipts = _Receipts(Settings.load().folder("synced") / sha256(mirror.url.encode()).hexdigest()[:16])
    ended = [entry for entry in ledger.entries if entry.trial.has_ended]
    due, mended = [entry for entry in ended if entry.run_id not in receipts.runs], 0
    try:
        if due and ledger.state != "running":
            wandb_sweep.set_state(mirror, "running", _PATIENT_SECONDS)  # a finished sweep may not take runs
            receipts.add(state="running")
        if due:
            time.sleep(max(0, quiet_since + _CLOSING_SECONDS - time.monotonic()))
            mended = _deliver(source, ledger, mirror, due, receipts)
        if due or receipts.state != ledger.state:
            wandb_sweep.set_state(mirror, ledger.state, _PATIENT_SECONDS)
            receipts.add(*due[-1:], state=ledger.state)
    except SweepError as error:
        raise SweepError(f"{error} {_AGAIN}") from None
    output.say(f"Delivered {mended} run(s) of {ledger.sweep.name}." if mended else "Nothing was missing.")
    output.say(f"W&B has all {len(ended)} ended trial(s): {mirror.url}")
    if unended := len(ledger.entries) - len(ended):
        output.say(f"{unended} trial(s) have not ended. Run `sweep sync` again when they have.")


def _new_mirror(ledger: SyncManifest, source: OperatorClient | Results, database: str | None) -> WandbSweep:
    """A running controller may be trying to create it too, and an earlier try may have done so and lost the reply."""
    name, key = ledger.sweep.name, ledger.key or secrets.token_hex(8)
    with wandb_sweep.creation_lock(Settings.load().home, key):
        if (existing := source.ledger(name).wandb) is not None:
            return existing
        try:
            made = wandb_sweep.create(
                ledger.sweep, key, [entry.run_id for entry in ledger.entries if entry.trial.attempts]
            )
        except SweepError as error:
            raise SweepError(f"W&B did not create the sweep ({error}). {_AGAIN}") from None
        steering.steer("mirror", ActionRequest(sweep=name, wandb=made), database)
    return source.ledger(name).wandb or made


def _deliver(
    source: OperatorClient | Results,
    ledger: SyncManifest,
    mirror: WandbSweep,
    due: list[SyncEntry],
    receipts: "_Receipts",
) -> int:
    """A run closes without complaint if the key is refused meanwhile, so it counts once W&B has taken the next."""
    import wandb

    from isosweep.tracking.wandb_exporter import Delivery

    def entries(trial: int, attempt: int) -> Iterator[dict[str, Any]]:
        return history.read(source.history(ledger.sweep.name, trial, attempt))

    mended = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["WANDB_DIR"] = folder
        try:
            for index, entry in enumerate(due):
                if Delivery(ledger.sweep, mirror, entry, partial(entries, entry.trial.number)).run():
                    mended += 1
                    output.say(f"trial {entry.trial.number} was delivered")
                receipts.add(*due[index - 1 : index])
        finally:
            tear_down(wandb)
            del os.environ["WANDB_DIR"]
    return mended


class _Receipts:
    """What this machine has seen W&B take, so as not to ask again. Without the file, a sync only takes longer."""

    def __init__(self, file: Path) -> None:
        self._file = file
        lines = [line.partition(" ") for line in file.read_text().splitlines()] if file.exists() else []
        self.runs = {value for kind, _, value in lines if kind == "run"}
        self.state = next((value for kind, _, value in reversed(lines) if kind == "state"), None)

    def add(self, *entries: SyncEntry, state: str | None = None) -> None:
        with self._file.open("a") as file:
            file.writelines([*(f"run {entry.run_id}\n" for entry in entries), *[f"state {state}\n"] * bool(state)])
