"""Holds the rule for which of a trial's checkpoints are kept. The files of all others are deleted."""

from collections.abc import Sequence

from isosweep.protocol.records import Checkpoint, TrialState

_RESUMABLE_KEPT = {"queued": 2, "running": 2, "paused": 1}
"""How many checkpoints to resume from an unfinished trial keeps."""
_BEST_TRIALS_KEPT = 3
"""How many of a sweep's best trials keep their weights."""


def checkpoints_to_keep(checkpoints: Sequence[Checkpoint], state: TrialState, rank: int = 0) -> list[Checkpoint]:
    """Return the checkpoints that a trial in this state keeps, of those given in the order in which they were saved.

    A queued or running trial keeps the last two to resume from, a paused one the last, and both keep the weights behind
    their value. A complete trial keeps those weights while it is one of the three best; `rank` is its place among them,
    from 0. Others keep nothing.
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
        return [checkpoint for checkpoint in candidates if checkpoint in wanted]
    if state == "complete" and rank < _BEST_TRIALS_KEPT:
        return results[-1:]
    return []
