"""Imports the slow libraries once, and forks a process for each request of `shared_imports.hand_over`."""

import atexit
import ctypes
import fcntl
import gc
import io
import marshal
import os
import runpy
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from shared_imports import MARK_LENGTH, NAMESPACES

IMPORTS = {
    "sweep": [
        "isosweep.cli.commands",
        "isosweep.agent.agent",
        "isosweep.controller.server",
        "isosweep.operations.control",
        "isosweep.operations.run",
        "isosweep.operations.unfinished",
        "isosweep.sweepfile.loader",
        "alembic.command",
        "anyio._backends._asyncio",
        "httpcore",
        "joblib",
        "sqlalchemy.dialects.sqlite",
        "sqlalchemy.orm",
        "uvicorn.protocols.http.auto",
        "uvicorn.protocols.websockets.auto",
        "wandb",
    ],
    "wandb": ["wandb", "wandb.apis.public"],
    "fork server": ["isosweep.trial.preload"],
}
IDLE_SECONDS = 240
LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.getenv.restype = ctypes.c_void_p


class Server:
    """Forks for each proxy that connects, tells the proxy how its fork has ended, and kills a fork whose proxy dies."""

    def __init__(self, listener):
        self._listener = listener
        self._path = Path(listener.getsockname())
        self._selector = selectors.PollSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._forks = {}
        """The connection to each fork's proxy, and the link that names the fork, by the fork's pid."""

    def serve(self):
        """Return a request and its files in a fork. The server itself exits once it is idle, or the tests are over."""
        last_busy_at = time.monotonic()
        while self._path.exists():
            for key, _ in self._selector.select(timeout=1):
                if key.fileobj is self._listener:
                    if received := self._fork():
                        return received
                elif key.fd in self._selector.get_map():
                    self._selector.unregister(key.fileobj)
                    self._on_end(key)
            if self._forks:
                last_busy_at = time.monotonic()
            elif time.monotonic() > last_busy_at + IDLE_SECONDS:
                self._retire()
        for pid in self._forks:
            os.kill(pid, signal.SIGKILL)
        sys.exit()

    def _fork(self):
        connection, _ = self._listener.accept()
        message, files, _, _ = socket.recv_fds(connection, 2**20, 64)
        if not message:
            connection.close()
            return None
        request = marshal.loads(message)
        pid = os.fork()
        if pid == 0:
            for open_file in (connection, *(key.fileobj for key in self._selector.get_map().values())):
                open_file.close()
            return request, files
        for file in files:
            os.close(file)
        link = self._path.with_name(f"proxy-{request['proxy']}")
        link.symlink_to(str(pid))
        self._forks[pid] = connection, link
        self._selector.register(connection, selectors.EVENT_READ, pid)
        self._selector.register(io.FileIO(os.pidfd_open(pid)), selectors.EVENT_READ, pid)
        with suppress(OSError):
            connection.send(b"%d" % pid)
        return None

    def _on_end(self, key):
        """Act on the end of a proxy, whose key is a connection, or on the end of a fork."""
        pid = key.data
        connection, link = self._forks[pid]
        if key.fileobj is connection:
            os.kill(pid, signal.SIGKILL)
            return
        key.fileobj.close()
        del self._forks[pid]
        link.unlink(missing_ok=True)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            connection.send(b"%d" % status)
        with suppress(KeyError):
            self._selector.unregister(connection)
        connection.close()

    def _retire(self):
        """Stop listening, unless a process has just connected."""
        with self._path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._selector.select(timeout=0):
                self._path.unlink()


def take_over(request, received):
    """Give this fork the proxy's namespaces, folder, files, environment and signals."""
    os.setsid()
    working_folder, *files = received
    for name in NAMESPACES:
        namespace = files.pop(0)
        if not os.path.samestat(os.fstat(namespace), Path("/proc/self/ns", name).stat()) and LIBC.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the proxy's {name} namespace")
    os.fchdir(working_folder)

    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
    for file in received:
        os.close(file)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    sys.stdin = sys.__stdin__ = reopen(sys.stdin)
    sys.stdout = sys.__stdout__ = reopen(sys.stdout)
    sys.stderr = sys.__stderr__ = reopen(sys.stderr)

    # A test finds its processes by this variable in /proc, which shows the memory that the server started with.
    mark = request["environment"].get("TEST_MARK", "").encode().ljust(MARK_LENGTH)
    ctypes.memmove(LIBC.getenv(b"TEST_MARK"), mark, MARK_LENGTH)
    os.environ.clear()
    os.environ.update(request["environment"])

    os.umask(request["umask"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def reopen(stream):
    """Return a standard stream like this one, for the file that now has its descriptor."""
    file = open(stream.fileno(), f"{stream.mode}b", buffering=0 if stream.write_through else -1, closefd=False)  # noqa: SIM115
    options = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
    return io.TextIOWrapper(file, stream.encoding, stream.errors, **options)


def run(kind, command):
    """Do what Python would do with the proxy's command line."""
    sys.orig_argv = command
    if kind == "sweep":
        sys.argv = command[1:]
        runpy.run_path(command[1], run_name="__main__")
    elif kind == "wandb":
        sys.argv = command[3:]
        runpy.run_module(command[3], run_name="__main__", alter_sys=True)
    else:
        atexit._clear()  # These would delete what other forks share, such as W&B's folder for media.
        exec(command[-1], {"__name__": "__main__"})


def leave(code):
    """Exit as Python would with that `SystemExit` code, without freeing each object, which would copy all its pages."""
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code or 0)


def main(kind):
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name in IMPORTS[kind]:
        with suppress(ModuleNotFoundError):  # A library's other versions have other modules.
            import_module(name)
    gc.freeze()
    request, files = Server(listener).serve()
    take_over(request, files)
    try:
        run(kind, request["command"])
    except SystemExit as system_exit:
        leave(system_exit.code)
    leave(0)


if __name__ == "__main__":
    main(sys.argv[1])
