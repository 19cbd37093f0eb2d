"""Sends an attempt's output and its W&B history to the controller, piece by piece, as the two files grow."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isosweep.client.agent_client import AgentClient
from isosweep.client.errors import NotStored, RequestTooLarge
from isosweep.protocol.records import MAX_LOG_BYTES, LogKind
from isosweep.settings import redacted
from isosweep.tracking import history

_PIECE_BYTES = 2**18
_MAX_HISTORY_LINE_BYTES = 3 * _PIECE_BYTES
_TAIL_CHARACTERS = 3000
_KEPT_START_BYTES = MAX_LOG_BYTES["log"] - 4 * _PIECE_BYTES
_KEPT_END_BYTES = _PIECE_BYTES // 2
"""How much of its end a log keeps once it passes its limit. It also keeps `_KEPT_START_BYTES` of its start."""
_NOISE = re.compile(
    # Our own lines, and the list of modules that Python prints after a crash.
    r"^(\[sweep\]|Extension modules:) .*\n"
    # The stack frames of the code that runs every trial, each with its indented lines of source.
    r"|^  File .*/(lightning|multiprocessing|isosweep/trial)/.*\n(    .*\n)*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class _Note:
    """Holds a line of the agent's own, and how many bytes the trial had printed before it."""

    text: str
    offset: int


class LogBuffer:
    """Reads the file to which a trial prints, and the history beside it, and sends what is new with secrets removed.

    Each call sends a bounded amount, however fast the trial writes.
    """

    def __init__(self, file: Path, client: AgentClient, token: str, warn: Callable[[str], None] = print) -> None:
        self.file = file
        self._history_file = file.with_name(history.FILE)
        self._client = client
        self._token = token
        self._warn = warn
        self._bytes_sent: dict[LogKind, int] = {"log": 0, "history": 0}
        self._trim_lock = threading.Lock()
        self._is_sending_end = False
        self._bytes_trimmed = 0
        self._log_offset = 0
        self._is_at_line_start = True
        self._notes: deque[_Note] = deque()
        self.history_offset = 0
        """How many bytes of the history have been sent, or left out for good."""

    @property
    def history_size(self) -> int:
        """The number of bytes that the trial has written to its history."""
        return _file_size(self._history_file)

    def add(self, line: str) -> None:
        """Add a line of the agent's own to the log, ahead of any line that the trial has not finished.

        It is not written to the trial's file, where it could land between two pieces of one `print`.
        """
        with self._trim_lock:
            self._notes.append(_Note(f"[sweep] {line}\n", _file_size(self.file) + self._bytes_trimmed))

    def tail(self) -> str:
        """Return the end of what the trial itself printed. Stacks lose Lightning's frames and ours, to leave room."""
        start = self._start_of_end(8 * _TAIL_CHARACTERS)
        text = _NOISE.sub("", _to_text(self._read_piece(start))).strip()
        if len(text) <= _TAIL_CHARACTERS:
            return text
        end = text[-_TAIL_CHARACTERS:]
        whole_lines = end.partition("\n")[2]
        return whole_lines or end

    def trim(self) -> None:
        """Cut the middle out of a log that has passed its limit. The trial appends, so it writes on at the new end."""
        if _file_size(self.file) <= MAX_LOG_BYTES["log"]:
            return
        with self._trim_lock, suppress(OSError), self.file.open("r+b", buffering=0) as file:
            if self._is_sending_end:
                return
            end_offset = file.seek(-_KEPT_END_BYTES, os.SEEK_END)
            end = file.read(2 * _KEPT_END_BYTES)  # The trial may have written more since the seek.
            file.seek(_KEPT_START_BYTES)
            file.write(end)
            file.truncate()
            self._bytes_trimmed += end_offset - _KEPT_START_BYTES

    def flush(self, is_last: bool = False) -> bool:
        """Send a piece of the log, or all the rest if `is_last`, and return whether more is waiting.

        It sends whole lines, so that no secret is cut in two. Once the log nears its limit, nothing more is sent but
        its very end, by the last call.
        """
        while max(self._bytes_sent["log"], self._log_offset) < _KEPT_START_BYTES - _PIECE_BYTES:
            has_more = self._send_next_piece(is_last)
            if not (is_last and has_more):
                return has_more
        if is_last:
            self._flush_end()
        return False

    def flush_history(self) -> bool:
        """Send a piece of the history, in whole lines, and return whether there was any.

        What is too long, passes the limit or finds the controller's disk full is left out.
        """
        lines = []
        with suppress(OSError), self._history_file.open("rb") as file:
            file.seek(self.history_offset)
            lines = [line for line in file.readlines(_PIECE_BYTES) if line.endswith(b"\n")]
        if not lines:
            return False
        short_lines = [line for line in lines if len(line) < _MAX_HISTORY_LINE_BYTES]
        self._send("history", _to_text(b"".join(short_lines)))
        self.history_offset += sum(len(line) for line in lines)
        return True

    def _send_next_piece(self, is_last: bool) -> bool:
        """Send the trial's output up to the agent's next line, and that line. Return whether more may be waiting."""
        note = self._notes[0] if self._notes else None
        piece = self._read_piece(self._log_offset)
        is_full = len(piece) == _PIECE_BYTES
        if note is not None and note.offset < self._log_offset + len(piece):
            bytes_before_note = max(0, note.offset - self._log_offset)
            piece = _whole_lines(piece[:bytes_before_note])
        elif is_full:
            piece = _whole_lines(piece) or piece  # A line that is longer than a piece has to be cut.
            note = None
        elif not is_last:
            piece = _whole_lines(piece)
        text = _to_text(piece)
        is_at_line_start = text.endswith("\n") if text else self._is_at_line_start
        if note is not None:
            text += ("" if is_at_line_start else "\n") + _to_text(note.text.encode(errors="replace"))
        self._send("log", text)
        self._log_offset += len(piece)
        self._is_at_line_start = is_at_line_start or note is not None
        if note is not None:
            self._notes.popleft()
        return is_full or note is not None

    def _flush_end(self) -> None:
        """Send the end of a log that has reached its limit, after a line that says how much was left out."""
        with self._trim_lock:
            self._is_sending_end = True
        start = max(self._log_offset, self._start_of_end(_KEPT_END_BYTES))
        left_out = start - self._log_offset + self._bytes_trimmed
        if left_out:
            self._send("log", f"\n[sweep] {left_out} bytes are left out.\n")
            self._is_at_line_start = True
            self._skip_to(start)
        end = _file_size(self.file)  # A process that the trial has left behind may print for ever.
        while (self._notes or self._log_offset < end) and self._send_next_piece(is_last=True):
            pass

    def _start_of_end(self, max_bytes: int) -> int:
        """Return where the log's last lines start, so that no secret is cut. One overlong line is cut all the same."""
        start = _file_size(self.file) - max_bytes
        if start <= 0:
            return 0
        line_break = re.search(rb"[\r\n].", self._read_piece(start), re.DOTALL)
        return start if line_break is None else start + line_break.start() + 1

    def _skip_to(self, start: int) -> None:
        """Drop the output and the notes before that place in the file, and count the rest as the file now is."""
        with self._trim_lock:
            moved = [_Note(note.text, note.offset - self._bytes_trimmed) for note in self._notes]
            self._notes = deque(note for note in moved if note.offset >= start)
            self._bytes_trimmed = 0
        self._log_offset = start

    def _send(self, kind: LogKind, text: str) -> None:
        """Append text to the controller's copy. It is dropped if it passes the limit, or cannot be stored there."""
        piece = text.encode()
        if not piece or self._bytes_sent[kind] + len(piece) > MAX_LOG_BYTES[kind]:
            return
        try:
            self._client.add_log(self._token, self._bytes_sent[kind], piece, kind)
        except NotStored:
            return
        except RequestTooLarge as error:
            self._warn(f"Warning: part of a trial's {kind} was left out. {error}")
        else:
            self._bytes_sent[kind] += len(piece)

    def _read_piece(self, offset: int) -> bytes:
        with suppress(OSError), self.file.open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE_BYTES)
        return b""


def _whole_lines(data: bytes) -> bytes:
    """Return the data up to its last line break. A progress bar's carriage return counts as one."""
    last_break = max(data.rfind(b"\n"), data.rfind(b"\r"))
    return data[: last_break + 1]


def _to_text(data: bytes) -> str:
    """Decode the data, with a question mark for what is not UTF-8, and remove secrets from it."""
    return redacted(data.decode(errors="replace").replace("\ufffd", "?"))


def _file_size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
