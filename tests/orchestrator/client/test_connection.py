"""What an agent's client makes of answers that are not the controller's."""

import pytest

from isosweep.client.agent_client import AgentClient
from isosweep.client.errors import LeaseLost, Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agent_api import AgentInfo, Heartbeat
from isosweep.storage.database import Database
from support.proxy import ANSWERS, Proxy
from support.service import checkpoint, request

HEARTBEAT = Heartbeat(agent=AgentInfo(id="a", name="a"))


@pytest.fixture
def database(tmp_path):
    return Database(str(tmp_path / "sweeps.db"))


@pytest.mark.parametrize("dropped_headers", [(), ("isosweep-controller",)])
def test_every_answer_of_a_proxy_may_be_retried_and_the_controllers_own_refusals_stay_final(service, dropped_headers):
    service.submit()
    with Proxy(service.url) as proxy:
        proxy.dropped_headers = dropped_headers
        client = AgentClient(service.home, proxy.url)
        assignment = client.lease(request()).assignment
        for answer in ANSWERS:
            proxy.fault = lambda *_, answer=answer: answer
            with pytest.raises(Unreachable):
                client.heartbeat(assignment.token, HEARTBEAT)
            with pytest.raises(Unreachable):
                client.upload(assignment.token, checkpoint(assignment, 1, b"x"), [b"x"])
        proxy.fault = lambda *_: "200"
        with pytest.raises(Unreachable):  # The proxy's page must not be taken for a damaged checkpoint.
            list(client.checkpoint(assignment.token, "attempt1-update1.ckpt"))
        proxy.fault = lambda *_: None
        with pytest.raises(FileNotFoundError):
            list(client.checkpoint(assignment.token, "attempt1-update1.ckpt"))
        with pytest.raises(LeaseLost):
            client.heartbeat("another token", HEARTBEAT)
        with pytest.raises(InputError, match="refused the token"):
            AgentClient(service.home.model_copy(update={"token": "wrong"}), proxy.url).ping()
