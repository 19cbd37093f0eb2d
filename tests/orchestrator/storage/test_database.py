"""Tests opening and migrating a database, on SQLite and on PostgreSQL."""

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, insert, text

from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Checkpoint
from isosweep.storage.database import VERSION, VERSION_TABLE, Database, own_database, upgrade
from isosweep.storage.reader import Reader
from isosweep.storage.tables import metadata
from support.service import sweep

CHECKPOINT = {"attempt": 1, "updates": 4, "size": 9, "sha256": "a" * 64, "resumable": True, "is_result": False}


def version_of(database):
    engine = database.engine()
    with engine.connect() as connection:
        version = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    engine.dispose()
    return version


def write_old_database(database, version, trial_count):
    """Write one sweep as a controller of that version did. Trial N has the curve [N, 0.1]; odd ones have weights."""
    engine = database.engine()
    with engine.begin() as connection:
        upgrade(connection, version)
        old = MetaData()
        old.reflect(connection)
        sweep_row = {"id": 1, "name": "s", "family": "s", "fingerprint": "f", "spec": sweep().model_dump(mode="json")}
        sweep_row |= {"state": "running", "forgiven": 0, "created_at": 1, "launched_at": 1}
        connection.execute(insert(old.tables["isosweep_sweeps"]), sweep_row)
        for number in range(trial_count):
            row = dict.fromkeys(["updates", "seconds", "device_seconds", "attempts", "strikes"], 0)
            row |= {"sweep_id": 1, "number": number, "state": "queued", "run_id": f"run{number}", "sampler": "random"}
            row |= {"params": {"x": 0.5}, "metrics": {}, "curve": [number, 0.1]}
            row["checkpoints"] = [CHECKPOINT] if number % 2 else []
            connection.execute(insert(old.tables["isosweep_trials"]), row)
    engine.dispose()


@pytest.mark.parametrize("version", ["0001", "0002", "0003"])
def test_an_older_database_is_read_as_it_is_and_migrated_only_by_its_owner(database, version):
    trial_count = 205  # The migration copies 200 at a time.
    write_old_database(database, version, trial_count)
    with closing(Reader(database)) as early_reader:
        trials = early_reader.trials(early_reader.sweep("s").id)
        assert [trial.curve for trial in trials] == [[number, 0.1] for number in range(trial_count)]
        assert [trial.checkpoints for trial in trials[-2:]] == [[Checkpoint(**CHECKPOINT)], []]
        assert early_reader.status().counts["queued"] == trial_count
        assert version_of(database) == version

        with own_database(database), closing(Reader(database)) as reader:
            assert reader.trials(reader.sweep("s").id) == trials
            assert early_reader.trials(1) == trials
    assert version_of(database) == VERSION


def test_a_checkpoint_from_before_there_were_audits_counts_as_audited(database):
    write_old_database(database, "0003", trial_count=2)
    engine = database.engine()
    with engine.begin() as connection:
        upgrade(connection, "0006")
    engine.dispose()
    with closing(Reader(database)) as early_reader:
        trials = early_reader.trials(1)
        with own_database(database), closing(Reader(database)) as reader:
            assert reader.trials(1) == early_reader.trials(1) == trials
    assert (trials[1].failed_modes, trials[1].checkpoints[0].audit_mark.checkpoint) == (None, CHECKPOINT["updates"])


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


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@h/d", "postgresql://u:secret@x@h/d", "postgresql://u:secret@h:port/d"]
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(InputError) as refusal:
        Database(url)
    assert "secret" not in str(refusal.value)
