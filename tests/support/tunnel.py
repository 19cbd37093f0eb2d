"""A forwarded port, which can also act as the proxy in HTTPS_PROXY. It keeps all that clients send through it."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        tunnel, client = self.server, self.request
        with suppress(OSError):
            if tunnel.context is not None:
                client = tunnel.context.wrap_socket(client, server_side=True)
            with client, socket.create_connection(("127.0.0.1", urlsplit(tunnel.target).port)) as server:
                tunnel.clients.append(client)
                if tunnel.is_proxy:
                    tunnel.sent += client.recv(65536)
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                _relay(client, server, tunnel.sent)


def _relay(client, server, sent):
    """Pass bytes both ways until either side closes."""
    while True:
        for source in select.select([client, server], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            if source is client:
                sent.extend(data)
            (server if source is client else client).sendall(data)


class Tunnel(socketserver.ThreadingTCPServer):
    """Whatever a client asks for, it reaches the loopback port of the URL `target`. `context` gives the tunnel TLS."""

    daemon_threads = True

    def __init__(self, target, is_proxy=False, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.is_proxy, self.context = target, is_proxy, context
        self.address, self.sent, self.clients = f"127.0.0.1:{self.server_address[1]}", bytearray(), []

    def lead_to(self, target):
        """Break the open connections, and forward new ones to another server."""
        self.target = target
        while self.clients:
            with suppress(OSError):
                self.clients.pop().shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.lead_to(None)
        self.server_close()
