"""What only PostgreSQL can do to a controller: restart under it, and be reached by another in the meantime."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psycopg
import pytest

from isosweep.client.errors import Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agent_api import AgentInfo, Heartbeat
from isosweep.storage.database import Database, DatabaseInUse, own_database
from isosweep.storage.writer import Writer
from support.postgres import pooled
from support.service import sweep
from support.shell import eventually

pytestmark = pytest.mark.service


@pytest.fixture
def database(postgres):
    return Database(postgres.new_database())


def test_a_restart_longer_than_a_lease_expires_nothing(service, postgres, caplog):
    service.restart(lease_seconds=2).submit(run_cap=1)
    held, beat = service.lease(), Heartbeat(agent=AgentInfo(id="a", name="a"))

    def delivered():
        service.agent.heartbeat(held.token, beat)
        with suppress(Unreachable):
            return service.complete(held)

    postgres.crash()
    try:
        deadline = time.monotonic() + 3
        eventually(lambda: delivered() or time.monotonic() > deadline)
        assert httpx.get(f"{service.url}/healthz", trust_env=False).status_code == 503
    finally:
        with ThreadPoolExecutor() as pool:  # Heartbeats go on during its recovery, as an agent's do.
            starting = pool.submit(postgres.start)
            eventually(lambda: service.agent.heartbeat(held.token, beat) and starting.done())
        starting.result()
    assert eventually(delivered).trial.attempts == 1 and [trial.value for trial in service.study()] == [1.0]
    assert "Cannot use the database" in caplog.text and postgres.password not in caplog.text


def test_a_controller_that_was_replaced_during_a_restart_can_write_nothing(database, postgres):
    with own_database(database) as old:
        postgres.crash(), postgres.start()
        with own_database(database), pytest.raises(DatabaseInUse):
            Writer(old).add_sweep(sweep(), "s", None)


def test_the_password_is_in_no_output_or_command_line(shell, postgres):
    url = postgres.new_database()
    done = [shell.run("launch", shell.toy_sweep(), "--db", url, "--port=0", "--detach")]
    assert not any(postgres.password in " ".join(process.cmdline()) for process in shell.processes())
    done.append(shell.run("serve", "--db", url, env={"SWEEP_HOME": str(shell.folder / "other")}, status=1))
    done.append(shell.run("launch", "toy.yaml", "--db", f"{url}x", status=2))
    done.append(shell.run("status", "--db", url.replace("sweep:", "wrong:"), status=1))
    done += [shell.run("cancel"), shell.run("status")]
    assert "Another controller" in done[1].stderr and "cancelled" in done[-1].stdout
    logs = [path.read_text() for path in (shell.home / "logs").glob("*.log")]
    assert not [text for text in (*logs, *(d.stdout + d.stderr for d in done)) if postgres.password in text]


@pytest.mark.parametrize("round_robin", [0, 1])
def test_a_pooler_in_transaction_mode_is_refused_and_is_left_holding_no_lock(postgres, round_robin):
    with pooled(postgres, "transaction", round_robin) as url:
        with psycopg.connect(url) as first, psycopg.connect(url) as second, psycopg.connect(url) as third:
            for connection in (first, second, third):  # so that the pooler has several server processes
                connection.execute("SELECT 1")
        with pytest.raises(InputError, match="pool_mode to session"), own_database(Database(url)):
            pass
        with psycopg.connect(url) as connection:
            query = (
                "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database WHERE datname = current_database()"
            )
            assert connection.execute(f"{query} AND locktype = 'advisory'").fetchone() == (0,)


def test_a_pooler_in_session_mode_holds_the_lock(postgres):
    with pooled(postgres, "session") as url, own_database(Database(url)) as engine:
        assert Writer(engine).add_sweep(sweep(), "s", None).spec.name == "s"
        with pytest.raises(DatabaseInUse), own_database(Database(url)):
            pass
