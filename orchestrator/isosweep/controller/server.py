"""A controller behind a socket, in background threads."""

import errno
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from filelock import FileLock, Timeout

from isosweep.controller.api import create_app
from isosweep.controller.controller import Controller
from isosweep.errors import InputError, SweepError
from isosweep.home import Address, Home, Role, is_loopback
from isosweep.store.database import database_file

DEFAULT_PORT = 7711
_TICK = 0.25
_FAREWELL_SECONDS = 10

log = logging.getLogger("isosweep")


class DatabaseInUse(SweepError):
    """Another controller has the database."""


class Server:
    """`with Server(...)` takes the database and the port. `serving` then answers agents."""

    def __init__(self, home: Home, host: str | None, port: int | None, database: str | None) -> None:
        self._home, self._host, self._port = home, host or "127.0.0.1", port
        self._file = database_file(database or home.default_database)

    def __enter__(self) -> "Server":
        with ExitStack() as stack:
            stack.enter_context(self._locked())
            self._socket = stack.enter_context(self._bound())
            self.controller = Controller(f"sqlite:///{self._file}", self._home.lease_seconds)
            stack.callback(self.controller.close)
            self.address = self._address()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @contextmanager
    def serving(self) -> Iterator[None]:
        closing, roles = threading.Event(), tuple[Role, ...](("operator", "agent"))
        app = create_app(
            self.controller, {r: self._home.stored_token(r) for r in roles}, self.address.instance, closing
        )
        config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", timeout_graceful_shutdown=3)
        server = uvicorn.Server(config)
        threads = [
            threading.Thread(target=server.run, args=([self._socket],), daemon=True),
            threading.Thread(target=self._keep_time, args=(closing,), daemon=True),
        ]
        for thread in threads:
            thread.start()
        self._home.publish(self.address)
        try:
            yield
        finally:
            closing.set()
            self.controller.wake_all()
            server.should_exit = True
            for thread in threads:
                thread.join()

    def wait_until_done(self) -> None:
        """Until every sweep has ended, and the agents that wait to hear so have heard."""
        while not self.controller.is_done:
            time.sleep(_TICK)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.controller.leaving and time.monotonic() < deadline:
            time.sleep(_TICK / 5)

    def _keep_time(self, closing: threading.Event) -> None:
        while not closing.wait(_TICK):
            try:
                self.controller.tick()
            except Exception:
                log.exception("Could not expire leases, and will try again.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(f"{self._file}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DatabaseInUse(f"Another controller is using {self._file}. Stop it, or give this one --db.") from None
        except OSError as error:
            raise InputError(f"Cannot use the database {self._file}: {error.strerror}. Check --db.") from None
        try:
            yield
        finally:
            lock.release()

    def _bound(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        ports = [DEFAULT_PORT, 0] if self._port is None else [self._port]
        while True:
            port = ports.pop(0)
            try:
                listener = socket.create_server((self._host, port), family=family, backlog=2048)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise InputError(
                        f"Cannot listen on {self._host}: {error.strerror}. Check --host and --port."
                    ) from None
                if not ports:
                    raise InputError(f"Port {port} is in use. Choose another --port, or 0 for a free one.") from None
            else:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
                return listener

    def _address(self) -> Address:
        def url(host: str) -> str:
            return f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        public = None if is_loopback(self._host) else url(local if local == self._host else socket.gethostname())
        return Address(url=url(local), public_url=public, database=str(self._file), instance=secrets.token_hex(8))
