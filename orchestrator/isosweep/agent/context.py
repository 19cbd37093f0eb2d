"""Holds what an agent's attempts share: its client, its stop signals and its work folder."""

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

from isosweep import temporary_files
from isosweep.agent.code_reload import PreloadedCode
from isosweep.client.agent_client import AgentClient
from isosweep.client.errors import Unreachable
from isosweep.host import host_id
from isosweep.protocol.agent_api import AgentInfo
from isosweep.settings import Settings

T = TypeVar("T")

CHECK_SECONDS = 0.2
"""How often a wait checks whether the agent is stopping."""
UNREACHABLE_SECONDS = 3
"""How long a stopping agent waits for a controller that does not answer."""
REMINDER_SECONDS = 600
"""How often the message about a lasting outage is repeated."""
_STALE_SECONDS = 60
"""How long a work folder may go untouched before its agent counts as dead."""


class Stopped(Exception):
    """The work was cut short, because the agent is stopping or the attempt is over."""


@dataclass
class Context:
    """Holds the state that the agent's threads and all of its attempts share."""

    info: AgentInfo
    settings: Settings
    work_dir: Path
    """The agent's own folder, for files on their way to the controller."""
    client: AgentClient
    echo: Callable[[str], None]
    """The function that prints a line for the user."""
    preloaded: PreloadedCode = field(default_factory=PreloadedCode)
    stopping: threading.Event = field(default_factory=threading.Event)
    """The event that is set when the agent must checkpoint its trials, release them and exit."""
    hurrying: threading.Event = field(default_factory=threading.Event)
    """The event that is set when the agent is told to stop a second time. It then waits for no checkpoint."""
    checked_urls: set[str] = field(default_factory=set)
    """The checkpoint URLs that this agent has been able to write to."""
    _echoed_at: dict[str, float] = field(default_factory=dict)

    def echo_once(self, line: str, again_after: float = math.inf) -> None:
        """Print a line, unless the same one was printed in the last `again_after` seconds."""
        if line not in self._echoed_at or time.monotonic() - self._echoed_at[line] > again_after:
            self._echoed_at[line] = time.monotonic()
            self.echo(line)

    def retry_until_reachable(self, call: Callable[[], T]) -> T:
        """Repeat a call until a controller answers it, and return its result.

        Raises `Stopped` if the agent is stopping and has waited `UNREACHABLE_SECONDS`, or has been told to stop twice.
        """
        pause = 0.0
        deadline = math.inf
        while True:
            try:
                return call()
            except Unreachable as error:
                self.echo_once(f"{error} Waiting for it.", again_after=REMINDER_SECONDS)
            if self.stopping.is_set():
                deadline = min(deadline, time.monotonic() + UNREACHABLE_SECONDS)
            if self.hurrying.is_set() or time.monotonic() > deadline:
                raise Stopped
            pause = min(pause + 0.05, 0.5)
            time.sleep(pause)


@contextmanager
def work_folder(settings: Settings, agent_id: str) -> Iterator[Path]:
    """Create an agent's work folder, keep it locked during the block, and delete it afterwards.

    The folders that killed agents have left on this machine are deleted first.
    """
    delete_abandoned_folders(settings)
    folder = settings.folder("work") / f"{host_id()}-{agent_id}"
    lock_file = folder.with_suffix(".lock")
    with FileLock(lock_file):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock_file.unlink(missing_ok=True)


def delete_abandoned_folders(settings: Settings) -> None:
    """Delete the work folders of this machine's agents and programs that were killed, and so hold no lock."""
    agents_lock_files = set(_lock_files(settings))
    for lock_file in _lock_files(settings, prefix="*"):
        folder = lock_file.with_suffix("")
        with suppress(Timeout, OSError), FileLock(lock_file, blocking=False):
            if folder.is_dir():
                if lock_file in agents_lock_files:  # A program's folder holds the program's own files.
                    for attempt_dir in folder.iterdir():
                        temporary_files.delete_recorded(attempt_dir)
                shutil.rmtree(folder)
                lock_file.unlink()


def touch_work_folder(folder: Path) -> None:
    """Update the folder's modification time, which shows `has_live_agent` that its agent is alive."""
    with suppress(OSError):
        os.utime(folder)


def has_live_agent(settings: Settings) -> bool:
    """Return whether an agent on this machine has touched its work folder in the last minute."""
    for lock_file in _lock_files(settings):
        folder = lock_file.with_suffix("")
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime < _STALE_SECONDS:
                return True
    return False


def _lock_files(settings: Settings, prefix: str = "") -> Iterator[Path]:
    """Return the lock files of this machine's work folders. Agents' folders have no prefix, and programs' have one.

    Other machines' are left out: a cluster's nodes share the state folder, and on some file systems a lock holds only
    within one node.
    """
    return (settings.home / "work").glob(f"{prefix}{host_id()}-*.lock")
