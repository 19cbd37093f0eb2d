"""Checks that the dashboard shows a sweep only to whoever has its token, and cannot change it."""

import urllib.request
from contextlib import ExitStack

import httpx
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError

from support.dashboard import serving

only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
BROWSER = {"Accept": "text/html,*/*"}


@pytest.fixture
def start(service, database):
    """Gives a function that starts a dashboard, and returns its address."""
    service.submit()
    with ExitStack() as stack:
        yield lambda: stack.enter_context(serving(service.home, database.with_password))


def get(url, **options):
    return httpx.get(url, trust_env=False, **options)


def test_the_dashboard_follows_a_sweep_and_changes_nothing(service, database, start):
    address = start()
    with httpx.Client(base_url=address.copy_with(query=None), trust_env=False) as client:
        assert client.get(address, follow_redirects=True).status_code == 200
        (study,) = client.get("/api/studies").json()["study_summaries"]
        service.complete(service.lease(), 0.25)
        path = f"/api/studies/{study['study_id']}"
        assert [trial["values"] for trial in client.get(path).json()["trials"]] == [[0.25]]
        for guarded in (path, "/page/content"):
            assert {client.request(method, guarded).status_code for method in ("DELETE", "POST", "PUT")} == {405}
            assert client.get(guarded, params=address.params, headers={"Host": "elsewhere.example"}).status_code == 403
    with pytest.raises(DBAPIError, match=r"read-?only"), create_engine(database.read_only).begin() as connection:
        connection.execute(text("DELETE FROM trial_values"))
    assert len(service.study()) == 1


@only_sqlite
def test_every_path_needs_this_dashboards_own_token(start, capfd):
    address, other = start(), start()
    token, others_token = address.params["token"], other.params["token"]
    wrong_queries = [{}, {"token": ""}, {"token": token[:-1]}, {"token": others_token}, {"token": "é"}]
    wrong_cookies = [f"isosweep-token-{address.port}={value}".encode() for value in ("", others_token, "é")]
    own_paths = ("/", "/page/content", "/page/overview", "/page/log", "/page/plotly.js")
    for path in (*own_paths, "/dashboard", "/static/bundle.js", "/favicon.ico", "/api/studies/1", "/csv/1"):
        bare = address.join(path)
        refusals = [get(bare, params=query) for query in wrong_queries]
        refusals += [get(bare, headers={"Cookie": cookie}) for cookie in wrong_cookies]
        for refusal in refusals:
            assert refusal.status_code == 403 and "`sweep dashboard` printed" in refusal.text
            assert token not in refusal.text and "Set-Cookie" not in refusal.headers
        assert get(bare, params={"token": token}).status_code != 403
    assert token not in "".join(capfd.readouterr())


@only_sqlite
def test_a_client_that_keeps_no_cookies_can_use_the_address(start):
    address = start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(str(address)) as page:
        assert b"<title>Sweep s</title>" in page.read() and page.headers["Referrer-Policy"] == "no-referrer"
    assert "Optuna Dashboard" in get(address.copy_with(path="/dashboard")).text
    (study,) = get(address.copy_with(path="/api/studies")).json()["study_summaries"]
    assert study["study_name"] == "s"


@only_sqlite
def test_a_browser_trades_the_token_for_a_cookie_of_the_port_that_it_asked_for(start):
    address = start()
    forwarded = BROWSER | {"Host": "localhost:9000"}
    answer = get(address.copy_with(path="/dashboard/studies/1").copy_add_param("numbers", "0"), headers=forwarded)
    assert answer.headers["Location"] == "http://localhost:9000/dashboard/studies/1?numbers=0"
    cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
    assert cookie.startswith("isosweep-token-9000=") and {"HttpOnly", "SameSite=Lax"} < set(attributes)
    with_others = f'another-app={{"a": [1, 2]}}; {cookie}'
    assert get(address.join("/dashboard"), headers=forwarded | {"Cookie": with_others}).status_code == 200
