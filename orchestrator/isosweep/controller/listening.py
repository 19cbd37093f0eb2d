"""The controller's socket, and the addresses by which it is reached."""

import errno
import ipaddress
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from isosweep.errors import InputError
from isosweep.home import is_loopback

DEFAULT_PORT = 7711
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Listen:
    """What the command line says. None is the default."""

    host: str | None = None
    port: int | None = None
    certificate: Path | None = None
    key: Path | None = None

    @property
    def flags(self) -> list[str]:
        given = {"--host": self.host, "--port": self.port, "--tls-cert": self.certificate, "--tls-key": self.key}
        return [f"{flag}={value}" for flag, value in given.items() if value is not None]

    def check_tls(self) -> None:
        if self.certificate is None:
            if self.key is not None:
                raise InputError("--tls-key needs --tls-cert.")
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use the certificate {self.certificate}: {error.strerror}. --tls-cert and --tls-key take PEM "
                "files that belong together, the key without a passphrase."
            ) from None

    def bound(self) -> socket.socket:
        host = self.host or "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        for port in [DEFAULT_PORT, 0] if self.port is None else [self.port]:
            try:
                listener = socket.create_server((host, port), family=family, backlog=2048)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise InputError(f"Cannot listen on {host}: {error.strerror}. Check --host and --port.") from None
            else:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
                return listener
        raise InputError(f"Port {self.port} is in use. Choose another --port, or 0 for a free one.")

    def urls(self, port: int) -> tuple[str, str | None]:
        """For this machine, and for others if they can reach it."""

        def url(host: str) -> str:
            return f"http{'s' * bool(self.certificate)}://{f'[{host}]' if ':' in host else host}:{port}"

        host = self.host or "127.0.0.1"
        if host not in _EVERYWHERE:
            return url(host), None if is_loopback(host) else url(host)
        # A certificate names a host. Without one an address is safer, since other machines may not know our name.
        return url(_EVERYWHERE[host]), url((not self.certificate and _own_address(host)) or socket.gethostname())


def _own_address(everywhere: str) -> str | None:
    """That of the interface with the default route, or else of the first that is up."""
    routed: list[str] = []
    with suppress(OSError):
        routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
        routed = [fields[0] for fields in routes if fields[1:2] == ["00000000"]]
    family, states = socket.AF_INET6 if ":" in everywhere else socket.AF_INET, psutil.net_if_stats()
    for name, addresses in sorted(psutil.net_if_addrs().items(), key=lambda item: item[0] not in routed):
        for found in addresses if name in states and states[name].isup else ():
            address = ipaddress.ip_address(found.address) if found.family == family else None
            if address and not (address.is_loopback or address.is_link_local):
                return str(address)
    return None
