"""Whether a launch continues a sweep or starts one, and under which name."""

import time
from itertools import count

from optuna.storages import BaseStorage

from isosweep.errors import SweepError
from isosweep.protocol import Submission
from isosweep.search.study import study_names
from isosweep.store.store import Store, StoredSweep
from isosweep.tracking import sweeps as wandb_sweeps
from isosweep.tracking.login import why_offline


def admit(store: Store, storage: BaseStorage, submission: Submission) -> tuple[StoredSweep, list[str]]:
    """The sweep to run, and what the user should be told about it."""
    wanted = submission.sweep
    family = store.family(wanted.name)
    same = [sweep for sweep in family if sweep.fingerprint == wanted.fingerprint]
    if not submission.new and (sweep := next((sweep for sweep in same if sweep.state == "running"), None)):
        store.update_sweep(sweep.id, launched_at=time.time())
        return sweep, [f"Continuing sweep {sweep.spec.name}, which had not ended."]
    taken = {*store.names(), *study_names(storage)}
    name = next(name for n in count(1) if (name := f"{wanted.name}-{n}" if n > 1 else wanted.name) not in taken)
    if name == wanted.name:
        reason = ""
    elif submission.new:
        reason = ", because of --new"
    elif same:
        reason = f", because {same[0].spec.name} has ended"
    elif family:
        reason = f", because the file or --set values differ from those of {family[0].spec.name}"
    else:
        reason = f", because the database already has a study named {wanted.name}"
    return store.add_sweep(wanted, name), [f"Starting sweep {name}{reason}."]


def with_wandb(store: Store, sweep: StoredSweep) -> tuple[StoredSweep, str]:
    """The sweep with its native W&B sweep, made now if need be, since runs can only join one that exists."""
    if sweep.wandb is None:
        if reason := why_offline():
            return sweep, f"W&B is offline: {reason}."
        try:
            store.update_sweep(sweep.id, wandb=wandb_sweeps.create(sweep.spec))
        except SweepError as error:
            return sweep, f"W&B did not create the sweep ({error}). Its runs will be grouped by name instead."
        sweep = store.sweep(sweep.spec.name)
    return sweep, f"W&B: {(sweep.wandb or {})['url']}"
