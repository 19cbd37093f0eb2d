"""An attempt's output and its history for W&B, and sending them to the controller as they grow."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from isosweep.client.agent_client import AgentClient
from isosweep.client.connection import NotStored, TooLarge
from isosweep.protocol.records import MAX_LOG_BYTES, LogKind
from isosweep.settings import redacted
from isosweep.tracking import history

_PIECE = 2**18
_TAIL = 3000
_KEPT_START = MAX_LOG_BYTES["log"] - 4 * _PIECE
_KEPT_END = _PIECE // 2
_NOISE = re.compile(
    r"(?m)^(\[sweep\]|Extension modules:) .*\n|^  File .*/(lightning|multiprocessing|isosweep/trial)/.*\n(    .*\n)*"
)


class LogBuffer:
    """Each call that sends something sends a bounded amount, however fast the trial writes."""

    def __init__(self, file: Path, client: AgentClient, token: str, warn: Callable[[str], None] = print) -> None:
        self.file, self._client, self._token, self._warn = file, client, token, warn
        self._history = file.with_name(history.FILE)
        self._sent: dict[LogKind, int] = {"log": 0, "history": 0}
        self._read = self._trimmed = 0
        self.history_read = 0
        """How many bytes of the history have been sent, or left out for good."""

    @property
    def history_size(self) -> int:
        return _size(self._history)

    def add(self, line: str) -> None:
        with suppress(OSError), self.file.open("a", errors="replace") as file:
            print(f"[sweep] {line}", file=file)

    def tail(self) -> str:
        """The end of what the trial itself printed. Stacks lose the frames of Lightning's loops, to leave room."""
        text = self._text(self._from(max(0, _size(self.file) - 8 * _TAIL)))
        text = _NOISE.sub("", text).strip()
        return text if len(text) <= _TAIL else text[-_TAIL:].partition("\n")[2] or text[-_TAIL:]

    def trim(self) -> None:
        """Cut the middle out of a log that has passed its limit. The trial appends, so it writes on at the new end."""
        if _size(self.file) <= MAX_LOG_BYTES["log"]:
            return
        with suppress(OSError), self.file.open("r+b", buffering=0) as file:
            skipped = file.seek(-_KEPT_END, 2) - _KEPT_START
            end = file.read(2 * _KEPT_END)
            file.seek(_KEPT_START)
            file.write(end)
            file.truncate()
            self._trimmed += skipped

    def ship(self, is_last: bool = False) -> bool:
        """Send a piece of the log, or if `is_last` all the rest. Returns whether more is waiting.

        It sends whole lines, so that no secret is cut in two. Past the limit, only the very end follows.
        """
        while max(self._sent["log"], self._read) < _KEPT_START - _PIECE:
            data = self._from(self._read)
            is_whole_piece = len(data) == _PIECE
            if is_whole_piece or not is_last:
                lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                data = lines or (data if is_whole_piece else b"")
            if data:
                self._send("log", self._text(data))
                self._read += len(data)
            if not (is_last and is_whole_piece):
                return is_whole_piece
        if is_last:
            self._ship_end()
        return False

    def ship_history(self) -> bool:
        """Send a piece of the history, in whole lines. Returns whether there was any.

        What passes the limit, or finds the controller's disk full, is left out.
        """
        lines = []
        with suppress(OSError), self._history.open("rb") as file:
            file.seek(self.history_read)
            lines = [line for line in file.readlines(_PIECE) if line.endswith(b"\n")]
        if lines:
            self._send("history", self._text(b"".join(line for line in lines if len(line) < 3 * _PIECE)))
            self.history_read += sum(map(len, lines))
        return bool(lines)

    def _ship_end(self) -> None:
        start = max(self._read, _size(self.file) - _KEPT_END)
        data, left_out = self._from(start), start - self._read + self._trimmed
        gap = f"\n[sweep] {left_out} bytes are left out.\n" if left_out else ""
        if data:
            self._send("log", gap + self._text(data))
            self._read, self._trimmed = start + len(data), 0

    def _send(self, kind: LogKind, text: str) -> None:
        piece = text.encode()
        if not piece or self._sent[kind] + len(piece) > MAX_LOG_BYTES[kind]:
            return
        try:
            self._client.add_log(self._token, self._sent[kind], piece, kind)
        except NotStored:
            return
        except TooLarge as error:
            self._warn(f"Warning: part of a trial's {kind} was left out. {error}")
        else:
            self._sent[kind] += len(piece)

    def _from(self, offset: int) -> bytes:
        with suppress(OSError), self.file.open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE)
        return b""

    def _text(self, data: bytes) -> str:
        return redacted(data.decode(errors="replace").replace("\ufffd", "?"))


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
