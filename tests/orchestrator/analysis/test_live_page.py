"""Checks what the dashboard answers to its page, while sweeps, the database and the controller come and go."""

import sys

import httpx
import pytest
from sqlalchemy import Engine, event

from isosweep.analysis.dashboard import live_sweep
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Progress, Report
from isosweep.protocol.curves import AttemptCurve
from isosweep.settings import Settings
from isosweep.storage.database import Database
from support import large_sweep
from support.dashboard import serving
from support.service import Service
from support.shell import eventually

only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def ask(address, path, status=200, **query):
    answer = httpx.get(address.copy_with(path=path).copy_merge_params(query), trust_env=False)
    assert answer.status_code == status, answer.text
    return answer.json()


@pytest.fixture(params=["database", "controller"])
def address(request, service, tmp_path_factory):
    settings = service.home
    if request.param == "controller":
        token = service.home.stored_token("operator")
        settings = Settings(home=tmp_path_factory.mktemp("elsewhere"), url=service.url, token=token)
    with serving(settings) as address:
        yield address


@only_sqlite
def test_the_page_gets_each_change_with_the_logs_and_the_agents(service, address):
    def next_content(**query):
        answer = eventually(lambda: (got := ask(address, "/page/content", **known, **query)).get("content") and got)
        known["version"] = answer["version"]
        return {metric["name"]: metric["curves"] for metric in answer["content"]["metrics"]}

    known = {}
    assert "sweep launch" in ask(address, "/page/content")["waiting"]
    service.submit(recipe=None, program="t.py", training={})
    assert next_content() == {"v": []}
    held = service.lease("worker")
    service.report(held.token, Report(step=0, value=0.5, updates=1))
    eventually(lambda: next_content()["v"] == [[0, [1], [0.5]]])
    curves = {f"m{number}": AttemptCurve(axis="step", x=[1, 2], y=[number, 0]) for number in range(9)}
    service.agent.progress(held.token, Progress(curves=curves))
    assert next_content(metric=["m7", "unknown"]) == {
        "v": [[0, [1], [0.5]]],
        "m0": [[0, [1, 2], [0, 0]]],
        "m7": [[0, [1, 2], [7, 0]]],
    }

    overview = ask(address, "/page/overview")
    assert overview["sweeps"] == [{"name": "s", "state": "running"}]
    assert [row[:3] for row in overview["agents"]["rows"]] == [["worker", "running", "s/0"]]
    service.agent.add_log(held.token, 0, b"\x1b[31mred\x1b[0m\n10%\r100%\n")
    piece = ask(address, "/page/log", sweep="s", trial=0, attempt=1, offset=0)
    assert (piece["text"], piece["trial_has_ended"]) == ("red\n100%\n", False)
    assert "has no trial 5" in ask(address, "/page/log", 404, sweep="s", trial=5, attempt=1, offset=0)["problem"]
    assert "needs offset" in ask(address, "/page/log", 404, sweep="s", trial=0, attempt=1, offset=-1)["problem"]
    assert "no sweep named 'other'" in ask(address, "/page/content", 404, sweep="other")["problem"]


@only_sqlite
def test_no_curve_is_read_again_until_its_trial_has_changed(service, monkeypatch):
    def record(connection, cursor, statement, parameters, *_):
        if "FROM isosweep_reports" in statement or "FROM isosweep_curves" in statement:
            reads.append(parameters)

    monkeypatch.setattr(live_sweep, "_REST_FACTOR", 0)
    reads = []
    service.submit(run_cap=9)
    for number in range(3):
        service.complete(service.lease(), number)
    event.listen(Engine, "before_cursor_execute", record)
    try:
        with serving(service.home) as address:
            version = ask(address, "/page/content")["version"]
            assert reads
            reads.clear()
            assert ask(address, "/page/content", version=version) == {"version": version} and reads == []
            service.complete(service.lease(), 3)
            reads.clear()
            assert "content" in ask(address, "/page/content", version=version)
            assert reads == [(1,), (1, 3)]  # The sweep's own metric, and the other curves of only the new trial.
    finally:
        event.remove(Engine, "before_cursor_execute", record)


def test_it_starts_before_the_database_and_says_when_that_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna_dashboard", None)  # As without the extra.
    file = tmp_path / "sweeps.db"
    with pytest.raises(InputError, match="does not exist"), serving(Settings(home=tmp_path), str(file)):
        pass
    with serving(Settings(home=tmp_path)) as address:
        assert "waiting" in ask(address, "/page/content") and not file.exists()
        large_sweep.store(Database(str(file)), count=3)
        assert ask(address, "/page/content")["content"]["name"] == "large"
        overview = ask(address, "/page/overview")
        assert not overview["hasOptuna"] and "No controller is running" in overview["agents"]["notes"][0]
        assert "[dashboard]" in ask(address, "/dashboard", 404)["problem"]

        stored = file.read_bytes()
        file.write_bytes(b"damaged" * 1000)
        assert "Cannot use the database" in ask(address, "/page/content", 503, sweep="large")["problem"]
        file.write_bytes(stored)
        assert ask(address, "/page/content", sweep="large")["content"]["name"] == "large"


@only_sqlite
def test_through_a_controller_it_needs_the_operators_token_and_says_when_that_is_gone(database, tmp_path):
    with Service(tmp_path, database) as service:
        service.submit()
        remote = {"home": tmp_path / "elsewhere", "url": service.url}
        as_agent = Settings(**remote, token=service.home.stored_token("agent"))
        with pytest.raises(InputError, match="refused the token"), serving(as_agent):
            pass
        with serving(Settings(**remote, token=service.home.stored_token("operator"))) as address:
            assert not ask(address, "/page/overview")["hasOptuna"]
            service.__exit__()
            assert "Cannot reach the controller" in ask(address, "/page/content", 503, sweep="s")["problem"]
