"""Runs the controller's HTTP server and its clock in background threads."""

import asyncio
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from isobatch import PROTOCOL
from isosweep.controller.app import create_app
from isosweep.controller.certificate import load_own_certificate
from isosweep.controller.controller import opened
from isosweep.controller.listen import Listen
from isosweep.errors import SweepError
from isosweep.protocol.records import CONTROLLER_HEADER
from isosweep.settings import Address, Role, Settings
from isosweep.storage.database import Database, Unavailable

_ROLES: tuple[Role, ...] = ("operator", "agent")
_TICK_SECONDS = 0.25
_AGENT_EXIT_WAIT_SECONDS = 10
_RENEW_ADDRESS_SECONDS = 5
_REPEAT_ERROR_SECONDS = 60
_THREAD_SWITCH_SECONDS = 0.0005
"""How often Python switches threads. By default, a sampler would delay each system call of a heartbeat by 5 ms."""

log = logging.getLogger("isosweep")


class _HttpServer(uvicorn.Server):
    """Stops without waiting for idle clients.

    To close a TLS connection, asyncio waits for the client to close it too, which an idle one never does.
    """

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        connected = [connection.transport.get_extra_info("socket") for connection in self.server_state.connections]
        await asyncio.gather(super().shutdown(sockets), self._stop_reading_once_idle(connected))

    async def _stop_reading_once_idle(self, connected: list[socket.socket]) -> None:
        """Wait for the requests in progress, and then end each connection's input. What was written is still sent."""
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=self.config.timeout_graceful_shutdown)
        for connection in filter(None, connected):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)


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
        own_certificate = load_own_certificate(settings) if listen.makes_own_certificate else None
        self._certificate_file = own_certificate.key_file if own_certificate else listen.certificate
        with ExitStack() as stack:
            self.controller = stack.enter_context(opened(self._database, settings.home, settings.lease_seconds))
            self._socket = stack.enter_context(listen.bind())
            port = self._socket.getsockname()[1]
            self.address = Address(
                url=listen.local_url(port),
                public_url=listen.public_url(port),
                certificate=listen.certificate.absolute() if listen.certificate else None,
                pin=own_certificate.pin if own_certificate else None,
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
            loop="asyncio",  # The sockets of uvloop lack the `shutdown` that `_HttpServer` calls.
            headers=[(CONTROLLER_HEADER, str(PROTOCOL))],
            timeout_keep_alive=30,
            timeout_graceful_shutdown=3,
            ssl_certfile=self._certificate_file,
            ssl_keyfile=self._listen.key,
        )
        http_server = _HttpServer(config)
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
