"""What an agent's attempts share."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from isosweep.client.agents import AgentClient
from isosweep.client.connection import Unreachable
from isosweep.home import Home
from isosweep.protocol.agents import AgentInfo

T = TypeVar("T")

CHECK_SECONDS = 0.2
"""How soon a wait notices that the agent is stopping."""


class Stopped(Exception):
    """The agent was told to stop."""


@dataclass
class Context:
    info: AgentInfo
    home: Home
    scratch: Path
    client: AgentClient
    say: Callable[[str], None]
    stopping: threading.Event = field(default_factory=threading.Event)
    hurrying: threading.Event = field(default_factory=threading.Event)
    """It was told to stop a second time, and does not wait for checkpoints."""
    _said_at: dict[str, float] = field(default_factory=dict)

    def say_once(self, line: str, again_after: float = float("inf")) -> None:
        if line not in self._said_at or time.monotonic() - self._said_at[line] > again_after:
            self._said_at[line] = time.monotonic()
            self.say(line)

    def patiently(self, call: Callable[[], T]) -> T:
        """Repeat a call until a controller answers it."""
        pause = 0.0
        while True:
            try:
                return call()
            except Unreachable as error:
                self.say_once(f"{error} Waiting for it.", again_after=600)
                pause = min(pause + 0.05, 0.5)
                if self.stopping.wait(pause):
                    raise Stopped from None
