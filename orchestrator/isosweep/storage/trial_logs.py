"""Each attempt's output and W&B history, as files in the state folder."""

import os
from contextlib import suppress
from pathlib import Path

from isosweep.checkpoint_store import writing_in
from isosweep.errors import InputError
from isosweep.protocol.operator_api import LogPiece
from isosweep.protocol.records import MAX_LOG_BYTES, LogKind
from isosweep.storage.tables import StoredTrial

_PIECE = 2**18
_HISTORY_TAIL = 4 * 2**20


def write_log(home: Path, trial: StoredTrial, kind: LogKind, offset: int, data: bytes) -> None:
    """At an offset, so that a piece which is sent twice appears once."""
    if offset + len(data) > MAX_LOG_BYTES[kind]:
        raise InputError(f"An attempt's {kind} may be at most {MAX_LOG_BYTES[kind] // 2**20} MiB.")
    path = log_path(home, trial, kind, trial.attempts)
    with writing_in(home):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.seek(offset)
            file.write(data)


def read_log(home: Path, trial: StoredTrial, attempt: int, offset: int) -> LogPiece:
    """What follows that place in the trial's output. The text is empty only if nothing does."""
    while True:
        data = b""
        with suppress(FileNotFoundError), log_path(home, trial, "log", attempt).open("rb") as file:
            file.seek(offset)
            data = file.read(_PIECE) + file.readline(_PIECE)
        if data or attempt >= trial.attempts:
            text = data.decode(errors="replace")
            return LogPiece(text=text, attempt=attempt, offset=offset + len(data), trial_has_ended=trial.has_ended)
        attempt, offset = attempt + 1, 0


def history_tail(home: Path, trial: StoredTrial, attempt: int) -> bytes:
    """Return the last few megabytes of an attempt's history. The first line may be cut short."""
    with suppress(FileNotFoundError), log_path(home, trial, "history", attempt).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _HISTORY_TAIL))
        return file.read()
    return b""


def log_path(home: Path, trial: StoredTrial, kind: LogKind, attempt: int) -> Path:
    return home / "logs" / "trials" / f"{trial.run_id}-{attempt}.{kind}"
