"""Copies an earlier sweep's trials into a new one, with their curves and checkpoints, for `sweep launch --from`.

The earlier sweep is left as it is. Each copy has a run id of its own, and so its own W&B run and checkpoint folder.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from isosweep.checkpoints.store import writing_in
from isosweep.controller.controller import Controller
from isosweep.errors import InputError, describe_changes
from isosweep.files import link_or_copy
from isosweep.protocol.operator_api import CheckpointCopy, Submission
from isosweep.protocol.records import OPEN_STATES, new_run_id
from isosweep.search.data_shares import DataShares
from isosweep.search.study import Space
from isosweep.storage.sweep_files import log_paths
from isosweep.storage.tables import INHERITED_SHARE, StoredSweep, StoredTrial
from isosweep.sweepfile.schema import GUIDED_METHODS, Params, Sweep


@dataclass(frozen=True)
class Inheritance:
    """Holds what a new sweep starts with."""

    earlier: StoredSweep
    trials: list[StoredTrial]
    copies_to_make: list[CheckpointCopy]
    """The checkpoints at a `checkpoint_url`, which the launcher must copy since the controller opens no URL."""
    notes: list[str]


def inherit(controller: Controller, submission: Submission) -> Inheritance:
    """Return copies of the earlier trials that lie in the new ranges, and link their files. Nothing else is stored.

    Raises `InputError` if the two sweeps' results cannot be compared. The caller must hold the controller's lock.
    """
    reader = controller.services.reader
    sweep = submission.sweep
    earlier = reader.sweep(submission.from_sweep)
    _require_comparable(earlier, sweep)
    all_trials = reader.trials(earlier.id)
    originals = _select_trials(earlier.spec, sweep, all_trials)

    shares = DataShares(earlier.spec)
    for trial in all_trials:
        shares.observe(trial)
    trials = []
    copies_to_make = []
    for number, original in enumerate(originals):
        trial = _copy_trial(original, number, earlier.spec, sweep, shares.seen_by(original))
        trials.append(trial)
        _link_files(controller, original, trial)
        if trial.checkpoints and sweep.training.checkpoint_url is not None:
            source = original.locate_checkpoints(earlier.spec)
            copies_to_make.append(CheckpointCopy(source=source, target=trial.locate_checkpoints(sweep)))

    name = earlier.spec.name
    paused_count = sum(trial.state == "paused" for trial in trials)
    notes = [f"It starts with {len(trials)} of the {len(all_trials)} trial(s) of {name}. {paused_count} can go on."]
    has_other_code = submission.code and earlier.code and submission.code != earlier.code
    has_other_archive = submission.archive and earlier.archives and submission.archive != earlier.archives[-1]
    if submission.data and earlier.data and submission.data.entries != earlier.data.entries:
        notes.append(f"Warning: same_data has changed since {name}. If that changes results, launch without --from.")
    if has_other_code or has_other_archive:
        notes.append(f"Warning: the code has changed since {name}. If that changes results, launch without --from.")
    return Inheritance(earlier, trials, copies_to_make, notes)


def _require_comparable(earlier: StoredSweep, sweep: Sweep) -> None:
    name = earlier.spec.name
    if sweep.method not in GUIDED_METHODS:
        raise InputError(f"method: {sweep.method} learns nothing from earlier trials. With --from, use freeze_thaw.")
    if earlier.state in OPEN_STATES:
        raise InputError(f"Sweep {name} has not ended. Wait for it, or end it with `sweep stop {name}`.")
    if differences := describe_changes(earlier.spec.keys_that_decide_results, sweep.keys_that_decide_results):
        raise InputError(
            f"The trials of {name} cannot be compared with this sweep's: {differences}. "
            "Make them the same, or launch without --from."
        )


def _select_trials(earlier: Sweep, sweep: Sweep, trials: Sequence[StoredTrial]) -> list[StoredTrial]:
    """Return the trials that say something about their parameters, where the new sweep could have drawn those."""
    space = Space(sweep)
    originals = [trial for trial in trials if trial.repeat_of is None]
    informative = [trial for trial in originals if trial.state in ("complete", "pruned") or trial.cause == "diverged"]
    if not informative:
        raise InputError(f"No trial of {earlier.name} gave a result. Launch without --from.")
    selected = [trial for trial in informative if not any(_misfits(trial.params, sweep, space))]
    if not selected:
        first = informative[0]
        raise InputError(
            f"No trial of {earlier.name} lies in this sweep's ranges. In trial {first.number}, "
            f"{next(_misfits(first.params, sweep, space))}. Pass the same --set values, or launch without --from."
        )
    return selected


def _misfits(params: Params, sweep: Sweep, space: Space) -> Iterator[str]:
    """Yield each reason why the sweep could not have drawn these parameters."""
    for name, value in params.items():
        try:
            space.checked({name: value})
        except InputError:
            yield f"{name} is {value!r}"
    for name in sweep.conditions.active(dict.fromkeys(sweep.parameters) | params):
        if name not in params:
            yield f"there is no {name}"


def _copy_trial(original: StoredTrial, number: int, earlier: Sweep, sweep: Sweep, share: float) -> StoredTrial:
    """Return the trial as the new sweep has it. One that was left paused is paused again, if it can go on there."""
    value_by_step = dict(zip(earlier.steps, original.curve, strict=False))
    curve = [value_by_step[step] for step in takewhile(value_by_step.__contains__, sweep.steps)]
    is_same_kind_of_store = (earlier.training.checkpoint_url is None) == (sweep.training.checkpoint_url is None)
    can_go_on = original.state == "pruned" and original.can_resume and sweep.pauses_trials
    keeps_checkpoints = is_same_kind_of_store and (can_go_on or original.state == "complete")
    changes = {
        "number": number,
        "state": "paused" if can_go_on and keeps_checkpoints else original.state,
        "run_id": new_run_id(),
        "sampler": "inherited",
        "retry_of": None,
        "memo": {INHERITED_SHARE: share},
        "device_seconds": 0,
        "curve": curve,
        "verdicts": {},
        "checkpoints": original.checkpoints if keeps_checkpoints else [],
    }
    return original.model_copy(update=changes)


def _link_files(controller: Controller, original: StoredTrial, copy: StoredTrial) -> None:
    """Give the copy those of the original's logs and checkpoints that are in the state folder."""
    state_dir = controller.state_dir
    store = controller.services.checkpoint_store
    pairs = [(store.path(original.run_id, saved), store.path(copy.run_id, saved)) for saved in copy.checkpoints]
    pairs += zip(log_paths(state_dir, original), log_paths(state_dir, copy), strict=True)
    with writing_in(state_dir):
        for source, target in pairs:
            if source.exists():
                target.parent.mkdir(exist_ok=True)
                link_or_copy(source, target)
