"""Says where the controller listens and whether it speaks TLS, binds its socket, and finds its URLs."""

import errno
import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import psutil

from isosweep.errors import InputError
from isosweep.settings import is_loopback

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORT = 7711
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Listen:
    """Holds where and how the controller listens, as the command line gives it. None stands for the default."""

    host: str | None = None
    port: int | None = None
    certificate: Path | None = None
    key: Path | None = None
    no_tls: bool = False

    def __post_init__(self) -> None:
        if self.no_tls and (self.certificate or self.key):
            raise InputError("--no-tls contradicts --tls-cert and --tls-key. Drop either.")
        if self.key and not self.certificate:
            raise InputError("--tls-key needs --tls-cert.")

    @property
    def makes_own_certificate(self) -> bool:
        """Whether the controller speaks TLS with a certificate of its own, which it does by default beyond loopback."""
        return not (self.no_tls or self.certificate or is_loopback(self.host or _DEFAULT_HOST))

    @property
    def speaks_tls(self) -> bool:
        """Whether the controller's port is encrypted."""
        return self.certificate is not None or self.makes_own_certificate

    @property
    def flags(self) -> list[str]:
        """Return the flags that give these options to `sweep serve`."""
        given = {"--host": self.host, "--port": self.port, "--tls-cert": self.certificate, "--tls-key": self.key}
        flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
        return [*flags, "--no-tls"] if self.no_tls else flags

    def check_tls(self) -> None:
        """Raise `InputError` unless the certificate and the key can be used together, or neither is given."""
        if self.certificate is None:
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use the certificate {self.certificate}: {error.strerror}. --tls-cert and --tls-key take PEM "
                "files that belong together, the key without a passphrase."
            ) from None

    def bind(self) -> socket.socket:
        """Return a listening socket. If no port was given and the default is in use, any free one is taken."""
        host = self.host or _DEFAULT_HOST
        ports = [_DEFAULT_PORT, 0] if self.port is None else [self.port]
        for port in ports:
            try:
                listener = socket.create_server((host, port), family=_address_family(host), backlog=2048)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise InputError(f"Cannot listen on {host}: {error.strerror}. Check --host and --port.") from None
            else:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
                return listener
        raise InputError(f"Port {self.port} is in use. Choose another --port, or 0 for a free one.")

    def local_url(self, port: int) -> str:
        """Return the controller's URL for this machine."""
        host = self.host or _DEFAULT_HOST
        return self._format_url(_LOOPBACK_BY_WILDCARD.get(host, host), port)

    def public_url(self, port: int) -> str | None:
        """Return the controller's URL for other machines, or None if they cannot reach it."""
        host = self.host or _DEFAULT_HOST
        if host not in _LOOPBACK_BY_WILDCARD:
            return None if is_loopback(host) else self._format_url(host, port)
        # The user's certificate names a host. Otherwise an address is safer: other machines may not know our name.
        address = None if self.certificate else _find_own_address(_address_family(host))
        return self._format_url(address or socket.gethostname(), port)

    def _format_url(self, host: str, port: int) -> str:
        scheme = "https" if self.speaks_tls else "http"
        if ":" in host:
            host = f"[{host}]"
        return f"{scheme}://{host}:{port}"


def _address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _find_own_address(family: socket.AddressFamily) -> str | None:
    """Return the address of the interface that has the default route, or else of the first one that is up."""
    preferred = _default_route_interfaces()
    stats = psutil.net_if_stats()
    addresses = psutil.net_if_addrs()
    for interface in sorted(addresses, key=lambda name: name not in preferred):
        if interface not in stats or not stats[interface].isup:
            continue
        for entry in addresses[interface]:
            if entry.family != family:
                continue
            address = ipaddress.ip_address(entry.address)
            if not address.is_loopback and not address.is_link_local:
                return str(address)
    return None


def _default_route_interfaces() -> list[str]:
    """Return the names of the interfaces that have a default route. Only Linux says which they are."""
    try:
        lines = Path("/proc/net/route").read_text().splitlines()
    except OSError:
        return []
    routes = [line.split() for line in lines]
    return [fields[0] for fields in routes if fields[1:2] == ["00000000"]]
