"""The pipe between a trial's process and its agent, and what goes through it besides the controller's messages."""

import os
import signal
import threading
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from isosweep.protocol.agents import Outcome


class Order(Enum):
    """From the agent, at any time. The trial obeys before its next update."""

    PREEMPT = "checkpoint, and end"
    PRUNE = "end"


@dataclass(frozen=True)
class Alive:
    """It has just finished a batch."""

    updates: int
    is_validating: bool = False


@dataclass(frozen=True)
class Saving:
    """It has begun to write a checkpoint."""


@dataclass(frozen=True)
class Saved:
    file: Path
    updates: int
    resumable: bool
    is_result: bool
    progress: int | None = None
    """As in the checkpoint's record."""


@dataclass(frozen=True)
class Ending:
    """The agent answers with the trial's record if that has now ended, or else with None."""

    outcome: Outcome
    is_asking: bool = True
    """False if the process is dead or hung, and waits for no answer."""
    bad_input: bool = False
    blames_machine: bool = False
    """The error is of a kind that a missing file or a bad driver gives."""


def death(status: int) -> Ending:
    """Of a process that ended with no word. `status` is its exit status, or minus the signal."""
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    hint = " If the system ran out of memory, try --memory-limit." if status == -signal.SIGKILL else ""
    error = f"The trial's process {cause}.{hint}"
    return Ending(Outcome(state="failed", error=error, cause="killed" if from_outside else "crashed"), is_asking=False)


class Channel:
    """The trial's end."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock, self._pid = connection, threading.Lock(), os.getpid()
        self._order: Order | None = None

    def obey_sigterm(self) -> None:
        """A cluster may signal every process of a job, and not only the agent."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_order", self._order or Order.PREEMPT))
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def close(self) -> None:
        self._connection.close()

    def send(self, message: Any) -> None:
        if os.getpid() == self._pid:  # not from a loader's worker
            with self._lock:
                self._connection.send(message)

    def ask(self, message: Any) -> Any:
        self.send(message)
        while isinstance(reply := self._connection.recv(), Order):
            self._order = reply
        return reply

    def order(self) -> Order | None:
        while self._connection.poll():
            self._order = self._connection.recv()
        return self._order
