"""Tests tokens, the limits on requests, and TLS."""

import json
import stat
import subprocess
import sys

import httpx
import pytest

from isobatch import PROTOCOL
from isosweep.client.agent_client import AgentClient
from isosweep.client.operator_client import OperatorClient
from isosweep.controller.listen import Listen
from isosweep.errors import InputError
from isosweep.protocol.records import CLIENT_HEADER
from isosweep.settings import Settings
from isosweep.storage.database import Database
from support.service import sweep


@pytest.fixture
def database(tmp_path):
    return Database(str(tmp_path / "sweeps.db"))


def caller(service, role):
    headers = {"Authorization": f"Bearer {service.home.stored_token(role)}"} if role else {}
    return httpx.Client(base_url=service.url, trust_env=False, headers=headers | {CLIENT_HEADER: str(PROTOCOL)})


def test_every_route_needs_a_token_and_an_agents_reaches_only_its_own(service):
    with caller(service, None) as anyone, caller(service, "agent") as agent:
        paths = anyone.get("/openapi.json").json()["paths"]
        routes = [(method, path.replace("{action}", "cancel")) for path in paths for method in paths[path]]
        assert {anyone.request(*route).status_code for route in routes if "/v1/" in route[1]} == {401}
        forbidden = {path for method, path in routes if agent.request(method, path).status_code == 403}
    assert forbidden == {
        f"/v1/{name}"
        for name in [
            "sweeps",
            "actions/cancel",
            "code/{digest}",
            "feed",
            "log",
            "wandb-history",
            "sync-manifest",
            "sweep-history",
            "metric-curves",
            "checkpoints",
            "checkpoint",
        ]
    }
    for name in ("operator.token", "agent.token", "controller.json"):
        assert stat.S_IMODE((service.home.home / name).stat().st_mode) == 0o600
    with pytest.raises(InputError, match="refused the token"):
        OperatorClient(Settings(home=service.home.home, token="wrong"), service.url).status(None)


def test_an_agent_cannot_read_a_file_of_a_trial_that_it_does_not_hold(service):
    service.submit()
    mine, theirs = service.lease("a"), service.lease("b")
    service.upload(theirs, 1, b"weights")
    for name in ("attempt1-update1.ckpt", f"../{theirs.checkpoints.folder}/attempt1-update1.ckpt", "../../agent.token"):
        with pytest.raises(FileNotFoundError):
            list(service.agent.checkpoint(mine.token, name))


def test_names_reach_no_path_and_the_recipe_is_not_imported(service, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    service.submit(name="../../escaped", recipe="planted:build")
    service.upload(held := service.lease("../../escaped"), 1, b"weights")
    service.agent.add_log(held.token, 0, b"output")
    service.complete(held)
    assert "planted" not in sys.modules
    assert not [*tmp_path.rglob("*escaped*"), *tmp_path.parent.glob("escaped*"), *tmp_path.parents[1].glob("escaped*")]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"description": "x" * 2**21}, 413, "at most 2 MiB"),
        ({"parameters": {"x": {"value": nested(200)}}}, 413, "nested at most 32"),
        ({"parameters": {f"x{n}": {"value": n} for n in range(1001)}}, 422, "at most 1000 parameters"),
        ({"parameters": {"x" * 600: {"value": 1}}}, 422, "too long"),
        ({"training": {"budget": {"updates": 1}, "checkpoint_url": "ftp://me:secret@host/"}}, 422, "envvar"),
        ({"description": '[{\\"' * 500, "parameters": {"x": {"value": nested(20)}}}, 200, "Starting"),
    ],
)
def test_input_past_a_limit_is_refused_and_not_repeated(service, change, status, message):
    body = json.dumps({"sweep": sweep().model_dump(mode="json") | change}).encode()
    with caller(service, "operator") as operator:
        for content in (body, iter([body])):  # with and without a stated length
            answer = operator.post("/v1/sweeps?", content=content, headers={"Content-Type": "application/json"})
            assert answer.status_code == status and "secret" not in answer.text and len(answer.text) < 1000
            assert message in answer.text or "Continuing" in answer.text
            assert status == 200 or answer.json()["code"] == "bad_input"


def test_tls_is_verified(service, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=sweep", "-addext", "subjectAltName=DNS:localhost"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run(command, check=True, capture_output=True)
    service.restart(listen=Listen(port=0, certificate=certificate, key=key)).submit()
    named = service.url.replace("127.0.0.1", "localhost")

    def elsewhere(url, ca):
        return AgentClient(Settings(home=tmp_path / "other", token=service.home.stored_token("agent"), ca=ca), url)

    assert elsewhere(named, certificate).ping().startswith("https://")
    for client in (elsewhere(named, None), elsewhere(service.url, certificate)):
        with pytest.raises(InputError, match="not trusted"):
            client.ping()
    with pytest.raises(InputError, match="PEM files that belong together"):
        service.restart(listen=Listen(port=0, certificate=certificate))
