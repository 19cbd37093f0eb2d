"""Checks that the agents' token reads no text that has come from a trial, by any route."""

from typing import get_args

import httpx
import pytest

from isobatch import PROTOCOL
from isosweep.client.operator_client import OperatorClient
from isosweep.controller import agents_view
from isosweep.protocol.agent_api import Outcome, Progress, Report, Rollback
from isosweep.protocol.records import CLIENT_HEADER, LOG_TAIL, AuditMark, Cause, SweepStatus, TrialRecord
from isosweep.settings import Settings
from isosweep.storage.database import Database
from support.commands import Commands
from support.service import request

MARKER = "from-the-trial"
ERROR = f"ValueError: {MARKER}{LOG_TAIL}{MARKER}"
ROLLBACK = Rollback(audit_mark=AuditMark(checkpoint=-1, iterations=0), failed_modes=["step"])
OUTCOMES = {cause: Outcome(state="failed", cause=cause, error=ERROR) for cause in get_args(Cause)} | {
    "inexact": Outcome(state="failed", cause="too_big", error=ERROR, fits_inexactly=True),
    "rollback": Outcome(state="released", error=ERROR, rollback=ROLLBACK),
    "no value": Outcome(state="complete", instead_of_value=MARKER),
    "best": Outcome(state="complete", value=1, instead_of_value=MARKER),
}


@pytest.fixture
def database(tmp_path):
    return Database(str(tmp_path / "sweeps.db"))


def routes_with_marker(service, role, attempt_token):
    """Call every GET route in the schema about trial 0, and return those whose answers hold the marker."""
    headers = {"Authorization": f"Bearer {service.home.stored_token(role)}", CLIENT_HEADER: str(PROTOCOL)}
    query = {"sweep": "s", "trial": 0, "attempt": 1, "after": 0, "name": "attempt1-update1.ckpt"}
    with httpx.Client(base_url=service.url, trust_env=False, headers=headers) as client:
        paths = [path for path, methods in client.get("/openapi.json").json()["paths"].items() if "get" in methods]
        answers = {
            path: client.get(path.format(digest="0" * 64), params=query, headers={"Attempt-Token": attempt_token})
            for path in paths
        }
    assert not [path for path, answer in answers.items() if answer.status_code == 422], "add its arguments to `query`"
    return {path.removeprefix("/v1/") for path, answer in answers.items() if MARKER in answer.text}


def with_agents_token(service):
    return OperatorClient(Settings(home=service.home.home, token=service.home.stored_token("agent")), service.url)


@pytest.mark.parametrize("ending", OUTCOMES)
def test_no_route_gives_the_agents_token_what_a_trial_printed_raised_or_noted(service, ending):
    service.submit()
    held, other = service.lease("a"), service.lease("b")
    service.agent.progress(held.token, Progress(note=MARKER, plan=MARKER))
    service.report(held.token, Report(step=0, value=1, updates=1))
    service.upload(held, 1, MARKER.encode())
    for kind in ("log", "history"):
        service.agent.add_log(held.token, 0, MARKER.encode(), kind)
    assert MARKER in service.agent.finish(held.token, OUTCOMES[ending]).trial.summary("v")  # Its own agent prints it.

    assert routes_with_marker(service, "agent", other.token) == set()
    assert routes_with_marker(service, "agent", held.token) == set()
    expected = {"trials", "log", "feed", "wandb-history"}
    expected |= {"agent": {"agents"}, "storage": {"status"}, "best": {"status"}}.get(ending, set())
    assert routes_with_marker(service, "operator", other.token) >= expected
    assert "operator's token" in with_agents_token(service).trials(None)[0].error

    reply = service.agent.lease(request("c", memory=2**40))
    assert MARKER not in reply.model_dump_json()
    if reply.assignment:
        assert MARKER not in service.upload(reply.assignment, 2, b"weights").model_dump_json()
        assert MARKER not in service.complete(reply.assignment).model_dump_json()


def test_an_outcome_that_is_sent_again_does_not_get_a_later_attempts_error(service):
    service.submit()
    service.fail(first := service.lease("a"), "killed", "its own")
    service.fail(service.lease("b"), error=ERROR)
    assert service.trials()[0].error == ERROR
    assert service.fail(first, "killed", "its own").error == "its own"


def test_the_commands_show_the_agents_token_the_kind_of_ending(service):
    service.submit(run_cap=1)
    service.fail(service.lease(), "diverged", ERROR)
    service.restart()  # The errors now come only from the tables.
    agent, operator = (
        Commands(service.home.home, SWEEP_URL=service.url, SWEEP_TOKEN=service.home.stored_token(role))
        for role in ("agent", "operator")
    )
    for command, words in (("trials", "trial 0 failed: It diverged."), ("status", "The sweep has failed.")):
        shown = agent.text(command)
        assert f"{words} The details need the operator's token." in shown and MARKER not in shown
        assert MARKER in operator.text(command)


def test_each_field_is_either_listed_for_the_agents_token_or_known_to_be_withheld():
    assert set(TrialRecord.model_fields) - set(agents_view._TRIAL_FIELDS) == {"error"}
    assert set(SweepStatus.model_fields) - set(agents_view._STATUS_FIELDS) == {"error", "best"}
