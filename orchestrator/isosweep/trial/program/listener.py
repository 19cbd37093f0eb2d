"""The trial's end of a program's line."""

import json
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep.script import link


class Listener:
    """Any of the program's processes may connect."""

    def __init__(self, folder: Path) -> None:
        self._server, self._selector = socket.socket(socket.AF_UNIX), selectors.PollSelector()
        with link.address(str(folder)) as path:
            self._server.bind(path)
        self._server.listen()
        self._selector.register(self._server, selectors.EVENT_READ)

    def serve(self, answer: Callable[[str, dict[str, Any]], dict[str, Any]], seconds: float) -> bool:
        """Answer what is asked within that time. Returns whether anything was."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.fileobj is self._server:
                self._selector.register(self._server.accept()[0], selectors.EVENT_READ, bytearray())
            else:
                self._read(key.fileobj, key.data, answer)
        return bool(ready)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]

    def _read(self, connection: Any, pending: bytearray, answer: Callable[..., dict[str, Any]]) -> None:
        received = b""
        with suppress(ConnectionError):
            received = connection.recv(2**20)
        pending += received
        if not received:
            self._selector.unregister(connection).fileobj.close()  # type: ignore[union-attr]
        elif received.endswith(b"\n"):
            reply = answer(*json.loads(pending))
            pending.clear()
            with suppress(ConnectionError):
                connection.sendall(json.dumps(reply).encode() + b"\n")
