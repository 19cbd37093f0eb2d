"""Starts the processes that a launch runs beside itself: local agents, and a detached controller."""

import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.errors import SweepError
from isosweep.settings import Settings

_EXIT_SECONDS = 45
"""How long an agent may take to exit by itself once the sweep has ended."""
_KEEP_LOG_SECONDS = 7 * 24 * 3600
"""How long the log of a detached or failed agent is kept after its last line."""

_log_numbers = itertools.count()


class BackgroundCommand:
    """Runs a `sweep` command in a session of its own, with its output in a log file."""

    def __init__(self, arguments: Sequence[str], log: Path, variables: Mapping[str, str] | None = None) -> None:
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "isosweep", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**os.environ, **(variables or {})},
                start_new_session=True,
            )

    def last_line(self) -> str:
        """Return the last line of the command's output, which says why it failed if it did."""
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "It printed nothing."


def agent_name(index: int) -> str:
    """Return the name of the local agent with that index."""
    return f"{socket.gethostname()}-{index}"


def start_agents(settings: Settings, sweep: str, limits: Sequence[int | None], detach: bool) -> list[BackgroundCommand]:
    """Start an agent for each memory limit, where None is no limit. They divide this machine, and exit with the sweep.

    Unless they are detached, they also stop when this process dies.
    """
    log_dir = settings.folder("logs")
    _delete_old_logs(log_dir)
    agents = []
    for index, limit in enumerate(limits):
        flags = ["--exit-when-done", "--name", agent_name(index), "--share", str(index), str(len(limits))]
        if limit is not None:
            flags.append(f"--memory-limit={limit}")
        if not detach:
            flags += ["--parent", str(os.getpid())]
        log = log_dir / f"agent-{os.getpid()}-{next(_log_numbers)}.log"
        agents.append(BackgroundCommand(["agent", *flags, "--", sweep], log))
    return agents


def raise_if_all_failed(agents: Sequence[BackgroundCommand]) -> None:
    """Raise `SweepError` if there are agents, and each has exited with an error."""
    if agents and all(agent.process.poll() not in (None, 0) for agent in agents):
        status = agents[0].process.returncode
        if status < 0:
            raise SweepError(f"The local agents were killed by signal {-status}. Run the same command again to go on.")
        raise SweepError(f"The local agents failed. {agents[0].last_line()} (from {agents[0].log})")


@contextmanager
def local_agents(settings: Settings, sweep: str, limits: Sequence[int | None]) -> Iterator[list[BackgroundCommand]]:
    """Run an agent for each memory limit during the block. If the block raises, they hand their trials back."""
    agents = start_agents(settings, sweep, limits, detach=False)
    timeout = _EXIT_SECONDS
    try:
        yield agents
    except BaseException:
        timeout = HAND_BACK_SECONDS
        for agent in agents:
            agent.process.terminate()
        raise
    finally:
        _wait_or_kill(agents, timeout)


def _wait_or_kill(agents: Sequence[BackgroundCommand], timeout: float) -> None:
    """Give each agent `timeout` seconds to exit, kill the rest, and delete the logs of those that succeeded."""
    try:
        for agent in agents:
            with suppress(subprocess.TimeoutExpired):
                agent.process.wait(timeout)
    finally:
        for agent in agents:
            agent.process.kill()
            if agent.process.returncode == 0:
                agent.log.unlink(missing_ok=True)


def _delete_old_logs(log_dir: Path) -> None:
    for log in log_dir.glob("agent-*.log"):
        with suppress(OSError):
            if time.time() - log.stat().st_mtime > _KEEP_LOG_SECONDS:
                log.unlink()
