"""An attempt's output and its history for W&B, and sending them to the controller as they grow."""

import re
from contextlib import suppress
from pathlib import Path

from isosweep.client.agents import AgentClient
from isosweep.client.connection import NotStored
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.redaction import redacted
from isosweep.tracking import history

_PIECE = 2**18
_TAIL = 3000
_NOISE = re.compile(
    r"(?m)^(\[sweep\]|Extension modules:) .*\n|^  File .*/(lightning|multiprocessing|isosweep/trial)/.*\n(    .*\n)*"
)


class Logbook:
    def __init__(self, file: Path, client: AgentClient, token: str) -> None:
        self.file, self._client, self._token = file, client, token
        self._read = self._sent = self._history_read = self._history_sent = 0

    def add(self, line: str) -> None:
        with suppress(OSError), self.file.open("a", errors="replace") as file:
            print(f"[sweep] {line}", file=file)

    def tail(self) -> str:
        """The end of what the trial itself printed. Stacks lose the frames of Lightning's loops, to leave room."""
        text = self._text(self._from(max(0, self._size() - 8 * _TAIL)))
        text = _NOISE.sub("", text).strip()
        return text if len(text) <= _TAIL else text[-_TAIL:].partition("\n")[2] or text[-_TAIL:]

    def ship(self, is_last: bool = False) -> None:
        """Whole lines, so that no secret is cut in two. Past the limit, only the very end follows."""
        while not (is_full := self._sent > MAX_LOG_BYTES["log"] - 4 * _PIECE) or is_last:
            start = max(self._read, self._size() - _PIECE // 2) if is_full else self._read
            data = self._from(start)
            if not (is_last and len(data) < _PIECE):
                whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                data = data[:whole] if whole or len(data) < _PIECE else data
            if not data:
                return
            gap = f"\n[sweep] {start - self._read} bytes are left out.\n" * (start > self._read)
            piece = (gap + self._text(data)).encode()
            with suppress(NotStored):
                self._client.add_log(self._token, self._sent, piece)
                self._sent += len(piece)
            self._read = start + len(data)
            if is_full or not is_last:
                return

    def ship_history(self) -> None:
        """All its whole lines. What passes the limit, or finds the controller's disk full, is left out."""
        with suppress(OSError), self.file.with_name(history.FILE).open("rb") as file:
            file.seek(self._history_read)
            while lines := [line for line in file.readlines(_PIECE) if line.endswith(b"\n")]:
                piece = self._text(b"".join(line for line in lines if len(line) < 4 * _PIECE)).encode()
                if self._history_sent + len(piece) <= MAX_LOG_BYTES["history"]:
                    with suppress(NotStored):
                        self._client.add_log(self._token, self._history_sent, piece, "history")
                        self._history_sent += len(piece)
                self._history_read += sum(map(len, lines))
                file.seek(self._history_read)

    def _size(self) -> int:
        return self.file.stat().st_size if self.file.exists() else 0

    def _from(self, offset: int) -> bytes:
        with suppress(OSError), self.file.open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE)
        return b""

    def _text(self, data: bytes) -> str:
        return redacted(data.decode(errors="replace").replace("\ufffd", "?"))
