"""Processes forked from a server that has already imported torch, Lightning and wandb."""

import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from isosweep.settings import SECRETS
from isosweep.trial import main
from isosweep.trial.messages import DeviceInventory, Job, StopRequest, TaskResult, TrialEnded, death

_EXIT_SECONDS = 40
"""What a finished trial gets to close its W&B run."""
_NOT_INHERITED = (*SECRETS, "RAY_AUTH_TOKEN")
_OF_A_RANK = re.compile(
    r"(LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
    r"|SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS.*|TASKS_PER_NODE|NNODES|JOB_NUM_NODES|STEP_NUM_.*)"
    r"|(TORCHELASTIC|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|PMIX|JSM_NAMESPACE)_.*"
)
"""Variables by which torchrun, Slurm, MPI or LSF tell a process that it is one rank of a job that they have started."""
# A user's file must not shadow a library in the fork server. And threads that spin while idle starve other agents.
_FOR_FORK_SERVER = {"PYTHONSAFEPATH": "1", "GOMP_SPINCOUNT": "2000"}
_environment_lock = threading.Lock()


def warm_up() -> Any:
    """Start the fork server if it is not running. It imports in the background."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["isosweep.trial.preload"])
    with _environment_lock:
        _forget_rank()
        extra = {name: value for name, value in _FOR_FORK_SERVER.items() if name not in os.environ}
        os.environ.update(extra)
        resource_tracker.ensure_running()  # first, since starting it clears the mask
        # Inherited: a signal that is sent to the whole job must end neither the fork server nor the wardens.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, main.JOB_SIGNALS)
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for name in extra:
                del os.environ[name]
    return context


def retire_fork_server() -> None:
    """Let the fork server end, so that the next trial starts a new one. Running trials do not need it."""
    server: Any = vars(forkserver)["_forkserver"]
    with server._lock:
        if server._forkserver_pid is not None:
            os.close(server._forkserver_alive_fd)
            os.kill(server._forkserver_pid, signal.SIGKILL)
            os.waitpid(server._forkserver_pid, 0)
            server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None


def _forget_rank() -> None:
    """A trial is no rank of the job that the agent runs in. Lightning reads these as the fork server imports it."""
    names = [name for name in os.environ if _OF_A_RANK.fullmatch(name)]
    if "WORLD_SIZE" in names:
        names += ["MASTER_ADDR", "MASTER_PORT"]
    for name in names:
        os.environ.pop(name, None)


class _Rank:
    """A trial's process, under its warden."""

    def __init__(self, launch: main.Launch) -> None:
        (self.pipe, their_pipe), (self.leash, their_leash) = multiprocessing.Pipe(), multiprocessing.Pipe()
        self._warden = warm_up().Process(target=main.main, args=(launch, their_pipe, their_leash))
        self._warden.start()
        their_pipe.close()
        their_leash.close()
        self._status: int | None = None
        self._has_lost_warden = False

    def status(self, timeout: float = 0) -> int | None:
        """Its exit status, or minus the signal that ended it; None while it runs."""
        if self._status is None and self.leash.poll(timeout):
            try:
                self._status = self.leash.recv()
            except (EOFError, OSError):  # the warden itself was killed
                self._status, self._has_lost_warden = -signal.SIGKILL, True
        return self._status

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            self.leash.send(int(number))

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            warden = psutil.Process(self._warden.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in (warden, *warden.children(recursive=True)))
        return False

    def kill(self) -> None:
        if self.status() is None:
            self.send_signal(signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.kill(self._warden.pid, signal.SIGCONT)
            self.status(_EXIT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._warden.pid, signal.SIGKILL)
        if self._has_lost_warden:
            _kill_session(self._warden.pid)
        self._warden.join(1)
        self.pipe.close()
        self.leash.close()


class TrialProcesses:
    """The processes of one trial. Rank 0 reports; the others speak only when they fail."""

    def __init__(self, launches: Sequence[main.Launch]) -> None:
        self._ranks = [_Rank(launch) for launch in launches]
        self._alive = list(self._ranks)
        self._asking = self._ranks[0]

    def receive(self, timeout: float | None) -> Any:
        """The next message; None if there is none in time. A process that dies gives a failed `TrialEnded`."""
        wait([end for rank in self._alive for end in (rank.pipe, rank.leash)], timeout)
        for rank in list(self._alive):
            status = rank.status()  # first, so that its last messages are read before its death is
            if rank.pipe.poll():
                with suppress(EOFError, OSError):
                    return self._heard(rank, rank.pipe.recv())
                status = rank.status(timeout or 1)
            if status is not None and (status or rank is self._ranks[0]):
                return death(status)
            if status is not None:
                self._alive.remove(rank)
        return None

    def reply(self, message: Any) -> None:
        with suppress(OSError):
            self._asking.pipe.send(message)

    def order(self, order: StopRequest) -> None:
        for rank in self._alive:
            with suppress(OSError):
                rank.pipe.send(order)

    def show_stacks(self) -> None:
        """Have each process write where it is to the log, rank 0 last."""
        for rank in reversed(self._alive):
            rank.send_signal(main.SHOW_STACK)
            rank.status(0.3)

    def is_frozen(self) -> bool:
        return any(rank.is_frozen() for rank in self._alive)

    def let_finish(self) -> None:
        self._asking.status(_EXIT_SECONDS)

    def kill(self) -> None:
        while self._ranks:
            self._ranks.pop().kill()

    def _heard(self, rank: _Rank, message: Any) -> Any:
        """When one rank is killed, the others fail for want of it. Its death is the cause to report."""
        self._asking = rank
        others = [other for other in self._alive if other is not rank]
        if others and isinstance(message, TrialEnded) and message.outcome.state == "failed":
            wait([other.leash for other in others], 1.5)
            return next((death(status) for other in others if (status := other.status())), message)
        return message


@contextmanager
def started(job: Job, log: Path | None) -> Iterator[TrialProcesses]:
    """The job's processes. None of them, and no child of theirs, outlives the block."""
    with _environment_lock:
        _forget_rank()
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(job.resources.gpus)
    count = 1 if job.action in ("probe", "verify", "prepare") or job.sweep.recipe is None else job.resources.ranks
    own = [{}] if count == 1 else [{"LOCAL_RANK": str(rank)} for rank in range(count)]
    if count > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    target = "isosweep.trial.tasks:prepare" if job.action == "prepare" else "isosweep.trial.recipe_runner:run"
    ranks = TrialProcesses([main.Launch(target, job, environment | extra, log) for extra in own])
    try:
        yield ranks
    finally:
        ranks.kill()


def call(target: str, argument: Any, **variables: str) -> DeviceInventory | TaskResult | TrialEnded:
    """What `module:function` finds, in a process of its own."""
    process = TrialProcesses([main.Launch(target, argument, os.environ | variables, None)])
    try:
        while not isinstance(found := process.receive(None), DeviceInventory | TaskResult | TrialEnded):
            pass
        return found
    finally:
        process.kill()


def _kill_session(session: int) -> None:
    """A program has a process group of its own, in its warden's session."""
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
