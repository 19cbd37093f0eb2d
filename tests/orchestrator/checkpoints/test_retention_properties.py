"""Checks that a trial which drops checkpoints as it goes can still do all that it could if it had kept every one."""

from hypothesis import given
from hypothesis import strategies as st

from isosweep.checkpoints.retention import checkpoints_to_keep
from isosweep.protocol.records import Checkpoint
from support.properties import seeded

KINDS = [(True, False), (True, True), (False, True)]
"""Whether a checkpoint is resumable, and whether it is a result. Agents send none that is neither."""


@st.composite
def histories(draw):
    """Return the checkpoints of one run. Between two of them, an audit may vouch for all that were saved before."""
    is_audited = draw(st.booleans())
    saved = []
    last_audited = -1
    for updates in range(1, draw(st.integers(1, 10)) + 1):
        if draw(st.booleans()):
            last_audited = updates - draw(st.integers(0, 1))
        resumable, is_result = draw(st.sampled_from(KINDS))
        checkpoint = Checkpoint(
            attempt=1,
            updates=updates,
            size=1,
            sha256="0" * 64,
            resumable=resumable,
            is_result=is_result,
            audited_checkpoint=last_audited if is_audited else None,
        )
        saved.append(checkpoint)
    return saved


def kept_while_running(saved):
    """Apply the rule after each save, as the controller does."""
    kept = []
    for checkpoint in saved:
        kept = checkpoints_to_keep([*kept, checkpoint], "running")
    return kept


def newest(saved, kind, how_many=1):
    """Return the updates of the newest checkpoints that are `resumable`, or that have `is_result`."""
    updates = [checkpoint.updates for checkpoint in saved if getattr(checkpoint, kind)]
    return set(sorted(updates, reverse=True)[:how_many])


def needed_to_go_on(saved, resumable_count):
    """Return the updates of what is needed to resume, to give a result, and to do both after a failed audit."""
    last_audited = saved[-1].audited_checkpoint
    exact = [checkpoint for checkpoint in saved if last_audited is None or checkpoint.updates <= last_audited]
    without_rollback = newest(saved, "resumable", resumable_count) | newest(saved, "is_result")
    after_rollback = newest(exact, "resumable") | newest(exact, "is_result")
    return without_rollback | after_rollback


@seeded(80)
@given(histories())
def test_each_state_keeps_just_what_it_would_choose_from_all_checkpoints_ever_saved(saved):
    needed_by_state = {
        "running": needed_to_go_on(saved, resumable_count=2),
        "queued": needed_to_go_on(saved, resumable_count=2),
        "paused": needed_to_go_on(saved, resumable_count=1),
        "complete": newest(saved, "is_result"),
        "pruned": set(),
        "failed": set(),
        "cancelled": set(),
    }

    for state, needed in needed_by_state.items():
        kept = checkpoints_to_keep(kept_while_running(saved), state)
        assert [checkpoint.updates for checkpoint in kept] == sorted(needed), state


@seeded(40)
@given(histories(), histories())
def test_a_trial_that_starts_again_keeps_nothing_of_its_first_run(first_run, second_run):
    second_run = [checkpoint.model_copy(update={"attempt": 2}) for checkpoint in second_run]

    assert kept_while_running(first_run + second_run) == kept_while_running(second_run)
