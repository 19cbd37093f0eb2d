"""Defines the job that a trial's process is given, and the pipe between that process and its agent.

The pipe carries the classes here, and some of the controller's messages in `isosweep.protocol.agent_api`.
"""

import os
import signal
import threading
import time
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from isosweep.code.code_copy import CodeCopy
from isosweep.protocol.agent_api import Outcome, WandbRunInfo
from isosweep.protocol.packages import Packages
from isosweep.protocol.records import AuditMark
from isosweep.script.own_files.owner import Owner
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.trial.placement import Placement


@dataclass(frozen=True)
class Resources:
    """Holds the share of a machine that one trial may use."""

    gpus: tuple[str, ...] = ()
    """The entries of CUDA_VISIBLE_DEVICES, one for each rank. With none, the ranks run on the CPU."""
    ranks: int = 1
    threads: int = 1
    """The number of torch's threads, for all ranks together."""
    cores: int = 1
    """The number of cores for all ranks together, which bounds their loader workers."""
    memory_limit: int | None = None
    """The bytes that each rank's tensors may take."""
    max_micro_batch: float | None = None
    has_free_memory: bool = field(default=False, compare=False)
    """Whether the trial's share of memory was seen to be free when it got its devices."""
    has_taken_memory: bool = field(default=False, compare=False)
    """Whether another process was seen to hold much of the trial's share of memory when it got its devices."""
    memory: int = field(default=0, compare=False)
    """The bytes that the trial may use on its smallest device."""

    @property
    def loader_workers(self) -> int:
        """The most loader workers that one rank may start."""
        return max(1, self.cores // self.ranks)


@dataclass(frozen=True)
class Job:
    """Says what a trial's process is to do, and with what."""

    action: Literal["train", "self-test", "self-test with validation", "probe", "verify", "prepare"]
    """What the process is to do. Both kinds of `self-test` make one update, to show whether this machine can."""
    sweep: Sweep
    number: int
    params: Params
    resources: Resources
    folder: Path
    """The state folder, which holds the trial's own files and its offline W&B runs."""
    tracking: WandbRunInfo | None = None
    agent: str | None = None
    """The agent's name."""
    checkpoints: Path | None = None
    """The folder for the attempt's checkpoints and its W&B history. With None, no checkpoint is saved."""
    resume_from: Path | None = None
    resumed_number: int = -1
    """The `updates` in the record of the checkpoint at `resume_from`."""
    audit_mark: AuditMark | None = None
    """How much of the run that led to `resume_from` is known to be exact. None stands for all of it."""
    failed_modes: tuple[str, ...] = ()
    """The ways of running a batch that have failed an audit in earlier attempts."""
    has_restarted: bool = False
    """Whether the trial has had to start again, because a checkpoint turned out to be of another run."""
    logs_own_metric: bool = False
    """Whether the program is known to log the metric in a way that replaces what it gives to TensorBoard."""
    downloads: tuple[str, ...] = ()
    """The values of `--download`, for the recipe's `prepare` hook."""
    require_exact: bool = False
    """Whether to refuse an inexact split although the sweep allows one, since a larger agent can try."""
    keeps_last_weights: bool = False
    """Whether a recipe saves its last weights even if earlier ones gave its value."""
    placement: Placement | None = None
    """This process's place, if it is one of the ranks that torchrun or srun has started."""
    code: CodeCopy | None = None
    """The shipped code to run, if the sweep has any."""
    imports: tuple[str, ...] = ()
    """The top-level names whose packages' versions the trial's record holds."""
    packages: Packages | None = None
    """Those versions, for a command that keeps the trial's record itself, if they are known beforehand."""
    temporary_dir: Path | None = None
    """The work folder of a job that saves no checkpoint. It is made when the job's processes are started."""

    @property
    def work_dir(self) -> Path:
        """The folder for the attempt's own files, once its processes have been started."""
        folder = self.checkpoints or self.temporary_dir
        assert folder is not None
        return folder

    @property
    def counts_updates(self) -> bool:
        """Whether the trial knows its updates from the start, and reports at a few set ones, as a recipe does."""
        return self.sweep.recipe is not None

    @property
    def starts_own_ranks(self) -> bool:
        """Whether the user's code starts a process for each device itself, as a program does."""
        return self.sweep.recipe is None

    @property
    def can_self_test(self) -> bool:
        """Whether an agent can make one update of the sweep's code, to find out if a failure was its own fault."""
        return self.sweep.recipe is not None

    @property
    def split_options(self) -> dict[str, Any]:
        """The arguments of `isobatch.Trainer` that say how a batch may be cut, without those at their defaults."""
        options = self.sweep.training.model_dump(
            include={"split", "require_exact", "randomness", "batch_norm_group"}, exclude_defaults=True
        )
        return options | {"require_exact": True} if self.require_exact else options

    @property
    def verify(self) -> Literal["note", "refuse"]:
        """What to do about a checkpoint of another run. A trial starts again only once, so that it cannot loop."""
        return "note" if self.has_restarted else "refuse"

    def owner(self, first_attempt: int, private_folder: Path) -> Owner:
        """Return the name of the trial's own folders. It changes whenever the trial starts from its beginning."""
        assert self.tracking is not None
        suffix = f"-{first_attempt}" if first_attempt > 1 else ""
        sweep = None if self.agent is None else self.sweep.name
        name = f"trial-{self.number}-{self.tracking.run_id}{suffix}"
        program = str(self.sweep.recipe or self.sweep.program or self.sweep.command)
        return Owner(name, sweep, program, str(private_folder), str(self.folder / "claims"), started_at=time.time())

    @property
    def max_micro_batch(self) -> float | None:
        """The smaller of the sweep's limit on a micro-batch and the agent's."""
        limits = (self.sweep.training.max_micro_batch, self.resources.max_micro_batch)
        return min((limit for limit in limits if limit is not None), default=None)


@dataclass(frozen=True)
class TaskResult:
    """Holds the result of a job that is not training, as fields for `--json` and as text."""

    fields: dict[str, Any]
    text: str
    passed: bool = True


@dataclass(frozen=True)
class Gpu:
    """Describes one GPU, or one MIG instance."""

    visible_as: str
    """The GPU's entry in CUDA_VISIBLE_DEVICES."""
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int | None
    bf16: bool
    problem: str | None = None
    """Why torch cannot use the GPU, if it cannot."""

    def __str__(self) -> str:
        return f"GPU {self.visible_as} ({self.name})"

    @property
    def is_mig(self) -> bool:
        """Whether the device is a MIG instance, which is a part of a GPU."""
        return self.visible_as.startswith("MIG-")


@dataclass(frozen=True)
class DeviceInventory:
    """Describes the machine as a trial would find it."""

    gpus: list[Gpu] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    torch_works: bool = True
    cuda_error: str | None = None
    """Why torch sees no GPU at all, if it sees none."""


class StopRequest(StrEnum):
    """Asks a trial to end before its next update. The agent may send one at any time.

    On any request but `PRUNE`, the trial saves a checkpoint and is released, so that a later attempt can resume it.
    """

    PREEMPT = "preempt"
    PRUNE = "prune"
    PAUSE = "pause"


@dataclass(frozen=True)
class StillRunning:
    """Says that the trial has just finished a batch."""

    updates: int
    is_validating: bool = False


@dataclass(frozen=True)
class Saving:
    """Says that the trial has begun to write a checkpoint."""


@dataclass(frozen=True)
class TrialEnded:
    """Gives an attempt's outcome. The agent answers with the trial's record if that has now ended, or else None."""

    outcome: Outcome
    is_asking: bool = True
    """Whether the process waits for the agent's answer. One that is dead or hung does not."""
    bad_input: bool = False
    blames_machine: bool = False
    """Whether the error is of a kind that a missing file or a bad driver gives."""
    is_disk_full: bool = False
    """Whether the error says that a disk had no room."""


class Channel:
    """Sends and receives messages at the trial's end of the pipe to its agent."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        self._pid = os.getpid()
        self._stop_request: StopRequest | None = None

    def obey_sigterm(self) -> None:
        """Treat SIGTERM as pre-emption. A cluster may signal every process of a job, and not only the agent."""

        def on_sigterm(*_: object) -> None:
            if self._stop_request is not StopRequest.PRUNE:
                self._stop_request = StopRequest.PREEMPT

        signal.signal(signal.SIGTERM, on_sigterm)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def send(self, message: Any) -> None:
        """Send a message. In a forked process, such as a loader's worker, do nothing."""
        if os.getpid() == self._pid:
            with self._send_lock:
                self._connection.send(message)

    def ask(self, message: Any) -> Any:
        """Send a message, and return the agent's reply. A stop request that comes first is remembered."""
        self.send(message)
        while True:
            reply = self._connection.recv()
            if not isinstance(reply, StopRequest):
                return reply
            self._stop_request = reply

    def remember_pause(self) -> None:
        """Act as if `PAUSE` had been requested. A report's reply says so a moment before that request arrives."""
        self._stop_request = self._stop_request or StopRequest.PAUSE

    def stop_request(self) -> StopRequest | None:
        """Return the latest stop request, if there has been one, without waiting."""
        while self._connection.poll():
            self._stop_request = self._connection.recv()
        return self._stop_request

    def close(self) -> None:
        """Close this process's copy of the pipe."""
        self._connection.close()
