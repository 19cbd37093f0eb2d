"""Whether a launch continues a sweep or starts one, and under which name."""

import time
from itertools import count

from isosweep.controller.controller import Controller
from isosweep.controller.running import RunningSweep
from isosweep.errors import InputError, SweepError
from isosweep.protocol.operators import Accepted, Submission
from isosweep.protocol.records import OPEN_STATES, Code, Mirror
from isosweep.search.study import study_names
from isosweep.store.rows import StoredSweep
from isosweep.tracking import sweeps as wandb_sweeps
from isosweep.tracking.login import why_offline


def submit(controller: Controller, submission: Submission) -> Accepted:
    if not submission.sweep.is_runnable:
        raise InputError("The sweep names nothing to run. Give it a program or a recipe.")
    with controller.admitting:
        with controller.changing():
            stored, notes = _admit(controller, submission)
        wandb, note = _wandb_sweep(stored)  # slow, so outside the lock that agents wait for
        with controller.changing():
            if wandb != stored.wandb:
                controller.services.writer.update_sweep(stored.id, wandb=wandb)
            sweep = controller.sweep(stored.spec.name)
            notes += _continued(sweep, submission.code)
            sweep.journal.add(note, once=True)
            accepted = Accepted(name=sweep.name, notes=[*notes, note], cursor=sweep.journal.cursor)
    controller.services.work.notify()
    return accepted


def _admit(controller: Controller, submission: Submission) -> tuple[StoredSweep, list[str]]:
    """The sweep to run, and what the user should be told about it."""
    wanted, services = submission.sweep, controller.services
    family = services.reader.family(wanted.name)
    same = [sweep for sweep in family if sweep.fingerprint == wanted.fingerprint]
    if not submission.new and (sweep := next((sweep for sweep in same if sweep.state in OPEN_STATES), None)):
        return sweep, [f"Continuing sweep {sweep.spec.name}, which had not ended."]
    taken = {*services.reader.names(), *study_names(services.studies)}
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
    return services.writer.add_sweep(wanted, name, submission.code), [f"Starting sweep {name}{reason}."]


def _continued(sweep: RunningSweep, code: Code | None) -> list[str]:
    """Agents must match the latest launcher's code, so that a bug can be mended in mid-sweep."""
    before, notes = sweep.stored.code, []
    sweep.update(launched_at=time.time(), code=code or before)
    if code and before and code != before:
        changed = sorted(name for name in code.keys() | before.keys() if code.get(name) != before.get(name))
        notes.append(
            f"Warning: the code has changed ({', '.join(changed[:5])}), and trials use the new from now on. "
            "If that changes results, start afresh with --new."
        )
    if sweep.stored.state == "paused":
        notes.append("It is paused. `sweep resume` lets it go on.")
    return notes


def _wandb_sweep(sweep: StoredSweep) -> tuple[Mirror | None, str]:
    """The native W&B sweep, made now if need be, since runs can only join one that exists."""
    if sweep.wandb is None and (reason := why_offline()):
        return None, f"W&B is offline: {reason}. `sweep sync` can deliver the sweep later."
    try:
        wandb = sweep.wandb or wandb_sweeps.create(sweep.spec)
    except SweepError as error:
        return None, f"W&B did not create the sweep ({error}). `sweep sync` can deliver it later."
    return wandb, f"W&B: {wandb.url}"
