"""Keeps each attempt's output and W&B history as files in the state folder."""

import os
from pathlib import Path

from isosweep.checkpoints.store import writing_in
from isosweep.errors import InputError
from isosweep.protocol.operator_api import LogPiece
from isosweep.protocol.records import MAX_LOG_BYTES, LogKind
from isosweep.storage.tables import TrialRow

_PIECE_BYTES = 2**18
_HISTORY_TAIL_BYTES = 4 * 2**20


def log_path(state_dir: Path, trial: TrialRow, kind: LogKind, attempt: int) -> Path:
    """Return the file for an attempt's output or history, whether or not it exists."""
    return state_dir / "logs" / "trials" / f"{trial.run_id}-{attempt}.{kind}"


def write_log(state_dir: Path, trial: TrialRow, kind: LogKind, offset: int, data: bytes) -> None:
    """Write a piece of the latest attempt's file at an offset, so that a piece which is sent twice appears once.

    Raises `InputError` past the limit on the file's size, and `DiskFullError` if it cannot be written.
    """
    if offset + len(data) > MAX_LOG_BYTES[kind]:
        raise InputError(f"An attempt's {kind} may be at most {MAX_LOG_BYTES[kind] // 2**20} MiB.")
    path = log_path(state_dir, trial, kind, trial.attempts)
    with writing_in(state_dir):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.seek(offset)
            file.write(data)


def read_log(state_dir: Path, trial: TrialRow, attempt: int, offset: int) -> LogPiece:
    """Return the next piece of the trial's output, going on to later attempts. It is empty only if nothing follows."""
    data = _read_piece(log_path(state_dir, trial, "log", attempt), offset)
    while not data and attempt < trial.attempts:
        attempt += 1
        offset = 0
        data = _read_piece(log_path(state_dir, trial, "log", attempt), offset)
    text = data.decode(errors="replace")
    return LogPiece(text=text, attempt=attempt, offset=offset + len(data), trial_has_ended=trial.has_ended)


def read_history_tail(state_dir: Path, trial: TrialRow, attempt: int) -> bytes:
    """Return the last few megabytes of an attempt's history. The first line may be cut short."""
    try:
        with log_path(state_dir, trial, "history", attempt).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _HISTORY_TAIL_BYTES))
            return file.read()
    except FileNotFoundError:
        return b""


def _read_piece(path: Path, offset: int) -> bytes:
    """Return the bytes that follow the offset, if possible up to the end of a line."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE_BYTES) + file.readline(_PIECE_BYTES)
    except FileNotFoundError:
        return b""
