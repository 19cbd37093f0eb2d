"""Connects a program to the trial that started it, and reduces what the program logs to values that JSON can hold.

Each call and each reply is one line of JSON on a Unix socket.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isosweep import _compat

TRIAL_VARIABLE = "ISOSWEEP_TRIAL"
"""The environment variable that holds `trial_info`, as JSON."""
OWN_SOURCE = "program"
"""The source of a row that the program logs itself. A replaced trainer may log others on its behalf."""
TENSORBOARD_SOURCE = "tensorboard"
"""The source of a scalar that the program gives to TensorBoard. It counts only if nothing else logs the metric."""
RESULT_STEM = "best"
"""The name in SWEEP_CHECKPOINT_DIR of the weights that gave a complete trial's value, without a file's suffix."""
STOPPED = 143
"""The exit status of a program that is pruned or pre-empted, as if by SIGTERM."""

_MAX_SOCKET_FOLDER_BYTES = 90
_MAX_DEPTH = 16
_MAX_LENGTH = 10_000
_NOT_PLAIN = object()

_connections_by_pid: dict[int, _Connection] = {}
_group_ranks_by_pid: dict[int, int] = {}


def trial_info() -> dict[str, Any]:
    """Return the trial's settings that do not change during an attempt. Outside a sweep there are none."""
    info: dict[str, Any] = json.loads(os.environ.get(TRIAL_VARIABLE) or "{}")
    return info


def fit_checkpoint(trainer_folder: Path, number: int) -> Path:
    """Return where our trainer saves during the program's call to `fit` that has this number."""
    return trainer_folder / f"fit{number}.ckpt"


def delete(path: Path) -> None:
    """Delete a file or a folder of weights, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_rank_zero() -> bool:
    """Return whether this process is in a trial and is its first rank, which is the only one that reports."""
    return TRIAL_VARIABLE in os.environ and rank() == "0"


def rank() -> str:
    """Return this process's rank, from its launcher's variables, its process group, or its place in `mp.spawn`."""
    for name in ("RANK", "LOCAL_RANK"):
        if os.environ.get(name, "0") != "0":
            return os.environ[name]
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        _group_ranks_by_pid[os.getpid()] = distributed.get_rank()  # A rank may log after it has left the group.
    return str(_group_ranks_by_pid.get(os.getpid()) or _compat.torch_spawn_index())


@contextmanager
def address(folder: str) -> Iterator[str]:
    """Give the path of the trial's socket in that folder. A socket's path may have only about 100 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_too_long = len(os.fsencode(folder)) > _MAX_SOCKET_FOLDER_BYTES
        yield f"/proc/self/fd/{descriptor}/link" if is_too_long else f"{folder}/link"
    finally:
        os.close(descriptor)


def call_trial(subject: str, **fields: Any) -> dict[str, Any]:
    """Call the subject's handler in `trial.program.calls` from rank 0, and return its reply. Other ranks get none."""
    return call_trial_from_any_rank(subject, **fields) if is_rank_zero() else {}


def call_trial_from_any_rank(subject: str, **fields: Any) -> dict[str, Any]:
    """Call the trial from any rank, and return its reply, which is empty if there is no trial to call."""
    if TRIAL_VARIABLE not in os.environ:
        return {}
    try:
        if os.getpid() not in _connections_by_pid:
            _connections_by_pid[os.getpid()] = _Connection()
        return _connections_by_pid[os.getpid()].call(subject, fields)
    except OSError:
        return {}


def warn(line: str) -> None:
    """Have the trial show a line to the user, once."""
    call_trial("note", line=line)


class _Connection:
    """Holds one process's socket to the trial, and lets one thread use it at a time."""

    def __init__(self) -> None:
        with socket.socket(socket.AF_UNIX) as client, address(trial_info()["folder"]) as path:
            client.settimeout(None)
            client.connect(path)
            self._stream = client.makefile("rwb")
        self._lock = threading.RLock()
        self._is_calling = False

    def call(self, subject: str, fields: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            if self._is_calling:  # A signal handler is calling, in the middle of another call.
                return {}
            self._is_calling = True
            try:
                self._stream.write(json.dumps([subject, fields]).encode() + b"\n")
                self._stream.flush()
                reply: dict[str, Any] = json.loads(self._stream.readline() or "{}")
                return reply
            except BaseException:
                _connections_by_pid.pop(os.getpid(), None)  # Otherwise the next call would get this one's reply.
                raise
            finally:
                self._is_calling = False


def as_message(text: object, max_length: int = 4000) -> str:
    """Shorten a text, and replace what JSON cannot hold, such as the bytes of a file name that is not UTF-8."""
    return str(text)[:max_length].encode(errors="replace").decode()


def describe_error(error: BaseException) -> dict[str, Any]:
    """Return an exception as plain data: the fields of `trial.failures.Failure`."""
    error_class = type(error)
    module = "" if error_class.__module__ in ("builtins", "__main__") else f"{error_class.__module__}."
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < _MAX_DEPTH:
        chain.append(cause)
    lines = [f"{module}{error_class.__name__}: {error}".removesuffix(": ")]
    lines += [f"{type(link).__name__}: {link}".splitlines()[0] for link in chain[1:]]
    codes = [getattr(link, "errno", None) for link in (*chain, error.__context__)]
    return {
        "text": "\n".join(map(as_message, lines)),
        "kinds": [base.__name__ for link in chain for base in type(link).__mro__],
        "errnos": [code for code in codes if isinstance(code, int)],
    }


def plain(values: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Return the values that JSON can hold. An array of one number becomes that number, and media are left out."""
    converted = {}
    for name, value in values.items():
        plain_value = _plain_value(value, depth)
        if plain_value is not _NOT_PLAIN:
            converted[str(name)] = plain_value
    return converted


def numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the numbers among plain values, with nested names dotted as W&B shows them."""
    for name, value in values.items():
        if name.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}.")
        elif isinstance(value, (int, float)):
            is_too_large = abs(value) > sys.float_info.max
            yield prefix + name, math.inf if is_too_large else float(value)


def wrong_type(values: Mapping[Any, Any], name: str) -> str | None:
    """Describe what is logged under that name, which may be dotted, if it is not one number."""
    for key, value in values.items():
        if str(key) == name and not isinstance(_plain_value(value, 0), (int, float)):
            shape = getattr(value, "shape", None)
            if isinstance(shape, tuple):
                return f"{type(value).__name__} of shape {tuple(shape)}"
            return type(value).__name__
        prefix = f"{key}."
        if isinstance(value, Mapping) and name.startswith(prefix):
            return wrong_type(value, name.removeprefix(prefix))
    return None


def leaves_row_open(step: int | None, commit: bool | None) -> bool:
    """Return whether W&B holds back a row that is logged with these arguments, in order to add more to it."""
    return step is not None if commit is None else not commit


def _plain_value(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        return value if len(value) <= _MAX_LENGTH else _NOT_PLAIN
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return _NOT_PLAIN if _compat.WANDB_MEDIA_TYPE_KEY in value else plain(value, depth + 1)
    if isinstance(value, (list, tuple)) and depth < _MAX_DEPTH and len(value) <= _MAX_LENGTH:
        items = [_plain_value(item, depth + 1) for item in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    with suppress(Exception):  # Each array library has errors of its own.
        number = value.item() if hasattr(value, "item") else value.numpy().item()
        if isinstance(number, (bool, int, float)):
            return number
    return _NOT_PLAIN
