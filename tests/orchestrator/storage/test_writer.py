"""Tests that changes are stored whole or not at all, on SQLite and on PostgreSQL."""

import pytest
from sqlalchemy import select

from isosweep.protocol.agent_api import Report
from isosweep.protocol.records import Checkpoint
from isosweep.storage.tables import reports
from isosweep.storage.writer import StateConflictError
from support.service import sweep


def test_values_come_back_as_they_went_in(store):
    reader, writer, _ = store
    name, params = "'; DROP TABLE x; -- %s 音声 🎧", {"b": 1.0, "a": [1, None, True, "\0"], "c": 2**70}
    point = Checkpoint(attempt=1, updates=2**40, size=2**41, sha256="a" * 64, resumable=True, is_result=False)
    stored = writer.add_sweep(sweep(name=name), name, {"m": "digest"})
    running = writer.start_attempt(writer.add_trial(stored.id, 0, params, "random"), "token", name, 1)
    changes = {"value": 0.1 + 0.2, "updates": 2**40, "checkpoints": [point], "micro_batch": 8}
    writer.update_running([(running, "token", changes)])
    (trial,) = reader.trials(stored.id)
    assert reader.sweep(name) == stored and stored.spec == sweep(name=name).model_validate(stored.spec.model_dump())
    assert repr((trial.params, trial.value, trial.micro_batch)) == repr((params, 0.1 + 0.2, 8))
    assert (trial.agent, trial.updates, trial.checkpoints) == (name, 2**40, [point])


def test_a_change_from_the_wrong_state_is_refused_whole(store):
    reader, writer, _ = store
    stored = writer.add_sweep(sweep(), "s", None)
    queued = writer.add_trial(stored.id, 0, {}, "random")
    running = writer.start_attempt(queued, "first", "a", 1)
    for wrong in (
        lambda: writer.start_attempt(queued, "second", "b", 1),
        lambda: writer.update_trial(queued, state="cancelled"),
        lambda: writer.update_trial(running, state="cancelled"),
        lambda: writer.update_running([(running, "first", {"updates": 5}), (running, "unknown", {"updates": 5})]),
    ):
        with pytest.raises(StateConflictError):
            wrong()
    assert (reader.trials(stored.id), reader.attempt("second")) == ([running], None)
    ended = writer.end_attempt(running, "first", "complete", state="complete", value=1.0)
    with pytest.raises(StateConflictError):
        writer.end_attempt(running, "first", "failed", state="failed")
    assert (reader.trials(stored.id), reader.attempt("first").ending, reader.open_attempts(stored.id)) == (
        [ended],
        "complete",
        [],
    )


@pytest.mark.parametrize(("goal", "best"), [("minimize", 1), ("maximize", 0)])
def test_the_best_is_the_first_of_the_best_complete_trials(store, goal, best):
    reader, writer, _ = store
    stored = writer.add_sweep(sweep(metric={"name": "v", "goal": goal}), "s", None)
    for number, (state, value) in enumerate([("complete", 2), ("complete", -1), ("complete", -1), ("pruned", -9)]):
        writer.update_trial(writer.add_trial(stored.id, number, {}, "random"), state=state, value=value)
    assert (reader.status().best.number, reader.status().counts["complete"]) == (best, 3)


def test_a_report_is_a_row_with_its_updates_and_its_verdict(store):
    reader, writer, engine = store
    stored = writer.add_sweep(sweep(), "s", None)
    trial = writer.start_attempt(writer.add_trial(stored.id, 0, {}, "random"), "token", "a", 1)
    trial = writer.add_report(trial, "token", Report(step=0, value=2.5, updates=10), "continue")
    trial = writer.add_report(trial, "token", Report(step=1, value=1.5, updates=20), "prune")
    with pytest.raises(StateConflictError):
        writer.add_report(trial, "another token", Report(step=2, value=0, updates=30), "continue")
    with engine.connect() as connection:
        rows = connection.execute(select(reports).order_by(reports.c.step)).all()
    assert [tuple(row) for row in rows] == [(trial.id, 0, 2.5, 10, "continue"), (trial.id, 1, 1.5, 20, "prune")]
    assert reader.trials(stored.id) == [trial] and trial.verdicts == {1: "prune"}
