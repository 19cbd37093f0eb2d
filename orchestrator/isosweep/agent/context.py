"""What an agent's attempts share."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from isosweep.agent.preloaded import PreloadedCode
from isosweep.client.agents import AgentClient
from isosweep.client.connection import Unreachable
from isosweep.home import Home
from isosweep.protocol.agents import AgentInfo

T = TypeVar("T")

CHECK_SECONDS = 0.2
"""How soon a wait notices that the agent is stopping."""
AWAY_SECONDS = 3
"""How long a stopping agent waits for a controller that does not answer."""


class Stopped(Exception):
    """The agent was told to stop."""


@dataclass
class Context:
    info: AgentInfo
    home: Home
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
