"""Processes forked from a server that has already imported torch, Lightning and wandb."""

import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from isosweep.errors import SweepError
from isosweep.protocol import Outcome
from isosweep.trial import entry
from isosweep.trial.job import Job, Survey

_EXIT_SECONDS = 40
"""What a finished trial gets to close its W&B run."""
_NOT_INHERITED = ("SWEEP_TOKEN", "LOCAL_RANK", "RANK", "WORLD_SIZE", "NODE_RANK", "GROUP_RANK")


@cache
def warm_up() -> Any:
    """Start the fork server, which imports in the background."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["isosweep.trial.preload"])
    # A user's file must not shadow a library there. And threads that spin while idle would starve a second agent.
    extra = {
        name: value for name, value in (("PYTHONSAFEPATH", "1"), ("GOMP_SPINCOUNT", "2000")) if name not in os.environ
    }
    os.environ.update(extra)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # inherited: Ctrl-C must not break its imports
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for name in extra:
            del os.environ[name]
    return context


class Ranks:
    """The processes of one trial. Rank 0 reports; the others speak only when they fail."""

    def __init__(self, launches: Sequence[entry.Launch]) -> None:
        self._log = launches[0].log
        self._processes, self._pipes = [], []
        for launch in launches:
            ours, theirs = multiprocessing.Pipe()
            process = warm_up().Process(target=entry.main, args=(launch, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        self._alive = list(range(len(launches)))
        self._asking = 0

    def receive(self, timeout: float | None) -> Any:
        """The next message; None if there is none in time. A process that dies gives a failed `Outcome`."""
        wait([item for rank in self._alive for item in (self._pipes[rank], self._processes[rank].sentinel)], timeout)
        for rank in list(self._alive):
            process, pipe = self._processes[rank], self._pipes[rank]
            has_exited = process.exitcode is not None
            if pipe.poll():
                with suppress(EOFError, OSError):
                    self._asking = rank
                    return pipe.recv()
            elif not has_exited:
                continue
            process.join(5)
            if rank == 0 or process.exitcode:
                return Outcome(state="failed", error=self._death(process.exitcode))
            self._alive.remove(rank)
        return None

    def reply(self, message: Any) -> None:
        with suppress(OSError):
            self._pipes[self._asking].send(message)

    def let_finish(self) -> None:
        self._processes[self._asking].join(_EXIT_SECONDS)

    def kill(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()  # first, in case it has not made its own group yet
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            process.close()
            pipe.close()

    def _death(self, status: int | None) -> str:
        cause = (
            f"was killed by {signal.Signals(-status).name}" if status and status < 0 else f"exited with status {status}"
        )
        hint = " The system may have run out of memory: try --memory-limit." if status == -signal.SIGKILL else ""
        tail = ""
        if self._log is not None and self._log.exists():
            with self._log.open("rb") as file:
                file.seek(max(0, self._log.stat().st_size - 2000))
                tail = file.read().decode(errors="replace").strip()
        return f"The trial's process {cause}.{hint}" + (f" Its output ended:\n{tail}" if tail else "")


@contextmanager
def started(job: Job, log: Path | None) -> Iterator[Ranks]:
    """The job's processes. None of them, and no child of theirs, outlives the block."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(job.resources.gpus)
    count = job.resources.ranks if job.action == "train" else 1
    own = [{}] if count == 1 else [{"LOCAL_RANK": str(rank)} for rank in range(count)]
    if count > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    ranks = Ranks([entry.Launch("isosweep.trial.actions:run", job, environment | extra, log) for extra in own])
    try:
        yield ranks
    finally:
        ranks.kill()


def survey(with_free_memory: bool = False) -> Survey:
    process = Ranks([entry.Launch("isosweep.trial.survey:run", with_free_memory, dict(os.environ), None)])
    try:
        while not isinstance(found := process.receive(None), Survey):
            if isinstance(found, Outcome):
                raise SweepError(f"Cannot look at this machine's devices. {found.error}")
        return found
    finally:
        process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
