"""Which servers a client accepts, and that the others are sent nothing."""

import hashlib
import ssl
import stat

import httpx
import pytest

from isosweep.client.agent_client import AgentClient
from isosweep.client.errors import Unreachable, WrongServer
from isosweep.controller.listen import Listen
from isosweep.errors import InputError
from isosweep.settings import Settings
from isosweep.storage.database import Database
from support.impostor import Impostor
from support.tunnel import Tunnel

OPEN = Listen("0.0.0.0", port=0)
NO_TLS = Listen("0.0.0.0", port=0, no_tls=True)
OTHER_HOST = "127.1"
"""A short form of 127.0.0.1, which the client takes for the name of another machine."""


@pytest.fixture
def database(tmp_path):
    return Database(str(tmp_path / "sweeps.db"))


@pytest.fixture
def service(service, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return service.restart(listen=OPEN)


@pytest.fixture
def impostor(tmp_path):
    with Impostor(tmp_path / "impostor") as server:
        yield server


def certificate_of(service):
    return service.home.home / "certificate" / "controller.pem"


def pinned(service, url):
    der = ssl.PEM_cert_to_DER_cert(certificate_of(service).read_text())
    return f"{url}/sha256={hashlib.sha256(der).hexdigest()}"


def elsewhere(service, url, **variables):
    """A client that has the token, and another state folder."""
    settings = Settings(home=service.home.home / "other", token=service.home.stored_token("agent"), **variables)
    return AgentClient(settings, url)


@pytest.mark.parametrize("host", ["localhost", OTHER_HOST])
def test_the_pin_or_the_certificates_file_verifies_the_controller_under_any_address(service, host):
    with Tunnel(service.url) as tunnel:
        url = f"https://{tunnel.address}".replace("127.0.0.1", host)
        assert elsewhere(service, pinned(service, url)).ping() == url
        assert elsewhere(service, url, ca=certificate_of(service)).ping() == url
        with pytest.raises(InputError, match=r"not trusted.*/sha256=.*SWEEP_CA"):
            elsewhere(service, url).ping()
    assert tunnel.sent and service.home.stored_token("agent").encode() not in tunnel.sent


def test_the_certificate_passes_strict_checks_under_the_name_for_monitoring(service):
    context = ssl.create_default_context(cafile=certificate_of(service))
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with httpx.Client(verify=context, trust_env=False) as http:
        assert "isosweep_agents" in http.get(f"{service.url}/metrics", extensions={"sni_hostname": "isosweep"}).text


def test_the_key_is_private_and_lasts_until_it_is_deleted(service):
    key, url = service.home.home / "tls.key", pinned(service, "")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert [file.read_text().count("BEGIN") for file in certificate_of(service).parent.iterdir()] == [1]
    with Tunnel(service.url) as tunnel:
        by_pin = elsewhere(service, f"https://{tunnel.address}{url}")
        by_file = elsewhere(service, f"https://{tunnel.address}", ca=certificate_of(service))
        local = service.agent
        for _ in range(2):
            assert by_pin.ping() and by_file.ping()
            tunnel.lead_to(service.restart(listen=OPEN).url)
        local.ping()
        key.unlink()
        tunnel.lead_to(service.restart(listen=OPEN).url)
        for client in (by_pin, by_file, local):
            with pytest.raises(Unreachable):
                client.ping()
        assert by_file.ping() and local.ping()  # These have read of the new certificate.
        with pytest.raises(WrongServer, match="has a new key"):
            by_pin.ping()
    key.write_text(key.read_text()[:100])
    with pytest.raises(InputError, match="delete it to get a new key"):
        service.restart(listen=OPEN)


def test_stopping_does_not_wait_for_an_idle_client(service, capfd):
    idle = service.agent
    idle.ping()
    service.restart(listen=OPEN)
    assert capfd.readouterr().err == ""  # uvicorn reports a wait that has timed out.


@pytest.mark.parametrize("route", ["forwarded port", "http proxy", "https proxy"])
def test_another_certificate_is_sent_nothing_at_first_or_on_a_later_connection(service, impostor, route, monkeypatch):
    context = impostor.context if route == "https proxy" else None
    with Tunnel(impostor.url, is_proxy=route.endswith("proxy"), context=context) as tunnel:
        url = f"https://{tunnel.address}"
        if tunnel.is_proxy:
            monkeypatch.setenv("https_proxy", f"{route.split()[0]}://{tunnel.address}")
            monkeypatch.setenv("no_proxy", "")
            monkeypatch.setenv("SSL_CERT_FILE", str(impostor.certificate.key_file))  # The system trusts the impostor.
            url = f"https://{OTHER_HOST}:{impostor.server_address[1]}"
        client = elsewhere(service, pinned(service, url))
        with pytest.raises(InputError, match="not the one that the URL pins"):
            client.ping()
        tunnel.lead_to(service.url)
        client.ping()
        tunnel.lead_to(impostor.url)
        for _ in range(2):  # OpenSSL refuses the first, and the comparison with the pin the second.
            with pytest.raises(WrongServer, match="not the one that the URL pins"):
                client.ping()
        tunnel.lead_to(service.url)
        client.ping()
        assert impostor.received == b""

        tunnel.lead_to(impostor.url)
        with pytest.raises(Unreachable):
            elsewhere(service, f"{url}/sha256={impostor.certificate.pin}").ping()
        assert service.home.stored_token("agent").encode() in impostor.received


def test_a_plain_url_is_told_of_tls_before_the_token_is_sent(service):
    token = service.home.stored_token("agent").encode()
    with Tunnel(service.url) as tunnel:
        url = f"http://{tunnel.address}"
        client = elsewhere(service, url.replace("127.0.0.1", OTHER_HOST))
        with pytest.raises(InputError, match=r"speaks TLS\. Use the https:// URL"):
            client.ping()
        assert b"GET /v1/ping" in tunnel.sent and token not in tunnel.sent
        with pytest.raises(InputError, match="speaks TLS"):
            elsewhere(service, url).ping()
        tunnel.sent.clear()
        tunnel.lead_to(service.restart(listen=NO_TLS).url)
        client.ping()
        assert token in tunnel.sent


def test_a_pin_never_falls_back_to_plain_http(service):
    pin = pinned(service, "")
    with Tunnel(service.restart(listen=NO_TLS).url) as tunnel:
        for url, message in [
            (f"http://{tunnel.address}{pin}", "Write https://"),
            (f"https://{tunnel.address}{pin}", "does not speak TLS"),
            (f"https://{tunnel.address}{pin[:-1]}", "Copy the whole URL"),
        ]:
            with pytest.raises(InputError, match=message):
                elsewhere(service, url).ping()
    assert b"HTTP" not in tunnel.sent


def test_a_clusters_agents_get_the_pin_or_the_certificate(service):
    token, url = service.home.stored_token("agent"), pinned(service, service.url)
    assert service.agent.credentials() == (pinned(service, service.server.address.public_url), token, None)
    assert AgentClient(service.home, service.url).credentials() == (url, token, None)
    assert elsewhere(service, url).credentials() == (url, token, None)
    by_file = elsewhere(service, service.url, ca=certificate_of(service))
    assert by_file.credentials() == (service.url, token, certificate_of(service).read_text())
