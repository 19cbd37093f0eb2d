"""Carries out what a user asks for: submitting a sweep, and pausing, stopping, retrying, repeating or extending it."""

import time
from collections.abc import Callable
from functools import partial

import optuna

from isosweep.controller.controller import Controller
from isosweep.controller.inheritance import inherit
from isosweep.controller.repeats import choose_leaders, missing_repeats
from isosweep.controller.running_sweep import RunningSweep
from isosweep.errors import InputError
from isosweep.protocol.operator_api import Accepted, Action, ActionRequest, ActionResult, CheckpointCopy, Submission
from isosweep.protocol.records import OPEN_STATES, SweepState
from isosweep.search.samplers import Suggestion
from isosweep.search.state import Timestamp
from isosweep.storage.code_store import CodeStore
from isosweep.storage.tables import StoredSweep, StoredTrial
from isosweep.sweepfile.sections import Repeat
from isosweep.sweepfile.size_limits import absurd_limits

_WANDB_WAIT_SECONDS = 10
"""How long a sweep's first trials wait for its native W&B sweep, so that their runs can join it as they open."""
_FIRST_ENQUEUE_DRAW = 10**12
"""Where the random draws start for parameters that `enqueue` was not given, far from the sweep's own draws."""

_Handler = Callable[[Controller, RunningSweep, ActionRequest], list[str]]
"""Carries out one action inside the controller's lock, and returns the lines to show to the user."""


def submit(controller: Controller, submission: Submission) -> Accepted:
    """Start the submitted sweep, or continue it if it was launched before and has not ended."""
    if not submission.sweep.is_runnable:
        raise InputError("The sweep names nothing to run. Give it a program or a recipe.")
    with controller.submit_lock:
        _require_archive(controller, submission)
        with controller.locked():
            earlier_names = controller.services.reader.sweep_names()
            stored, start_notes, copies = _find_or_add_sweep(controller, submission)
            sweep = controller.load_sweep(stored.spec.name)
            launch_notes = _record_launch(sweep, submission)
            if sweep.stored.state == "paused" and sweep.stored.error is not None:  # It had paused by itself.
                _reopen(sweep, "running")
            if sweep.stored.state == "paused" and not copies:
                launch_notes.append("It is paused. `sweep resume` lets it go on.")
            is_new = sweep.name not in earlier_names
            creator = controller.create_wandb_sweep(sweep, is_new)
            sweep.is_waiting_for_wandb = creator is not None and (is_new or not sweep.trials)
            cursor = sweep.events.cursor
        try:
            if creator is not None:
                wandb_note = creator.wait_for_note(_WANDB_WAIT_SECONDS)
            else:
                wandb_note = f"W&B: {stored.wandb and stored.wandb.url}"
        finally:
            sweep.is_waiting_for_wandb = False
        # The note is also an event, and whoever follows the sweep should read it only once.
        cursor = max(cursor, sweep.events.position_of(wandb_note))
    controller.services.work_changed.notify()
    notes = [*start_notes, *launch_notes, wandb_note]
    return Accepted(name=sweep.name, notes=notes, cursor=cursor, copies_to_make=copies)


def apply_action(controller: Controller, action: Action, request: ActionRequest) -> ActionResult:
    """Apply an action to a sweep. Raises `InputError`, and changes nothing, if the action does not fit the sweep."""
    if action != "enqueue":
        return _run_handler(controller, _HANDLERS[action], request)
    with controller.sampler_lock:
        with controller.locked():
            run_sampler = controller.load_sweep(request.sweep).search.prepare_sampler()
        sampled = run_sampler() if run_sampler else None  # This is slow, so it is outside the lock.
        return _run_handler(controller, partial(_enqueue, sampled), request)


def _find_or_add_sweep(
    controller: Controller, submission: Submission
) -> tuple[StoredSweep, list[str], list[CheckpointCopy]]:
    """Return the sweep to run, lines that tell the user how it starts, and the copies that the launcher must make."""
    services = controller.services
    wanted = submission.sweep
    namesakes = services.reader.sweeps_launched_as(wanted.name)
    identical = [sweep for sweep in namesakes if sweep.fingerprint == wanted.fingerprint]
    unfinished = [sweep for sweep in identical if sweep.state in OPEN_STATES]
    if unfinished and not submission.new:
        note = f"Continuing sweep {unfinished[0].spec.name}, which had not ended."
        if submission.from_sweep is not None:
            note += " It keeps the trials that it has, and --from adds none. To start again from those, add --new."
        return unfinished[0], [note], []

    taken = {*services.reader.sweep_names(), *optuna.get_all_study_names(services.studies)}
    name = wanted.name
    suffix = 1
    while name in taken:
        suffix += 1
        name = f"{wanted.name}-{suffix}"

    if name == wanted.name:
        reason = ""
    elif submission.new:
        reason = ", because of --new"
    elif identical:
        reason = f", because {identical[0].spec.name} has ended"
    elif namesakes:
        reason = f", because the file or --set values differ from those of {namesakes[0].spec.name}"
    else:
        reason = f", because the database already has a study named {wanted.name}"
    note = f"Starting sweep {name}{reason}."
    archives = [submission.archive] if submission.archive else None
    if submission.from_sweep is None:
        return services.writer.add_sweep(wanted, name, submission.code, archives=archives), [note], []

    inherited = inherit(controller, submission)
    state = "paused" if inherited.copies_to_make else "running"
    stored = services.writer.add_sweep(
        wanted, name, submission.code, inherited.trials, state=state, labels=inherited.earlier.labels, archives=archives
    )
    return stored, [note, *inherited.notes], inherited.copies_to_make


def _require_archive(controller: Controller, submission: Submission) -> None:
    if submission.archive is None:
        is_missing = submission.sweep.ship_code or submission.sweep.runs_pickled_function
    else:
        is_missing = not CodeStore(controller.state_dir).path(submission.archive).exists()
    if is_missing:
        raise InputError("The sweep's code has not been uploaded. Launch it again, with its function if it has one.")


def _record_launch(sweep: RunningSweep, submission: Submission) -> list[str]:
    """Store the launch's time, code and data, and return any warnings.

    Agents must match the code of the latest launch, so that a bug can be mended in mid-sweep. The data may be replaced
    only until a trial has started.
    """
    before = sweep.stored
    code = submission.code
    changed = []
    if code and before.code:
        changed = sorted(name for name in code.keys() | before.code.keys() if code.get(name) != before.code.get(name))
    archives = before.archives or []
    if submission.archive is not None:
        if archives[-1:] not in ([], [submission.archive]):
            changed.append("what is shipped")
        archives = [*(digest for digest in archives if digest != submission.archive), submission.archive]
    data = (before.data or submission.data) if sweep.trials else (submission.data or before.data)
    code = before.code if code is None else code
    imports = submission.imports or before.imports
    sweep.update(launched_at=time.time(), code=code, archives=archives or None, data=data, imports=imports)

    notes = []
    if data and submission.data and data.entries != submission.data.entries:
        notes.append(
            "Warning: same_data here is not what this sweep began with, and an agent that has it takes no trial. "
            "If it was meant to change, start afresh with --new."
        )
    if changed:
        notes.append(
            f"Warning: the code has changed ({', '.join(changed[:5])}), and trials use the new from now on. "
            "If that changes results, start afresh with --new."
        )
    return notes


def _run_handler(controller: Controller, handler: _Handler, request: ActionRequest) -> ActionResult:
    with controller.locked():
        sweep = controller.load_sweep(request.sweep)
        lines = handler(controller, sweep, request)
        sweep.events.add("action", lines[0])
        sweep.end_if_over()
        status = controller.services.reader.status(sweep.name)
        return ActionResult(lines=lines, status=status, folders_to_clean=sweep.take_pending_cleanups())


def _pause(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    if sweep.stored.state not in ("running", "paused"):
        raise InputError(f"Sweep {sweep.name} is {sweep.stored.state}, so there is nothing to pause.")
    sweep.update(state="paused")
    return [f"Paused {sweep.name}: running trials finish, and no other starts until `sweep resume`."]


def _resume(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    limit = sweep.limit_reached(Timestamp.now())
    if sweep.has_ended and limit:
        raise InputError(f"Sweep {sweep.name} has reached its {limit}. Use `sweep extend` or `sweep retry`.")
    _reopen(sweep, "running")
    return [f"Resumed {sweep.name}."]


def _stop(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    if sweep.has_ended:
        return [f"Sweep {sweep.name} has already ended."]
    sweep.update(state="stopping")
    for trial in list(sweep.index.queued.values()):
        if not trial.attempts:
            sweep.end_queued_trial(trial, controller.scheduler.on_cancel(trial))
    return [f"Stopping {sweep.name}: trials that have started finish, and no other starts."]


def _cancel(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    """Cancel the trials that the request names, or else the whole sweep."""
    chosen = [_find_trial(sweep, number) for number in request.trials]
    for trial in chosen:
        if trial.has_ended:
            raise InputError(f"Trial {trial.number} is {trial.state}, so there is nothing to cancel.")
    if sweep.has_ended:
        return [f"Sweep {sweep.name} has already ended."]

    if chosen:
        numbers = {trial.number for trial in chosen}
        _cancel_trials(controller, sweep, numbers)
        controller.services.work_changed.notify()  # A cancelled leader leaves its data to others.
        return [f"Cancelled trial {', '.join(map(str, sorted(numbers)))} of {sweep.name}."]
    sweep.update(state="stopping")
    numbers = {trial.number for trial in sweep.trials if not trial.has_ended}
    _cancel_trials(controller, sweep, numbers)
    sweep.update(state="cancelled")
    return [f"Cancelled {sweep.name}, and {len(numbers)} trial(s) with it."]


def _cancel_trials(controller: Controller, sweep: RunningSweep, numbers: set[int]) -> None:
    # Paused trials go first, since they would be pruned once no other trial is left.
    for number in sorted(numbers & sweep.index.paused.keys()):
        sweep.end_paused_trial(sweep.trials[number], controller.scheduler.on_cancel(sweep.trials[number]))
    for lease in controller.leases:
        if lease.sweep == sweep.name and lease.number in numbers:
            controller.cancel_attempt(lease)
    for number in numbers:
        trial = sweep.trials[number]
        if not trial.has_ended:
            sweep.end_queued_trial(trial, controller.scheduler.on_cancel(trial))


def _retry(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    """Queue a copy of each trial that the request names, or else of each failed trial that has no copy yet."""
    if request.trials:
        chosen = [_find_trial(sweep, number) for number in dict.fromkeys(request.trials)]
    else:
        retried = {trial.retry_of for trial in sweep.trials}
        chosen = [trial for trial in sweep.trials if trial.state == "failed" and trial.number not in retried]
    if not chosen:
        raise InputError(f"Sweep {sweep.name} has no failed trial that has not been retried.")
    for trial in chosen:
        if trial.state not in ("failed", "cancelled"):
            raise InputError(f"Trial {trial.number} is {trial.state}. Only a failed or cancelled one can be retried.")
    _reopen_for_extra_trials(sweep)
    added = []
    for trial in chosen:
        copy = Suggestion(trial.params, "retry", budget=trial.budget, repeat_of=trial.repeat_of, seed=trial.seed)
        added.append(sweep.add_trial(copy, retry_of=trial.number))
    return [f"Queued trial {trial.number} of {sweep.name}, a retry of trial {trial.retry_of}." for trial in added]


def _enqueue(
    sampled: Suggestion | None, controller: Controller, sweep: RunningSweep, request: ActionRequest
) -> list[str]:
    """Queue a trial with the request's parameters. The others come from `sampled`, or else at random."""
    if not request.params:
        raise InputError("Say what to try, as in --set lr=1e-3.")
    given = sweep.space.checked(request.params)
    suggestion = sweep.search.complete(sampled, _FIRST_ENQUEUE_DRAW + len(sweep.trials), given)
    for name in given:
        if name not in suggestion.params:
            raise InputError(f"{name} exists only when {sweep.spec.parameters[name].when}. Set that too.")
    _reopen_for_extra_trials(sweep)
    trial = sweep.add_trial(suggestion)
    return [trial.with_varied_settings(f"Queued trial {trial.number} of {sweep.name}", sweep.spec)]


def _repeat(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    """Store the request's `repeat` with the sweep, and queue the repeats at once if the search has ended."""
    if sweep.spec.metric is None:
        raise InputError(f"Sweep {sweep.name} has no metric, so it has no best trials to repeat.")
    if sweep.stored.state == "stopping":
        raise InputError(f"Sweep {sweep.name} is stopping. Run this again once it has stopped.")
    repeat = request.repeat or Repeat()
    spec = sweep.spec.model_copy(update={"repeat": repeat})
    if not sweep.has_ended:
        sweep.update(spec=spec.model_dump(mode="json"))
        return [f"When its search ends, {sweep.name} repeats its best {repeat.top} with {repeat.seeds} new seeds each."]

    leaders = choose_leaders(spec, sweep.trials, repeat.top)
    if not leaders:
        raise InputError(f"No trial of {sweep.name} has completed with a value, so there is nothing to repeat.")
    repeats = missing_repeats(spec, sweep.trials)
    if not repeats:
        return [f"{sweep.name} has these repeats already. Raise --top or --seeds, or `sweep retry` any that failed."]
    sweep.update(spec=spec.model_dump(mode="json"))
    _reopen_for_extra_trials(sweep)
    lines = [sweep.add_repeats(repeats)]
    if len(leaders) < repeat.top:
        lines.append(f"Only {len(leaders)} setting(s) ran to the end of the budget, so no more are repeated.")
    return lines


def _extend(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    """Raise the sweep's limits, if that lets it sample again."""
    given = request.model_dump(include={"run_cap", "wall_time", "device_hours", "full_trials"}, exclude_none=True)
    if not given:
        raise InputError("Give the new limit: --run-cap, --full-trials, --wall-time or --device-hours.")
    for key, value in given.items():
        previous = sweep.spec.run_cap if key == "run_cap" else getattr(sweep.spec.limits, key)
        if previous is not None and value <= previous:
            raise InputError(f"{key} is already {previous:g}. Give the new total, which must be higher.")

    new_limits = dict(given)
    run_cap = new_limits.pop("run_cap", sweep.spec.run_cap)
    limits = sweep.spec.limits.model_copy(update=new_limits)
    spec = sweep.spec.model_copy(update={"run_cap": run_cap, "limits": limits})
    for location, problem in absurd_limits(spec):
        if location[-1] in given:
            raise InputError(f"{location[-1]}: {problem}")
    if limit := sweep.limit_reached(Timestamp.now(), spec):
        is_grid_exhausted = limit == "run_cap" and spec.trial_limit == spec.trial_limits.get("grid")
        reason = "tried every cell of its grid" if is_grid_exhausted else f"reached its {limit}"
        raise InputError(f"Sweep {sweep.name} would still have {reason}, so nothing was changed.")

    sweep.update(spec=spec.model_dump(mode="json"))
    _reopen(sweep, "paused" if sweep.stored.state == "paused" else "running")
    totals = ", ".join(f"{key} {value:g}" for key, value in given.items())
    return [f"Extended {sweep.name}: {totals}. It is {sweep.stored.state}."]


def _set_wandb_sweep(controller: Controller, sweep: RunningSweep, request: ActionRequest) -> list[str]:
    """Store the native W&B sweep that `sweep sync` has made. Of two that were made at once, the first is kept."""
    if request.wandb is None:
        raise InputError("Say which W&B sweep mirrors this one.")
    wandb_sweep = sweep.stored.wandb or request.wandb
    sweep.update(wandb=wandb_sweep)
    return [f"W&B: {wandb_sweep.url}"]


def _reopen(sweep: RunningSweep, state: SweepState) -> None:
    """Put the sweep in this state, and count none of its failures so far against it."""
    sweep.update(state=state, error=None, ended_by=None, forgiven=len(sweep.trials))


def _reopen_for_extra_trials(sweep: RunningSweep) -> None:
    """Let the sweep run the trials that it is now given. One that the user has ended samples nothing more."""
    state = sweep.stored.state
    if state in ("stopped", "cancelled"):
        state = "stopping"
    elif state in ("finished", "failed"):
        state = "running"
    _reopen(sweep, state)


def _find_trial(sweep: RunningSweep, number: int) -> StoredTrial:
    if number >= len(sweep.trials):
        raise InputError(f"Sweep {sweep.name} has no trial {number}. `sweep trials` lists them.")
    return sweep.trials[number]


_HANDLERS: dict[Action, _Handler] = {
    "pause": _pause,
    "resume": _resume,
    "stop": _stop,
    "cancel": _cancel,
    "retry": _retry,
    "extend": _extend,
    "repeat": _repeat,
    "set-wandb-sweep": _set_wandb_sweep,
}
