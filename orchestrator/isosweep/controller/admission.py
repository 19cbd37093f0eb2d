"""Whether a launch continues a sweep or starts one, and under which name."""

import time
from itertools import count

from isosweep.controller.controller import Controller
from isosweep.controller.running import RunningSweep
from isosweep.errors import InputError
from isosweep.protocol.operators import Accepted, Submission
from isosweep.protocol.records import OPEN_STATES, Code
from isosweep.search.study import study_names
from isosweep.store.rows import StoredSweep

_WANDB_SECONDS = 10
"""How long a sweep's first trials wait for its native W&B sweep, so that their runs can join it as they open."""


def submit(controller: Controller, submission: Submission) -> Accepted:
    if not submission.sweep.is_runnable:
        raise InputError("The sweep names nothing to run. Give it a program or a recipe.")
    with controller.admitting:
        with controller.changing():
            known = controller.services.reader.names()
            stored, notes = _admit(controller, submission)
            sweep = controller.sweep(stored.spec.name)
            notes += _continued(sweep, submission.code)
            creation = controller.mirror(sweep, is_new=sweep.name not in known)
            sweep.is_held_back = creation is not None and not sweep.tally.trials
            cursor = sweep.journal.cursor
        try:
            note = creation.note(_WANDB_SECONDS) if creation else f"W&B: {stored.wandb and stored.wandb.url}"
        finally:
            sweep.is_held_back = False
        cursor = max(cursor, sweep.journal.position_of(note))  # so that whoever follows the sweep reads it only once
    controller.services.work.notify()
    return Accepted(name=sweep.name, notes=[*notes, note], cursor=cursor)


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
