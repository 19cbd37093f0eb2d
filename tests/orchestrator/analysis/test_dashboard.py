"""Checks that the dashboard shows a sweep, and cannot change it."""

import threading

import httpx
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError

from isosweep.analysis import dashboard


def test_the_dashboard_follows_a_sweep_and_changes_nothing(service, database):
    service.submit()
    with dashboard.make_server(database, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert server.server_address[0] == "127.0.0.1"
        with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False) as client:
            assert client.get("/", follow_redirects=True).status_code == 200
            (study,) = client.get("/api/studies").json()["study_summaries"]
            service.complete(service.lease(), 0.25)
            path = f"/api/studies/{study['study_id']}"
            assert [trial["values"] for trial in client.get(path).json()["trials"]] == [[0.25]]
            assert {client.request(method, path).status_code for method in ("DELETE", "POST", "PUT")} == {405}
            assert client.get(path, headers={"Host": "elsewhere.example"}).status_code == 403
        server.shutdown()
    with pytest.raises(DBAPIError, match=r"read-?only"), create_engine(database.read_only).begin() as connection:
        connection.execute(text("DELETE FROM trial_values"))
    assert len(service.study()) == 1
