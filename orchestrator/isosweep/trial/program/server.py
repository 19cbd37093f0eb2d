"""Listens on the socket through which a program calls its trial. `script.connection` is the other end."""

import json
import selectors
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep.script.connection import address

Handler = Callable[..., Mapping[str, Any] | None]
"""A function that takes a call's fields as keyword arguments, and returns the reply."""
_READ_BYTES = 2**20


class ProgramServer:
    """Answers the calls of any of a program's processes, one at a time, in the thread that calls `serve`.

    A call is one line of JSON that holds a handler's name and its fields. The reply is one line too.
    """

    def __init__(self, folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._selector = selectors.PollSelector()
        with address(str(folder)) as path:
            self._socket.bind(path)
        self._socket.listen()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def serve(self, handlers: Mapping[str, Handler], timeout: float) -> bool:
        """Wait up to `timeout` seconds for calls, and answer them. Return whether the program sent anything."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if key.fileobj is self._socket:
                connection, _ = self._socket.accept()
                self._selector.register(connection, selectors.EVENT_READ, bytearray())
            else:
                self._read(key.fileobj, key.data, handlers)
        return bool(ready)

    def close(self) -> None:
        """Close the socket and all connections to it."""
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]

    def _read(self, connection: Any, buffer: bytearray, handlers: Mapping[str, Handler]) -> None:
        received = b""
        with suppress(ConnectionError):
            received = connection.recv(_READ_BYTES)
        if not received:
            self._selector.unregister(connection)
            connection.close()
            return
        buffer += received
        if received.endswith(b"\n"):
            name, fields = json.loads(buffer)
            buffer.clear()
            reply = handlers[name](**fields) or {}
            with suppress(ConnectionError):
                connection.sendall(json.dumps(reply).encode() + b"\n")
