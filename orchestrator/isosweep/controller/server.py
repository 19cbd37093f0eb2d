"""A controller behind a socket, in background threads.

The controller's socket, and the addresses by which it is reached.
"""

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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvicorn

from isosweep.controller.app import create_app
from isosweep.controller.controller import opened
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import CONTROLLER_HEADER
from isosweep.settings import Address, Role, Settings, is_loopback
from isosweep.storage.database import Database, Unavailable

DEFAULT_PORT = 7711
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TICK = 0.25
_FAREWELL_SECONDS = 10
_RENEW_SECONDS = 5
_SWITCH_SECONDS = 0.0005
"""A heartbeat waits for Python's lock at each system call, and by default a sampling thread keeps it for 5 ms."""

log = logging.getLogger("isosweep")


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


class Server:
    """`with Server(...)` takes the database and the port. `serving` then answers agents."""

    def __init__(self, home: Settings, listen: Listen, database: Database) -> None:
        self._home, self._listen, self._database = home, listen, database

    def __enter__(self) -> "Server":
        home, listen = self._home, self._listen
        listen.check_tls()
        home.require_writable()
        self._refuse_if_used_from_another_host()
        with ExitStack() as stack:
            self.controller = stack.enter_context(opened(self._database, home.home, home.lease_seconds))
            self._socket = stack.enter_context(listen.bound())
            url, public_url = listen.urls(self._socket.getsockname()[1])
            self.address = Address(
                url=url,
                public_url=public_url,
                certificate=listen.certificate and listen.certificate.absolute(),
                database=self._database.with_password,
                instance=secrets.token_hex(8),
                home=home.home,
                host=socket.gethostname(),
                pid=os.getpid(),
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @contextmanager
    def serving(self) -> Iterator[None]:
        closing, roles = threading.Event(), tuple[Role, ...](("operator", "agent"))
        tokens = {role: self._home.stored_token(role) for role in roles}
        config = uvicorn.Config(
            create_app(self.controller, tokens, self.address.instance, closing),
            log_level="error",
            access_log=False,
            lifespan="off",
            headers=[(CONTROLLER_HEADER, "1")],
            timeout_keep_alive=30,
            timeout_graceful_shutdown=3,
            ssl_certfile=self._listen.certificate,
            ssl_keyfile=self._listen.key,
        )
        server = uvicorn.Server(config)
        threads = [
            threading.Thread(target=server.run, args=([self._socket],), daemon=True),
            threading.Thread(target=self._keep_time, args=(closing,), daemon=True),
            threading.Thread(target=self._renew_address, args=(closing,), daemon=True),
        ]
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._home.publish(self.address)
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            closing.set()
            self._home.withdraw(self.address)
            self.controller.wake_all()
            server.should_exit = True
            for thread in threads:
                thread.join()

    def wait_until_done(self) -> None:
        """Until every sweep has ended, and the agents that wait to hear so have heard."""
        while not self.controller.is_done:
            time.sleep(_TICK)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.controller.roster.leaving and time.monotonic() < deadline:
            time.sleep(_TICK / 5)

    def _refuse_if_used_from_another_host(self) -> None:
        """On some shared file systems, the lock beside a SQLite database holds only within one machine."""
        other = self._home.running_address()
        if other is None or other.host == socket.gethostname() or self._database.file is None:
            return
        if Database(other.database).file == self._database.file:
            raise SweepError(
                f"A controller on {other.host} is using {self._database}. Stop it first. If it has been killed, try "
                "again in half a minute."
            )

    def _renew_address(self, closing: threading.Event) -> None:
        while not closing.wait(_RENEW_SECONDS):
            self._home.renew_address()

    def _keep_time(self, closing: threading.Event) -> None:
        said, said_at = None, 0.0
        while not closing.wait(_TICK):
            try:
                self.controller.tick()
            except Unavailable as error:
                if str(error) != said or time.monotonic() - said_at > 60:
                    said, said_at = str(error), time.monotonic()
                    log.error("%s Agents go on training, and deliver when it is back.", error)
            except Exception:
                log.exception("The controller met an error, and will read its state again.")
