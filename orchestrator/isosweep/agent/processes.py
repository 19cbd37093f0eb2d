"""Starts a trial's processes, talks to them and kills them.

They are forked from a server that has already imported torch, Lightning and wandb, so they start quickly.
"""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from isosweep import _compat, temporary_files
from isosweep.environment import variables_set
from isosweep.settings import SECRETS
from isosweep.trial import main
from isosweep.trial.failures import death
from isosweep.trial.messages import DeviceInventory, Job, StopRequest, TaskResult, TrialEnded
from isosweep.trial.placement import RANK_VARIABLE

_EXIT_SECONDS = 40
"""How long a finished trial gets to close its W&B run."""
_HIDDEN_VARIABLES = (*SECRETS, "RAY_AUTH_TOKEN")
_FORK_SERVER_DEFAULTS = {
    "PYTHONSAFEPATH": "1",  # A user's file must not shadow a library.
    "GOMP_SPINCOUNT": "2000",  # Threads that spin while they are idle starve other agents.
}
_HASH_SEED = {"PYTHONHASHSEED": "0"}
"""The variable that gives sets of strings the same order in every attempt, whatever the agent's own value is."""
_environment_lock = threading.Lock()


class TrialProcesses:
    """Holds the processes of one trial, one for each rank. Rank 0 reports; the others send only their failures."""

    def __init__(self, launches: Sequence[main.Launch]) -> None:
        self._ranks = [_RankProcess(launch) for launch in launches]
        self._alive = list(self._ranks)
        self._last_sender = self._ranks[0]

    def receive(self, timeout: float | None) -> Any:
        """Return the next message, or None if none comes in time. A process that dies gives a failed `TrialEnded`."""
        pipes = [pipe for rank in self._alive for pipe in (rank.pipe, rank.control_pipe)]
        wait(pipes, timeout)
        for rank in list(self._alive):
            status = rank.exit_status()  # This comes first, so that a process's last messages precede its death.
            if rank.pipe.poll():
                with suppress(EOFError, OSError):
                    message = rank.pipe.recv()
                    self._last_sender = rank
                    return self._root_cause(rank, message)
                status = rank.exit_status(timeout or 1)
            if status is None:
                continue
            if status != 0 or rank is self._ranks[0]:
                return death(status)
            self._alive.remove(rank)
        return None

    def reply(self, message: Any) -> None:
        """Answer the process that sent the last message, if it is still there."""
        with suppress(OSError):
            self._last_sender.pipe.send(message)

    def request_stop(self, request: StopRequest) -> None:
        """Ask every process to stop before its next update."""
        for rank in self._alive:
            with suppress(OSError):
                rank.pipe.send(request)

    def show_stacks(self) -> None:
        """Have each process write its stack to the log, rank 0 last."""
        for rank in reversed(self._alive):
            rank.send_signal(main.SHOW_STACK)
            rank.exit_status(timeout=0.3)

    def is_frozen(self) -> bool:
        """Return whether a signal such as SIGSTOP has stopped any of the processes."""
        return any(rank.is_frozen() for rank in self._alive)

    def let_finish(self) -> None:
        """Wait, for a limited time, for the process that sent the last message to exit."""
        self._last_sender.exit_status(_EXIT_SECONDS)

    def kill(self) -> None:
        """Kill every process and its children. Calling this again does nothing."""
        while self._ranks:
            self._ranks.pop().kill()

    def _root_cause(self, sender: "_RankProcess", message: Any) -> Any:
        """Return the message, unless it is a failure that follows from another rank's death. Then return that death."""
        others = [rank for rank in self._alive if rank is not sender]
        is_failure = isinstance(message, TrialEnded) and message.outcome.state == "failed"
        if others and is_failure:
            wait([rank.control_pipe for rank in others], timeout=1.5)
            for rank in others:
                if status := rank.exit_status():
                    return death(status)
        return message


@contextmanager
def started(job: Job, log: Path | None) -> Iterator[TrialProcesses]:
    """Start the job's processes, which print to the file `log` if it is given.

    None of them, no child of theirs, and none of their temporary files outlives the block.
    """
    target = "isosweep.trial.main:run_job"
    with ExitStack() as stack:
        if job.checkpoints is None:
            temporary_dir = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            job = replace(job, temporary_dir=Path(temporary_dir))
        stack.callback(temporary_files.delete_recorded, job.work_dir)  # A supervisor that is killed cannot do it.
        launches = [main.Launch(target, job, environment, log, job.work_dir) for environment in _rank_environments(job)]
        ranks = TrialProcesses(launches)
        stack.callback(ranks.kill)
        yield ranks


def call(target: str, argument: Any, **variables: str) -> DeviceInventory | TaskResult | TrialEnded:
    """Run `module:function` in a process of its own, with extra environment variables, and return its result.

    If the function fails, the result is a `TrialEnded`.
    """
    process = TrialProcesses([main.Launch(target, argument, os.environ | _device_order() | variables, None)])
    try:
        while True:
            message = process.receive(timeout=None)
            if isinstance(message, DeviceInventory | TaskResult | TrialEnded):
                return message
    finally:
        process.kill()


def retire_fork_server() -> None:
    """End the fork server, so that the next trial starts a new one. Running trials do not need it."""
    _compat.stop_fork_server()


class _RankProcess:
    """Runs one rank of a trial, as the child of a supervisor process.

    `pipe` carries the rank's messages. `control_pipe` carries signals to the supervisor, and the exit status back.
    """

    def __init__(self, launch: main.Launch) -> None:
        self.pipe, child_pipe = multiprocessing.Pipe()
        self.control_pipe, child_control_pipe = multiprocessing.Pipe()
        context = _ensure_fork_server()
        self._supervisor = context.Process(target=main.main, args=(launch, child_pipe, child_control_pipe))
        self._supervisor.start()
        child_pipe.close()
        child_control_pipe.close()
        self._exit_status: int | None = None
        self._was_supervisor_killed = False

    def exit_status(self, timeout: float = 0) -> int | None:
        """Return the rank's exit status, or minus the signal that ended it, or None if it runs beyond the timeout."""
        if self._exit_status is None and self.control_pipe.poll(timeout):
            try:
                self._exit_status = self.control_pipe.recv()
            except (EOFError, OSError):
                self._exit_status = -signal.SIGKILL
                self._was_supervisor_killed = True
        return self._exit_status

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            self.control_pipe.send(int(number))

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            supervisor = psutil.Process(self._supervisor.pid)
            family = [supervisor, *supervisor.children(recursive=True)]
            return any(process.status() == psutil.STATUS_STOPPED for process in family)
        return False

    def kill(self) -> None:
        if self.exit_status() is None:
            self.send_signal(signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.kill(self._supervisor.pid, signal.SIGCONT)  # A frozen supervisor could not pass the signal on.
            self.exit_status(_EXIT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._supervisor.pid, signal.SIGKILL)
        if self._was_supervisor_killed:
            _kill_session(self._supervisor.pid)
        self._supervisor.join(1)
        self.pipe.close()
        self.control_pipe.close()


def _ensure_fork_server() -> Any:
    """Start the fork server if it is not running, and return its multiprocessing context.

    The server does its imports in the background.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["isosweep.trial.preload"])
    with _environment_lock:
        _unset_rank_variables()
        added = {name: value for name, value in _FORK_SERVER_DEFAULTS.items() if name not in os.environ}
        resource_tracker.ensure_running()  # This comes first, because starting it clears the signal mask.
        # The mask is inherited. A signal to the whole cluster job must end neither the server nor the supervisors.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, main.JOB_SIGNALS)
        try:
            with variables_set(**added, **_HASH_SEED):
                forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return context


def _rank_environments(job: Job) -> list[dict[str, str]]:
    """Return the environment of each process that the job needs."""
    with _environment_lock:
        _unset_rank_variables()
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
    environment |= _device_order() | _HASH_SEED
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(job.resources.gpus)
    if job.placement is not None:
        # Only rank 0 has a W&B run, whatever a script opens.
        tracking = {"WANDB_MODE": "disabled"} if job.placement.rank > 0 else {}
        return [environment | job.placement.variables | tracking]
    if job.starts_own_ranks or job.action in ("probe", "verify", "prepare") or job.resources.ranks == 1:
        return [environment]
    environment["MASTER_ADDR"] = "127.0.0.1"
    environment["MASTER_PORT"] = str(_free_port())
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    return [environment | {"LOCAL_RANK": str(rank)} for rank in range(job.resources.ranks)]


def _device_order() -> dict[str, str]:
    """Return the variable that makes CUDA number GPUs as nvidia-smi does, unless the user has listed some already."""
    return {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _unset_rank_variables() -> None:
    """Remove the variables that would make a trial take itself for a rank of the job that the agent runs in.

    They must leave the agent's own environment, because Lightning reads them as the fork server imports it.
    """
    names = [name for name in os.environ if RANK_VARIABLE.fullmatch(name)]
    if "WORLD_SIZE" in names:
        names += ["MASTER_ADDR", "MASTER_PORT"]
    for name in names:
        os.environ.pop(name, None)


def _kill_session(session: int) -> None:
    """Kill every process in a supervisor's session. This reaches a program, which has a process group of its own."""
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
