"""Binds the controller's socket, and runs its HTTP server and its clock in background threads."""

import errno
import ipaddress
import logging
import os
import secrets
import socket
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvicorn

from isobatch import PROTOCOL
from isosweep.controller.app import create_app
from isosweep.controller.controller import opened
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import CONTROLLER_HEADER
from isosweep.settings import Address, Role, Settings, is_loopback
from isosweep.storage.database import Database, Unavailable

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORT = 7711
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ROLES: tuple[Role, ...] = ("operator", "agent")
_TICK_SECONDS = 0.25
_AGENT_EXIT_WAIT_SECONDS = 10
_RENEW_ADDRESS_SECONDS = 5
_REPEAT_ERROR_SECONDS = 60
_THREAD_SWITCH_SECONDS = 0.0005
"""How often Python switches threads. By default, a sampler would delay each system call of a heartbeat by 5 ms."""

log = logging.getLogger("isosweep")


@dataclass(frozen=True)
class Listen:
    """Holds where and how the controller listens, as the command line gives it. None stands for the default."""

    host: str | None = None
    port: int | None = None
    certificate: Path | None = None
    key: Path | None = None

    @property
    def flags(self) -> list[str]:
        """Return the flags that give these options to `sweep serve`."""
        given = {"--host": self.host, "--port": self.port, "--tls-cert": self.certificate, "--tls-key": self.key}
        return [f"{flag}={value}" for flag, value in given.items() if value is not None]

    def check_tls(self) -> None:
        """Raise `InputError` unless the certificate and the key can be used together, or neither is given."""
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
        # A certificate names a host. Without one an address is safer, since other machines may not know our name.
        address = None if self.certificate else _find_own_address(_address_family(host))
        return self._format_url(address or socket.gethostname(), port)

    def _format_url(self, host: str, port: int) -> str:
        scheme = "https" if self.certificate else "http"
        if ":" in host:
            host = f"[{host}]"
        return f"{scheme}://{host}:{port}"


class Server:
    """Runs a controller behind a socket. `with Server(...)` takes the database and the port, and `serving` answers."""

    def __init__(self, settings: Settings, listen: Listen, database: Database) -> None:
        self._settings = settings
        self._listen = listen
        self._database = database

    def __enter__(self) -> "Server":
        settings = self._settings
        listen = self._listen
        listen.check_tls()
        settings.require_writable()
        self._refuse_if_used_from_another_host()
        with ExitStack() as stack:
            self.controller = stack.enter_context(opened(self._database, settings.home, settings.lease_seconds))
            self._socket = stack.enter_context(listen.bind())
            port = self._socket.getsockname()[1]
            self.address = Address(
                url=listen.local_url(port),
                public_url=listen.public_url(port),
                certificate=listen.certificate.absolute() if listen.certificate else None,
                database=self._database.with_password,
                instance=secrets.token_hex(8),
                home=settings.home,
                host=socket.gethostname(),
                pid=os.getpid(),
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer requests during the block, and keep the controller's address in the state folder meanwhile."""
        closing = threading.Event()
        tokens = {role: self._settings.stored_token(role) for role in _ROLES}
        config = uvicorn.Config(
            create_app(self.controller, tokens, self.address.instance, closing),
            log_level="error",
            access_log=False,
            lifespan="off",
            headers=[(CONTROLLER_HEADER, str(PROTOCOL))],
            timeout_keep_alive=30,
            timeout_graceful_shutdown=3,
            ssl_certfile=self._listen.certificate,
            ssl_keyfile=self._listen.key,
        )
        http_server = uvicorn.Server(config)
        threads = [
            threading.Thread(target=http_server.run, args=([self._socket],), daemon=True),
            threading.Thread(target=self._tick_until, args=(closing,), daemon=True),
            threading.Thread(target=self._renew_address_until, args=(closing,), daemon=True),
        ]
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        self._settings.publish(self.address)
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            closing.set()
            self._settings.withdraw(self.address)
            self.controller.wake_long_polls()
            http_server.should_exit = True
            for thread in threads:
                thread.join()

    def wait_until_done(self) -> None:
        """Wait until every sweep has ended, and then briefly until the agents that exit with them have been told."""
        while not self.controller.is_done:
            time.sleep(_TICK_SECONDS)
        deadline = time.monotonic() + _AGENT_EXIT_WAIT_SECONDS
        while self.controller.agents.waiting_to_exit and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 5)

    def _refuse_if_used_from_another_host(self) -> None:
        """Raise if another machine's controller uses our SQLite file.

        On some shared file systems, the lock beside the file holds only within one machine.
        """
        other = self._settings.running_address()
        if other is None or other.host == socket.gethostname() or self._database.file is None:
            return
        if Database(other.database).file == self._database.file:
            raise SweepError(
                f"A controller on {other.host} is using {self._database}. Stop it first. If it has been killed, try "
                "again in half a minute."
            )

    def _renew_address_until(self, closing: threading.Event) -> None:
        while not closing.wait(_RENEW_ADDRESS_SECONDS):
            self._settings.renew_address()

    def _tick_until(self, closing: threading.Event) -> None:
        """Call the controller's `tick` regularly. While the database is down, log the same error once a minute."""
        logged_error = None
        logged_at = 0.0
        while not closing.wait(_TICK_SECONDS):
            try:
                self.controller.tick()
            except Unavailable as error:
                if str(error) != logged_error or time.monotonic() - logged_at > _REPEAT_ERROR_SECONDS:
                    logged_error = str(error)
                    logged_at = time.monotonic()
                    log.error("%s Agents go on training, and deliver when it is back.", error)
            except Exception:
                log.exception("The controller met an error, and will read its state again.")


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
