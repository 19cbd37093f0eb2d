"""The processes that `sweep launch` starts beside itself: local agents, and a detached controller."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.errors import SweepError
from isosweep.settings import Settings

_EXIT_SECONDS = 45
_LOG_SECONDS = 7 * 24 * 3600
"""How long the log of a detached or failed agent is kept after its last line."""


def spawn(arguments: Sequence[str], log: Path, **variables: str) -> "subprocess.Popen[bytes]":
    with log.open("wb") as file:
        command = [sys.executable, "-P", "-m", "isosweep", *arguments]
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=os.environ | variables,
            start_new_session=True,
        )


def last_line(log: Path) -> str:
    return (log.read_text(errors="replace").strip().splitlines() or ["It printed nothing."])[-1]


def start_agents(home: Settings, sweep: str, count: int, tied: bool) -> "dict[subprocess.Popen[bytes], Path]":
    """Agents that divide this machine among them, with their logs. If `tied`, they stop when this process dies."""
    for old in home.folder("logs").glob("agent-*.log"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _LOG_SECONDS:
                old.unlink()
    agents = {}
    for index in range(count):
        log = home.folder("logs") / f"agent-{os.getpid()}-{index}.log"
        options = ["--exit-when-done", "--name", f"{socket.gethostname()}-{index}", "--share", str(index), str(count)]
        agents[spawn(["agent", *options, *(["--parent", str(os.getpid())] * tied), "--", sweep], log)] = log
    return agents


@contextmanager
def local_agents(home: Settings, sweep: str, count: int) -> Iterator[None]:
    """Agents for the length of the block. If all of them fail, so does the block, instead of waiting for ever."""
    agents = start_agents(home, sweep, count, tied=True)
    leaving, all_failed, patience = threading.Event(), threading.Event(), _EXIT_SECONDS

    def watch() -> None:
        if agents and all(agent.wait() for agent in agents) and not leaving.is_set():
            all_failed.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException:
        leaving.set()
        patience = HAND_BACK_SECONDS
        for agent in agents:
            agent.terminate()
        if all_failed.is_set():
            log = next(iter(agents.values()))
            raise SweepError(f"The local agents failed. {last_line(log)} (from {log})") from None
        raise
    finally:
        leaving.set()
        try:
            for agent in agents:
                with suppress(subprocess.TimeoutExpired):
                    agent.wait(patience)
        finally:
            for agent, log in agents.items():
                agent.kill()
                if agent.returncode == 0:
                    log.unlink(missing_ok=True)
