"""A program's line to the trial that started it: a question and its answer at a time, each a line of JSON."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

VARIABLE = "ISOSWEEP_TRIAL"
"""In the environment: what does not change during an attempt, as JSON."""
STOPPED = 143
"""The exit status of a program that is pruned or pre-empted, as if by SIGTERM."""

_lines: dict[int, tuple[Any, Any]] = {}
_group_ranks: dict[int, int] = {}


def facts() -> dict[str, Any]:
    """Empty outside a sweep."""
    known: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or "{}")
    return known


def is_speaker() -> bool:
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


def ask(subject: str, **fields: Any) -> dict[str, Any]:
    """The answer is empty if there is nobody to ask."""
    if not is_speaker():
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
        with socket.socket(socket.AF_UNIX) as connection, address(facts()["folder"]) as path:
            connection.settimeout(None)
            connection.connect(path)
            _lines[os.getpid()] = connection.makefile("rwb"), _State()
    return _lines[os.getpid()]
