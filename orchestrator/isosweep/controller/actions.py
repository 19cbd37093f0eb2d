"""What a user can do to a sweep once it is launched. Each action returns what to tell them.

Whether a launch continues a sweep or starts one, and under which name.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from isosweep.controller.controller import Controller
from isosweep.controller.running_sweep import RunningSweep
from isosweep.errors import InputError
from isosweep.protocol.operator_api import Accepted, Action, ActionRequest, ActionResult, Submission
from isosweep.protocol.records import OPEN_STATES, Code
from isosweep.search.samplers import Suggestion
from isosweep.search.study import study_names
from isosweep.storage.tables import StoredSweep, StoredTrial

_OWN_DRAWS = 10**12
"""Where the draws for parameters that `enqueue` was not given start, clear of the sweep's own."""

_Action = Callable[[Controller, RunningSweep, ActionRequest], list[str]]
_WANDB_SECONDS = 10
"""How long a sweep's first trials wait for its native W&B sweep, so that their runs can join it as they open."""


def apply_action(controller: Controller, action: Action, instruction: ActionRequest) -> ActionResult:
    if action == "enqueue":
        with controller.sampling:
            return _apply(controller, partial(_enqueue, _sample(controller, instruction)), instruction)
    return _apply(controller, _ACTIONS[action], instruction)


def _sample(controller: Controller, instruction: ActionRequest) -> Suggestion | None:
    """Run the sweep's sampler, outside the lock that reports wait for."""
    with controller.changing():
        run_sampler = controller.sweep(instruction.sweep).search.prepare_sampler()
    return run_sampler() if run_sampler else None


def _apply(controller: Controller, action: _Action, instruction: ActionRequest) -> ActionResult:
    with controller.changing():
        sweep = controller.sweep(instruction.sweep)
        lines = action(controller, sweep, instruction)
        sweep.journal.add(lines[0])
        sweep.end_if_over()
        return ActionResult(
            lines=lines, status=controller.services.reader.status(sweep.name), untidy=sweep.take_untidy()
        )


def _pause(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    if sweep.stored.state not in ("running", "paused"):
        raise InputError(f"Sweep {sweep.name} is {sweep.stored.state}, so there is nothing to pause.")
    sweep.update(state="paused")
    return [f"Paused {sweep.name}: running trials finish, and no other starts until `sweep resume`."]


def _resume(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    if sweep.ended and (limit := sweep.tally.limit_reached(sweep.stored)):
        raise InputError(f"Sweep {sweep.name} has reached its {limit}. Use `sweep extend` or `sweep retry`.")
    _reopen(sweep, "running")
    return [f"Resumed {sweep.name}."]


def _stop(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    if sweep.ended:
        return [f"Sweep {sweep.name} has already ended."]
    sweep.update(state="stopping")
    for trial in list(sweep.tally.queued.values()):
        if not trial.attempts:
            sweep.end_queued(trial, "cancelled")
    return [f"Stopping {sweep.name}: trials that have started finish, and no other starts."]


def _cancel(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    chosen = [_trial(sweep, number) for number in instruction.trials]
    for trial in chosen:
        if trial.has_ended:
            raise InputError(f"Trial {trial.number} is {trial.state}, so there is nothing to cancel.")
    if sweep.ended:
        return [f"Sweep {sweep.name} has already ended."]
    if not chosen:
        sweep.update(state="stopping")
    numbers = {trial.number for trial in chosen or sweep.tally.trials if not trial.has_ended}
    for lease in controller.leases:
        if lease.sweep == sweep.name and lease.number in numbers:
            controller.end(lease, "cancelled", None)
    for number in numbers & sweep.tally.queued.keys():
        sweep.end_queued(sweep.tally.queued[number], "cancelled")
    if chosen:
        return [f"Cancelled trial {', '.join(map(str, sorted(numbers)))} of {sweep.name}."]
    sweep.update(state="cancelled")
    return [f"Cancelled {sweep.name}, and {len(numbers)} trial(s) with it."]


def _retry(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    retried = {trial.retry_of for trial in sweep.tally.trials}
    chosen = [_trial(sweep, number) for number in dict.fromkeys(instruction.trials)] or [
        trial for trial in sweep.tally.trials if trial.state == "failed" and trial.number not in retried
    ]
    if not chosen:
        raise InputError(f"Sweep {sweep.name} has no failed trial that has not been retried.")
    for trial in chosen:
        if trial.state not in ("failed", "cancelled"):
            raise InputError(f"Trial {trial.number} is {trial.state}. Only a failed or cancelled one can be retried.")
    _reopen_for_extras(sweep)
    added = [sweep.add(Suggestion(trial.params, "retry"), trial.number) for trial in chosen]
    return [f"Queued trial {trial.number} of {sweep.name}, a retry of trial {trial.retry_of}." for trial in added]


def _enqueue(
    sampled: Suggestion | None, controller: Controller, sweep: RunningSweep, instruction: ActionRequest
) -> list[str]:
    if not instruction.params:
        raise InputError("Say what to try, as in --set lr=1e-3.")
    given = sweep.space.checked(instruction.params)
    chosen = sweep.search.complete(sampled, _OWN_DRAWS + len(sweep.tally.trials), given)
    for name in given.keys() - chosen.params.keys():
        raise InputError(f"{name} exists only when {sweep.spec.parameters[name].when}. Set that too.")
    _reopen_for_extras(sweep)
    trial = sweep.add(chosen)
    return [f"Queued trial {trial.number} of {sweep.name}: {trial.settings}"]


def _extend(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    spec = sweep.spec
    given: dict[str, Any] = instruction.model_dump(include={"run_cap", "wall_time", "device_hours"}, exclude_none=True)
    if not given:
        raise InputError("Give the new limit: --run-cap, --wall-time or --device-hours.")
    for key, value in given.items():
        before = spec.run_cap if key == "run_cap" else getattr(spec.limits, key)
        if before is not None and value <= before:
            raise InputError(f"{key} is already {before:g}. Give the new total, which must be higher.")
    limits = spec.limits.model_copy(update={key: value for key, value in given.items() if key != "run_cap"})
    spec = spec.model_copy(update={"run_cap": given.get("run_cap", spec.run_cap), "limits": limits})
    if limit := sweep.tally.limit_reached(sweep.stored.model_copy(update={"spec": spec})):
        is_spent = limit == "run_cap" and spec.trial_limit != spec.run_cap
        reason = "tried every cell of its grid" if is_spent else f"reached its {limit}"
        raise InputError(f"Sweep {sweep.name} would still have {reason}, so nothing was changed.")
    sweep.update(spec=spec.model_dump(mode="json"))
    _reopen(sweep, "paused" if sweep.stored.state == "paused" else "running")
    totals = ", ".join(f"{key} {value:g}" for key, value in given.items())
    return [f"Extended {sweep.name}: {totals}. It is {sweep.stored.state}."]


def _mirror(controller: Controller, sweep: RunningSweep, instruction: ActionRequest) -> list[str]:
    """Of two that were made at once, the first is kept."""
    if instruction.wandb is None:
        raise InputError("Say which W&B sweep mirrors this one.")
    sweep.update(wandb=sweep.stored.wandb or instruction.wandb)
    return [f"W&B: {(sweep.stored.wandb or instruction.wandb).url}"]


def _reopen(sweep: RunningSweep, state: str) -> None:
    sweep.update(state=state, error=None, ended_by=None, forgiven=len(sweep.tally.trials))


def _reopen_for_extras(sweep: RunningSweep) -> None:
    """A sweep that the user has ended runs what it is now given, and samples nothing more."""
    reopened = {"stopped": "stopping", "cancelled": "stopping", "finished": "running", "failed": "running"}
    _reopen(sweep, reopened.get(sweep.stored.state, sweep.stored.state))


def _trial(sweep: RunningSweep, number: int) -> StoredTrial:
    if number >= len(sweep.tally.trials):
        raise InputError(f"Sweep {sweep.name} has no trial {number}. `sweep trials` lists them.")
    return sweep.tally.trials[number]


_ACTIONS: dict[Action, _Action] = {
    "pause": _pause,
    "resume": _resume,
    "stop": _stop,
    "cancel": _cancel,
    "retry": _retry,
    "extend": _extend,
    "mirror": _mirror,
}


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
