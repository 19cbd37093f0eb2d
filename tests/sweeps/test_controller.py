"""A real controller on a real socket and database, called as an agent would call it."""

import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import optuna
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from isosweep.client import Client, LeaseLost
from isosweep.controller.server import DatabaseInUse, Server
from isosweep.errors import InputError, SweepError
from isosweep.home import Home
from isosweep.protocol import LeaseRequest, Outcome, Progress, Report, Submission
from isosweep.store.database import VERSION, VERSION_TABLE, open_database
from isosweep.store.tables import metadata
from isosweep.sweepfile.schema import Sweep
from support.shell import eventually

DONE = Outcome(state="complete", value=1.0)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    return Home(home=tmp_path)


@contextmanager
def controller(home):
    with Server(home, None, 0, None) as server, server.serving():
        yield Client(home)


def submit(client, new=False, **keys):
    values = {"name": "s", "recipe": "m:f", "method": "random", "metric": {"name": "v"}, "run_cap": 2}
    values |= {"parameters": {"x": {"min": 0.0, "max": 1.0}}, "training": {"budget": {"updates": 1}}}
    return client.submit(Submission(sweep=Sweep(**values | keys), new=new))


def lease(client, agent="a", **request):
    return client.lease(LeaseRequest(agent=agent, precisions=["32-true"], **request)).assignment


def study(home):
    return optuna.load_study(study_name="s", storage=home.default_database)


def test_tokens_are_required_and_private(home):
    with controller(home):
        url = home.address().url
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{url}/v1/status", trust_env=False).status_code == 401
        with pytest.raises(InputError, match="refused the token"):
            lease(Client(Home(home=home.home, token="wrong"), url))
        agent = Client(Home(home=home.home, token=home.stored_token("agent")), url)
        assert lease(agent) is None
        with pytest.raises(InputError, match="operator's token"):
            submit(agent)
    for name in ("operator.token", "agent.token", "controller.json"):
        assert stat.S_IMODE((home.home / name).stat().st_mode) == 0o600


def test_waiting_agents_share_out_exactly_the_cap(home):
    with controller(home) as client, ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(lease, Client(home), f"a{n}", wait=60, exit_when_done=True) for n in range(6)]
        submit(client, run_cap=4)
        eventually(lambda: sum(future.done() for future in waiting) == 4, seconds=30)
        leases = [future.result() for future in waiting if future.done()]
        assert sorted(assignment.number for assignment in leases) == [0, 1, 2, 3]
        assert [client.finish(assignment.token, DONE).done for assignment in leases] == [False, False, False, True]
        assert sum(future.result(30) is None for future in waiting) == 2


def test_an_expired_lease_is_the_same_trial_again_and_its_old_token_changes_nothing(home):
    home.lease_seconds = 1
    with controller(home) as client:
        submit(client, run_cap=1)
        first = lease(client)
        second = lease(client, "b", wait=60)
        client.finish(second.token, DONE)
        assert (second.number, second.params, second.tracking) == (first.number, first.params, first.tracking)
        for late in (
            lambda: client.progress(first.token, Progress(updates=9)),
            lambda: client.report(first.token, Report(step=0, value=-5, updates=1)),
            lambda: client.finish(first.token, Outcome(state="complete", value=-5)),
        ):
            with pytest.raises(LeaseLost):
                late()
        client.finish(second.token, DONE)  # as when the first reply was lost
        (trial,) = client.trials("s")
    assert (trial.state, trial.value, trial.attempts, trial.agent, trial.updates) == ("complete", 1.0, 2, "b", 0)
    assert [(trial.value, trial.intermediate_values) for trial in study(home).trials] == [(1.0, {})]


def test_a_restart_keeps_leases_and_brings_the_study_up_to_date(home):
    with Server(home, None, 0, None) as server, server.serving():
        client = Client(home)
        submit(client)
        first, second = lease(client), lease(client)
        server.controller.store.end_attempt(first.token, "complete", value=3.0)  # a crash before the study was told
    with controller(home) as client:
        assert "Continuing sweep s" in submit(client).notes[0]
        assert lease(client) is None
        client.finish(second.token, DONE)
        assert client.status(None).state == "finished"
    assert [trial.value for trial in study(home).trials] == [3.0, 1.0]


def test_a_new_name_comes_with_its_reason(home):
    with controller(home) as client:
        submit(client, run_cap=1)
        assert submit(client, run_cap=1).name == "s"
        client.finish(lease(client).token, DONE)
        assert submit(client, run_cap=1).notes[0] == "Starting sweep s-2, because s has ended."
        assert "s-3, because the file or --set values differ" in submit(client, seed=1).notes[0]
        assert "s-4, because of --new" in submit(client, seed=1, new=True).notes[0]
        with pytest.raises(InputError, match="no sweep named 't'"):
            client.status("t")


def test_a_trial_goes_only_to_a_device_that_has_its_precision(home):
    with controller(home) as client:
        submit(client, training={"budget": {"updates": 1}, "precision": "bf16-mixed"})
        assert lease(client) is None
        assert client.lease(LeaseRequest(agent="b", precisions=["bf16-mixed"])).assignment.number == 0


def test_reaching_the_target_ends_the_sweep(home):
    with controller(home) as client:
        submit(client, run_cap=9, metric={"name": "v", "target": 1.5})
        for value in (2.0, 1.0):
            client.finish(lease(client).token, Outcome(state="complete", value=value))
        assert (lease(client), client.status(None).state, client.status(None).best.number) == (None, "finished", 1)


def test_a_second_controller_is_refused(home):
    with controller(home), pytest.raises(DatabaseInUse), Server(home, None, 0, None):
        pass


def test_the_migrations_make_todays_tables_and_a_newer_database_is_left_alone(tmp_path):
    with open_database(str(tmp_path / "x.db")).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (VERSION, [])
    with closing(sqlite3.connect(tmp_path / "x.db")) as connection, connection:
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(SweepError, match="newer isosweep"):
        open_database(str(tmp_path / "x.db"))
