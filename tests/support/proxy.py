"""A reverse proxy on a slow link, which can be told to answer for the server behind it.

As a program, it takes the address to listen on, the server's URL and a file that names its fault while it exists.
"""

import http.client
import sys
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from support.serving import ServedInThread

_PAGE = ("text/html", b"<html><body>This is the proxy.</body></html>")
ANSWERS = {
    **{str(status): (status, *_PAGE) for status in (200, 302, 401, 403, 404, 408, 409, 413, 429, 502, 503, 507)},
    "200 json": (200, "application/json", b'{"status": "maintenance"}'),
    "404 json": (404, "application/json", b'{"detail": "No route matched."}'),
    "429 json": (429, "application/json", b'{"detail": "Slow down."}'),
}
_PER_HOP = ("connection", "content-length", "transfer-encoding", "expect")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True  # unless the answer gets through
        with suppress(OSError, ValueError, http.client.HTTPException):
            body, proxy = self._body(), self.server
            time.sleep(proxy.delay)
            fault = "413" if len(body) > proxy.body_limit else proxy.fault(self.command, self.path)
            if fault is None:
                status, headers, content = self._forward(body)
            else:
                status, kind, content = ANSWERS[fault]
                headers = [("Content-Type", kind), ("Location", "/login"), ("Content-Length", len(content))]
                proxy.refused += 1
            time.sleep(proxy.delay)
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)
            self.close_connection = False

    do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _forward(self, body):
        sent = {name: value for name, value in self.headers.items() if name.lower() not in _PER_HOP}
        with closing(http.client.HTTPConnection(self.server.target, timeout=90)) as connection:
            connection.request(self.command, self.path, body, sent)
            response = connection.getresponse()
            content = response.read()
        length = response.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        dropped = (*_PER_HOP, *self.server.dropped_headers)
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
        return response.status, [*headers, ("Content-Length", length)], content

    def log_message(self, *arguments):
        pass


class Proxy(ServedInThread, ThreadingHTTPServer):
    """`fault` gets a request's method and path, and returns a key of `ANSWERS`, or None to pass the request on."""

    def __init__(self, target, delay=0.0, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.target, self.delay = urlsplit(target).netloc, delay
        self.url = f"http://{address[0]}:{self.server_port}"
        self.fault, self.refused = lambda method, path: None, 0
        self.body_limit, self.dropped_headers = float("inf"), ()

    def server_bind(self):
        """Without the look-up of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, *arguments):
        """Clients are killed in mid-request."""


def _fault_in(file):
    with suppress(FileNotFoundError):
        return file.read_text() or None
    return None


if __name__ == "__main__":
    host, port, target, delay, fault_file = sys.argv[1:]
    proxy = Proxy(target, float(delay), (host, int(port)))
    proxy.fault = lambda method, path: _fault_in(Path(fault_file))
    print("listening", flush=True)
    proxy.serve_forever()
