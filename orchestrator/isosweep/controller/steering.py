"""What a user can do to a sweep once it is launched. Each action returns what to tell them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from isosweep.controller.controller import Controller
from isosweep.controller.running import RunningSweep
from isosweep.errors import InputError
from isosweep.protocol.operators import Action, Done, Instruction
from isosweep.search.sampler import Suggestion
from isosweep.store.rows import StoredTrial

_OWN_DRAWS = 10**12
"""Where the draws for parameters that `enqueue` was not given start, clear of the sweep's own."""

_Action = Callable[[Controller, RunningSweep, Instruction], list[str]]


def steer(controller: Controller, action: Action, instruction: Instruction) -> Done:
    if action == "enqueue":
        with controller.sampling:
            return _apply(controller, partial(_enqueue, _sample(controller, instruction)), instruction)
    return _apply(controller, _ACTIONS[action], instruction)


def _sample(controller: Controller, instruction: Instruction) -> Suggestion | None:
    """Run the sweep's sampler, outside the lock that reports wait for."""
    with controller.changing():
        run_sampler = controller.sweep(instruction.sweep).search.prepare_sampler()
    return run_sampler() if run_sampler else None


def _apply(controller: Controller, action: _Action, instruction: Instruction) -> Done:
    with controller.changing():
        sweep = controller.sweep(instruction.sweep)
        lines = action(controller, sweep, instruction)
        sweep.journal.add(lines[0])
        sweep.end_if_over()
        return Done(lines=lines, status=controller.services.reader.status(sweep.name), untidy=sweep.take_untidy())


def _pause(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
    if sweep.stored.state not in ("running", "paused"):
        raise InputError(f"Sweep {sweep.name} is {sweep.stored.state}, so there is nothing to pause.")
    sweep.update(state="paused")
    return [f"Paused {sweep.name}: running trials finish, and no other starts until `sweep resume`."]


def _resume(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
    if sweep.ended and (limit := sweep.tally.limit_reached(sweep.stored)):
        raise InputError(f"Sweep {sweep.name} has reached its {limit}. Use `sweep extend` or `sweep retry`.")
    _reopen(sweep, "running")
    return [f"Resumed {sweep.name}."]


def _stop(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
    if sweep.ended:
        return [f"Sweep {sweep.name} has already ended."]
    sweep.update(state="stopping")
    for trial in list(sweep.tally.queued.values()):
        if not trial.attempts:
            sweep.end_queued(trial, "cancelled")
    return [f"Stopping {sweep.name}: trials that have started finish, and no other starts."]


def _cancel(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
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


def _retry(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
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
    sampled: Suggestion | None, controller: Controller, sweep: RunningSweep, instruction: Instruction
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


def _extend(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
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


def _mirror(controller: Controller, sweep: RunningSweep, instruction: Instruction) -> list[str]:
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
