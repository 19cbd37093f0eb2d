"""A controller behind a socket, in background threads."""

import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn

from isosweep.controller.api.app import create_app
from isosweep.controller.controller import opened
from isosweep.controller.listening import Listen
from isosweep.errors import SweepError
from isosweep.home import Address, Home, Role
from isosweep.protocol.records import CONTROLLER_HEADER
from isosweep.store.database import Database, Unavailable

_TICK = 0.25
_FAREWELL_SECONDS = 10
_RENEW_SECONDS = 5
_SWITCH_SECONDS = 0.0005
"""A heartbeat waits for Python's lock at each system call, and by default a sampling thread keeps it for 5 ms."""

log = logging.getLogger("isosweep")


class Server:
    """`with Server(...)` takes the database and the port. `serving` then answers agents."""

    def __init__(self, home: Home, listen: Listen, database: Database) -> None:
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
