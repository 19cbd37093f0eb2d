"""A program's line to the trial that started it: a question and its answer at a time, each a line of JSON.

The part of what a program logs that JSON can hold.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

VARIABLE = "ISOSWEEP_TRIAL"
"""In the environment: what does not change during an attempt, as JSON."""
STOPPED = 143
"""The exit status of a program that is pruned or pre-empted, as if by SIGTERM."""

_lines: dict[int, tuple[Any, Any]] = {}
_group_ranks: dict[int, int] = {}
_DEEPEST, _LONGEST = 16, 10_000
_NOT_PLAIN = object()


def trial_info() -> dict[str, Any]:
    """Empty outside a sweep."""
    known: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or "{}")
    return known


def is_rank_zero() -> bool:
    """Of a program's several ranks, only the first reports."""
    return VARIABLE in os.environ and rank() == "0"


def rank() -> str:
    """Return this process's rank, from its launcher's variables, its process group, or its place in `mp.spawn`."""
    for name in ("RANK", "LOCAL_RANK"):
        if os.environ.get(name, "0") != "0":
            return os.environ[name]
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        _group_ranks[os.getpid()] = distributed.get_rank()  # remembered, since a rank may log after leaving the group
    return str(_group_ranks.get(os.getpid()) or _spawn_index())


def _spawn_index() -> int:
    """`mp.spawn` passes the rank only as an argument, and a script may open its run before it joins the group."""
    multiprocessing = sys.modules.get("multiprocessing")
    process = vars(multiprocessing.current_process()) if multiprocessing is not None else {}
    if getattr(process.get("_target"), "__module__", None) != "torch.multiprocessing.spawn":
        return 0
    index: int = process["_args"][1]
    return index


@contextmanager
def address(folder: str) -> Iterator[str]:
    """A socket's path may have only about 100 bytes, however long the folder's is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/link" if len(os.fsencode(folder)) > 90 else f"{folder}/link"
    finally:
        os.close(descriptor)


def call_trial(subject: str, **fields: Any) -> dict[str, Any]:
    """The answer is empty if there is nobody to ask."""
    if not is_rank_zero():
        return {}
    try:
        line, state = _line()
        with state.lock:
            if state.is_asking:  # from a signal handler, in the middle of another question
                return {}
            state.is_asking = True
            try:
                line.write(json.dumps([subject, fields]).encode() + b"\n")
                line.flush()
                answer: dict[str, Any] = json.loads(line.readline() or "{}")
            except BaseException:
                _lines.pop(os.getpid(), None)  # or the next question would get this one's answer
                raise
            finally:
                state.is_asking = False
    except OSError:
        return {}
    return answer


class _State:
    def __init__(self) -> None:
        self.lock, self.is_asking = threading.RLock(), False


def _line() -> tuple[Any, Any]:
    if os.getpid() not in _lines:
        with socket.socket(socket.AF_UNIX) as connection, address(trial_info()["folder"]) as path:
            connection.settimeout(None)
            connection.connect(path)
            _lines[os.getpid()] = connection.makefile("rwb"), _State()
    return _lines[os.getpid()]


def plain(values: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """A tensor or array of one number becomes that number. Images, tables and other objects are left out."""
    found = ((str(name), _value(value, depth)) for name, value in values.items())
    return {name: value for name, value in found if value is not _NOT_PLAIN}


def numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """From what `plain` gave, with nested names dotted as W&B shows them."""
    for name, value in values.items():
        if name.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}.")
        elif isinstance(value, (int, float)):
            with suppress(OverflowError):
                yield prefix + name, float(value)


def wrong_type(values: Mapping[Any, Any], name: str) -> str | None:
    """Describe what is logged under that name, which may be dotted, if it is not one number."""
    for key, value in values.items():
        if str(key) == name and not isinstance(_value(value, 0), (int, float)):
            shape = getattr(value, "shape", None)
            return type(value).__name__ + (f" of shape {tuple(shape)}" if isinstance(shape, tuple) else "")
        if isinstance(value, Mapping) and name.startswith(f"{key}."):
            return wrong_type(value, name[len(str(key)) + 1 :])
    return None


def leaves_row_open(step: int | None, commit: bool | None) -> bool:
    """W&B holds such a row back. Written after the trial's value, it would replace that in the summary."""
    return step is not None if commit is None else not commit


def _value(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        return value if len(value) <= _LONGEST else _NOT_PLAIN
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return _NOT_PLAIN if "_type" in value else plain(value, depth + 1)  # the first is W&B's record of a file
    if isinstance(value, (list, tuple)) and depth < _DEEPEST and len(value) <= _LONGEST:
        items = [_value(item, depth + 1) for item in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    with suppress(Exception):  # each array library has errors of its own
        number = value.item() if hasattr(value, "item") else value.numpy().item()
        if isinstance(number, (bool, int, float)):
            return number
    return _NOT_PLAIN
