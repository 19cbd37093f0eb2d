"""Which stored state `attach` finds, when `TrialCallback` saves, and how it stops."""

from unittest import mock

import pytest

from isosweep.script.lightning.attach import TrialCallback, attach
from isosweep.script.session import PAUSE, PREEMPT, PRUNE, TrialStopped
from isosweep.trial.messages import StopRequest


def start(request=None, other_ranks_vote=(False, None), received_sigterm=False, unsaved=()):
    """Return a callback, its session and its trainer, after one update on each of two ranks."""
    session = mock.Mock(progress=0, checkpoint_every=3600)
    session.stop_request.return_value = request
    trainer = mock.Mock(sanity_checking=False)
    trainer.all_gather_object = lambda item: [item, other_ranks_vote if isinstance(item, tuple) else item]
    trainer.global_step = trainer.stats.audited_updates = 1
    callback = TrialCallback(session, mock.Mock(received_sigterm=received_sigterm, unsaved=unsaved))
    callback.on_train_start(trainer, None)
    session.progress = 1
    return callback, session, trainer


def test_it_saves_once_after_a_validation():
    callback, session, trainer = start()
    callback.on_train_batch_start(trainer, None)
    assert session.save_checkpoint.call_count == 0
    callback.on_validation_end(trainer, None)
    for session.progress in (2, 3):
        callback.on_train_batch_start(trainer, None)
    assert session.save_checkpoint.call_count == 1


@pytest.mark.parametrize(
    ("options", "is_pruned"),
    [
        ({"request": StopRequest.PREEMPT}, False),
        ({"request": "a request of a later version"}, False),
        ({"request": StopRequest.PAUSE}, False),
        ({"request": StopRequest.PREEMPT, "unsaved": ["Model.batches"]}, False),
        ({"received_sigterm": True}, False),
        ({"other_ranks_vote": (False, StopRequest.PREEMPT)}, False),
        ({"request": StopRequest.PRUNE}, True),
        ({"request": StopRequest.PREEMPT, "other_ranks_vote": (True, StopRequest.PRUNE)}, True),
    ],
)
def test_a_stop_request_on_any_rank_stops_all_and_saves_unless_it_prunes(options, is_pruned):
    callback, session, trainer = start(**options)
    with pytest.raises(TrialStopped) as stopped:
        callback.on_train_batch_start(trainer, None)
    assert (stopped.value.code, stopped.value.is_pruned) == (143, is_pruned)
    assert session.save_checkpoint.called is not is_pruned


@pytest.mark.parametrize(("unsaved", "has_saved"), [(["Model.batches"], True), ([], False)])
def test_it_does_not_pause_unless_the_checkpoint_holds_the_whole_run(unsaved, has_saved):
    callback, session, trainer = start(StopRequest.PAUSE, unsaved=unsaved)
    session.save_checkpoint.return_value = has_saved
    callback.on_train_batch_start(trainer, None)
    assert session.forbid_pause.called and not session.begin_pause.called


def test_a_program_spells_stop_requests_as_the_agent_does():
    assert tuple(StopRequest) == (PREEMPT, PRUNE, PAUSE)


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [
        ({"Reporter": "ours"}, {"isosweep": "ours"}),
        ({"_Keeper": "ours", "Reporter": "the user's"}, {"isosweep": "ours", "Reporter": "the user's"}),
        ({"isosweep": "ours", "Reporter": "the user's"}, {"isosweep": "ours", "Reporter": "the user's"}),
    ],
)
def test_the_sessions_state_is_found_under_each_key_that_checkpoints_have_stored(stored, loaded):
    resume = mock.Mock(saved_callback_states=stored)
    trainer = mock.Mock(callbacks=["the trainer's", "the user's"])
    callback = attach(trainer, mock.Mock(), resume, position=1)
    assert (callback.state_key, stored) == ("isosweep", loaded)
    assert trainer.callbacks[:3] == ["the trainer's", resume, callback]
