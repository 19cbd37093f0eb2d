"""A controller and its clients refuse each other unless they have the same protocol number."""

import httpx
import pytest

import isobatch
from isosweep.client import connection
from isosweep.client.errors import WrongServer
from isosweep.controller import app, server


def test_an_agent_or_a_command_with_another_number_is_told_to_upgrade_and_changes_nothing(service, monkeypatch):
    service.submit()
    with monkeypatch.context() as patch:
        patch.setattr(connection, "PROTOCOL", isobatch.PROTOCOL - 1)
        for call in (service.lease, lambda: service.apply_action("cancel")):
            with pytest.raises(WrongServer, match="Upgrade the controller, its agents and this machine"):
                call()
    assert (service.status().state, service.trials()) == ("running", [])
    assert service.lease().number == 0


def test_a_client_that_sends_no_number_is_told_to_upgrade(service):
    headers = {"Authorization": f"Bearer {service.home.stored_token('operator')}"}
    answer = httpx.get(f"{service.url}/v1/ping", headers=headers, trust_env=False)
    assert (answer.status_code, answer.json()["code"]) == (426, "wrong_version")
    assert "Upgrade" in answer.json()["detail"]


def test_a_controller_with_another_number_is_not_believed_even_if_it_answers(service, monkeypatch):
    monkeypatch.setattr(server, "PROTOCOL", 1)
    assert app.PROTOCOL == connection.PROTOCOL
    with pytest.raises(WrongServer, match="another version"):
        service.restart().operator.ping()
