"""A TLS server with a certificate of its own, which keeps what clients send it after the handshake."""

import socketserver
import ssl
from contextlib import suppress

from isosweep.controller.certificate import load_own_certificate
from isosweep.settings import Settings
from support.serving import ServedInThread


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), self.server.context.wrap_socket(self.request, server_side=True) as client:
            self.server.received += client.recv(65536)


class Impostor(ServedInThread, socketserver.TCPServer):
    """Its certificate is one that another controller has made, in the state folder `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        folder.mkdir()
        self.certificate = load_own_certificate(Settings(home=folder))
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(self.certificate.key_file)
        self.url, self.received = f"https://127.0.0.1:{self.server_address[1]}", bytearray()
