"""What an agent's attempts share.

An agent's own folder, for files on their way to the controller. Its date shows that the agent is alive.
"""

import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from isosweep.agent.code_reload import PreloadedCode
from isosweep.client.agent_client import AgentClient
from isosweep.client.connection import Unreachable
from isosweep.host import host_id
from isosweep.protocol.agent_api import AgentInfo
from isosweep.settings import Settings

T = TypeVar("T")

CHECK_SECONDS = 0.2
"""How soon a wait notices that the agent is stopping."""
AWAY_SECONDS = 3
"""How long a stopping agent waits for a controller that does not answer."""
_STALE_SECONDS = 60


class Stopped(Exception):
    """The agent was told to stop."""


@dataclass
class Context:
    info: AgentInfo
    home: Settings
    scratch: Path
    client: AgentClient
    say: Callable[[str], None]
    preloaded: PreloadedCode = field(default_factory=PreloadedCode)
    stopping: threading.Event = field(default_factory=threading.Event)
    hurrying: threading.Event = field(default_factory=threading.Event)
    """It was told to stop a second time, and does not wait for checkpoints."""
    checked_urls: set[str] = field(default_factory=set)
    """The checkpoint URLs that this agent has been able to write to."""
    _said_at: dict[str, float] = field(default_factory=dict)

    def say_once(self, line: str, again_after: float = float("inf")) -> None:
        if line not in self._said_at or time.monotonic() - self._said_at[line] > again_after:
            self._said_at[line] = time.monotonic()
            self.say(line)

    def patiently(self, call: Callable[[], T]) -> T:
        """Repeat a call until a controller answers it. An agent that is stopping gives up after `AWAY_SECONDS`."""
        pause, deadline = 0.0, math.inf
        while True:
            try:
                return call()
            except Unreachable as error:
                self.say_once(f"{error} Waiting for it.", again_after=600)
            if self.stopping.is_set():
                deadline = min(deadline, time.monotonic() + AWAY_SECONDS)
            if self.hurrying.is_set() or time.monotonic() > deadline:
                raise Stopped
            pause = min(pause + 0.05, 0.5)
            time.sleep(pause)


@contextmanager
def work_folder(home: Settings, agent_id: str) -> Iterator[Path]:
    """Those of this machine's agents that were killed are cleared away."""
    clear_abandoned(home)
    folder = home.folder("work") / f"{host_id()}-{agent_id}"
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)


def clear_abandoned(home: Settings) -> None:
    """Delete the folders of this machine's agents and programs that were killed."""
    for lock in _locks(home, "*"):
        with suppress(Timeout, OSError), FileLock(lock, blocking=False):
            if lock.with_suffix("").is_dir():
                shutil.rmtree(lock.with_suffix(""))
                lock.unlink()


def show_life(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


def has_live_agent(home: Settings) -> bool:
    for lock in _locks(home):
        with suppress(OSError):
            if time.time() - lock.with_suffix("").stat().st_mtime < _STALE_SECONDS:
                return True
    return False


def _locks(home: Settings, prefix: str = "") -> Iterator[Path]:
    """A cluster's nodes share the state folder, and on some file systems a lock holds only within one node."""
    return (home.home / "work").glob(f"{prefix}{host_id()}-*.lock")
