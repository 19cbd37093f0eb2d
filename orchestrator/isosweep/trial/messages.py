"""What a trial process is asked to do, and what it finds.

The pipe between a trial's process and its agent, and what goes through it besides the controller's messages.
"""

import os
import signal
import threading
from dataclasses import dataclass, field
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from isosweep.protocol.agent_api import Outcome, WandbRunInfo
from isosweep.sweepfile.schema import Params, Sweep


@dataclass(frozen=True)
class Resources:
    gpus: tuple[str, ...] = ()
    """Entries of CUDA_VISIBLE_DEVICES, one per rank. With none, the ranks run on the CPU."""
    ranks: int = 1
    threads: int = 1
    cores: int = 1
    """The trial's share, which bounds its loader workers. This and `threads` are for all ranks together."""
    memory_limit: int | None = None
    max_micro_batch: float | None = None
    has_free_memory: bool = field(default=False, compare=False)
    """Whether its share of memory was seen to be free when it got its devices."""

    @property
    def loader_workers(self) -> int:
        return max(1, self.cores // self.ranks)


@dataclass(frozen=True)
class Job:
    action: Literal["train", "rehearse", "rehearse with validation", "probe", "verify", "prepare"]
    """`rehearse` makes one update, to show whether this machine can."""
    sweep: Sweep
    number: int
    params: Params
    resources: Resources
    folder: Path
    """For the trial's own files, and offline W&B runs."""
    tracking: WandbRunInfo | None = None
    agent: str | None = None
    checkpoints: Path | None = None
    """The folder to save them in, and the history for W&B."""
    resume_from: Path | None = None
    resumed_number: int = -1
    """The `updates` of that checkpoint's record."""
    downloads: tuple[str, ...] = ()
    """The parts of LibriSpeech that `prepare` fetches first."""

    @property
    def max_micro_batch(self) -> float | None:
        """The smaller of the sweep's and the agent's."""
        limits = (self.sweep.training.max_micro_batch, self.resources.max_micro_batch)
        return min((limit for limit in limits if limit is not None), default=None)


@dataclass(frozen=True)
class TaskResult:
    """The answer to a probe or a verification."""

    fields: dict[str, Any]
    text: str
    passed: bool = True


@dataclass(frozen=True)
class Gpu:
    visible_as: str
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int | None
    bf16: bool

    def __str__(self) -> str:
        return f"GPU {self.visible_as} ({self.name})"

    @property
    def is_mig(self) -> bool:
        return self.visible_as.startswith("MIG-")


@dataclass(frozen=True)
class DeviceInventory:
    """The machine as a trial would find it."""

    gpus: list[Gpu] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    torch_works: bool = True


class StopRequest(Enum):
    """From the agent, at any time. The trial obeys before its next update."""

    PREEMPT = "checkpoint, and end"
    PRUNE = "end"


@dataclass(frozen=True)
class StillRunning:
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
class TrialEnded:
    """The agent answers with the trial's record if that has now ended, or else with None."""

    outcome: Outcome
    is_asking: bool = True
    """False if the process is dead or hung, and waits for no answer."""
    bad_input: bool = False
    blames_machine: bool = False
    """The error is of a kind that a missing file or a bad driver gives."""


def death(status: int) -> TrialEnded:
    """Of a process that ended with no word. `status` is its exit status, or minus the signal."""
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    hint = " If the system ran out of memory, try --memory-limit." if status == -signal.SIGKILL else ""
    error = f"The trial's process {cause}.{hint}"
    return TrialEnded(
        Outcome(state="failed", error=error, cause="killed" if from_outside else "crashed"), is_asking=False
    )


class Channel:
    """The trial's end."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock, self._pid = connection, threading.Lock(), os.getpid()
        self._order: StopRequest | None = None

    def obey_sigterm(self) -> None:
        """A cluster may signal every process of a job, and not only the agent."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_order", self._order or StopRequest.PREEMPT))
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def close(self) -> None:
        self._connection.close()

    def send(self, message: Any) -> None:
        if os.getpid() == self._pid:  # not from a loader's worker
            with self._lock:
                self._connection.send(message)

    def ask(self, message: Any) -> Any:
        self.send(message)
        while isinstance(reply := self._connection.recv(), StopRequest):
            self._order = reply
        return reply

    def order(self) -> StopRequest | None:
        while self._connection.poll():
            self._order = self._connection.recv()
        return self._order
