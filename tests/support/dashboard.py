"""Serves the dashboard in a thread of this process."""

import threading
from contextlib import contextmanager

import httpx

from isosweep.analysis.dashboard.server import make_server
from isosweep.operations.live_source import open_live_source


@contextmanager
def serving(settings, database=None):
    """Gives the dashboard's address, with its token."""
    server, address = make_server(open_live_source(settings, database), 0)
    assert server.server_address[0] == "127.0.0.1"
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield httpx.URL(address)
        finally:
            server.shutdown()
