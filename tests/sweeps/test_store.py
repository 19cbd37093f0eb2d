"""One suite for both databases."""

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Checkpoint
from isosweep.storage.database import VERSION, VERSION_TABLE, Database, own_database
from isosweep.storage.reader import Reader
from isosweep.storage.tables import metadata
from isosweep.storage.writer import Refused, Writer
from support.service import sweep

ADDED_SINCE_0001 = {
    "sweeps": "labels",
    "trials": "memo applied_lr noise_scale",
    "attempts": "from_update planned_at plan fault",
}


@pytest.fixture
def store(database):
    with own_database(database) as engine, closing(Reader(database)) as reader:
        yield reader, Writer(engine), engine


def version_of(database):
    engine = database.engine()
    with engine.connect() as connection:
        version = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    engine.dispose()
    return version


def test_a_database_of_the_first_version_is_read_as_it_is_and_migrated_only_by_its_owner(database):
    with own_database(database) as engine, closing(Reader(database)):
        writer = Writer(engine)
        trial = writer.add_trial(writer.add_sweep(sweep(), "s", None).id, 0, {"x": 0.5}, "random")
        with engine.begin() as connection:
            for table, columns in ADDED_SINCE_0001.items():
                for column in columns.split():
                    connection.execute(text(f"ALTER TABLE isosweep_{table} DROP COLUMN {column}"))
            connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '0001'"))
        with closing(Reader(database)) as reader:  # while an older controller has it open
            assert reader.trials(reader.sweep("s").id) == [trial] and reader.status().counts["queued"] == 1
        assert version_of(database) == "0001"
    with own_database(database), closing(Reader(database)) as reader:
        assert reader.trials(reader.sweep("s").id) == [trial]
    assert version_of(database) == VERSION


def test_an_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with (
        pytest.raises(InputError, match=r"SQLite 3\.34\.1.*3\.35.*PostgreSQL"),
        own_database(Database(str(tmp_path / "db"))),
    ):
        pass


def test_the_migrations_make_todays_tables_and_a_newer_database_is_left_alone(store, database):
    with store[2].begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (VERSION, [])
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(SweepError, match="newer isosweep"):
        Reader(database)


def test_values_come_back_as_they_went_in(store):
    reader, writer, _ = store
    name, params = "'; DROP TABLE x; -- %s 音声 🎧", {"b": 1.0, "a": [1, None, True, "\0"], "c": 2**70}
    point = Checkpoint(attempt=1, updates=2**40, size=2**41, sha256="a" * 64, resumable=True, is_result=False)
    stored = writer.add_sweep(sweep(name=name), name, {"m": "digest"})
    writer.lease(writer.add_trial(stored.id, 0, params, "random"), "token", name, 1)
    writer.note({"token": {"value": 0.1 + 0.2, "updates": 2**40, "checkpoints": [point], "micro_batch": 8}})
    (trial,) = reader.trials(stored.id)
    assert reader.sweep(name) == stored and stored.spec == sweep(name=name).model_validate(stored.spec.model_dump())
    assert repr((trial.params, trial.value, trial.micro_batch)) == repr((params, 0.1 + 0.2, 8))
    assert (trial.agent, trial.updates, trial.checkpoints) == (name, 2**40, [point])


def test_a_change_from_the_wrong_state_is_refused_whole(store):
    reader, writer, _ = store
    stored = writer.add_sweep(sweep(), "s", None)
    queued = writer.add_trial(stored.id, 0, {}, "random")
    running = writer.lease(queued, "first", "a", 1)
    for wrong in (
        lambda: writer.lease(queued, "second", "b", 1),
        lambda: writer.update_trial(queued, state="cancelled"),
        lambda: writer.update_trial(running, state="cancelled"),
        lambda: writer.note({"first": {"updates": 5}, "unknown": {"updates": 5}}),
    ):
        with pytest.raises(Refused):
            wrong()
    assert (reader.trials(stored.id), reader.attempt("second")) == ([running], None)
    ended = writer.end_attempt("first", "complete", state="complete", value=1.0)
    with pytest.raises(Refused):
        writer.end_attempt("first", "failed", state="failed")
    assert (reader.trials(stored.id), reader.attempt("first").ending, reader.held(stored.id)) == (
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


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@h/d", "postgresql://u:secret@x@h/d", "postgresql://u:secret@h:port/d"]
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(InputError) as refusal:
        Database(url)
    assert "secret" not in str(refusal.value)
