"""Holds the rule for which of a trial's checkpoints are kept. The files of all others are deleted."""

from collections.abc import Sequence

from isosweep.protocol.records import Checkpoint, TrialState, TrialT

_RESUMABLE_KEPT = {"queued": 2, "running": 2, "paused": 1}
"""How many resumable checkpoints an unfinished trial keeps, by its state."""
_BEST_TRIALS_KEPT = 3
"""How many of a sweep's best trials keep their weights."""


def beaten_trials(ranked: Sequence[TrialT]) -> list[TrialT]:
    """Return those of the complete trials, given with the best first, that no longer keep their weights.

    The three best keep them. So does the best repeat of each leader, since any leader may turn out to be the best.
    """
    originals = [trial for trial in ranked if trial.repeat_of is None]
    beaten = originals[_BEST_TRIALS_KEPT:]
    leaders_seen = set()
    for trial in ranked:
        if trial.repeat_of in leaders_seen:
            beaten.append(trial)
        elif trial.repeat_of is not None:
            leaders_seen.add(trial.repeat_of)
    return beaten


def checkpoints_to_keep(checkpoints: Sequence[Checkpoint], state: TrialState) -> list[Checkpoint]:
    """Return the checkpoints that a trial in this state keeps, of those given in the order in which they were saved.

    A queued or running trial keeps the last two to resume from, a paused one the last, and both keep the weights behind
    their value. Both also keep what a failed audit would take them back to: the last audited checkpoint, and the
    weights behind the value that they had then. A complete trial keeps the weights behind its value until it is beaten.
    Others keep nothing.
    """
    if not checkpoints:
        return []

    # One that is no earlier than the newest comes from an attempt that could not be resumed.
    newest = checkpoints[-1]
    candidates = [checkpoint for checkpoint in checkpoints if checkpoint.updates < newest.updates]
    candidates.append(newest)

    results = [checkpoint for checkpoint in candidates if checkpoint.is_result]
    resumable = [checkpoint for checkpoint in candidates if checkpoint.resumable]
    if state in _RESUMABLE_KEPT:
        wanted = resumable[-_RESUMABLE_KEPT[state] :] + results[-1:]
        last_audited = newest.audit_mark.checkpoint
        for kind in (resumable, results):
            wanted += [checkpoint for checkpoint in kind if checkpoint.updates <= last_audited][-1:]
        return [checkpoint for checkpoint in candidates if checkpoint in wanted]
    if state == "complete":
        return results[-1:]
    return []
