"""Who holds which trial, and until when.

The agents that have been heard from lately. It lives in memory, and fills again within a heartbeat of a restart.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from isosweep.protocol.agent_api import AgentInfo, LeaseRequest

_LONGEST_TICK = 1.5
"""A longer wait between two looks at the clock means that the controller itself was frozen or busy."""
_HEARTBEATS_PER_SECOND = 100


class StaleAttempt(Exception):
    """The lease has ended. Whatever carried its token changed nothing."""


@dataclass
class Lease:
    token: str
    sweep: str
    number: int
    devices: int
    deadline: float = 0
    agent: AgentInfo | None = None
    """None from a restart until the next heartbeat."""
    asked: LeaseRequest | None = None
    unwritten: tuple[int | None, float] | None = None
    """Updates and seconds from the latest heartbeat, until they are stored."""


@dataclass
class Leases:
    """Deadlines are on the monotonic clock and in memory only, so a restart gives every lease its full time again."""

    seconds: float
    _held: dict[str, Lease] = field(default_factory=dict)
    _looked_at: float = field(default_factory=time.monotonic)

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._held.values()))

    def __len__(self) -> int:
        return len(self._held)

    def get(self, token: str) -> Lease | None:
        return self._held.get(token)

    def add(self, lease: Lease) -> Lease:
        self.renew(lease)
        return self._held.setdefault(lease.token, lease)

    def renew(self, lease: Lease) -> None:
        lease.deadline = time.monotonic() + self.seconds

    def remove(self, lease: Lease) -> None:
        del self._held[lease.token]

    @property
    def heartbeat_seconds(self) -> float:
        """A few agents beat often, so that progress shows and a cancel acts at once. Many share a fixed rate."""
        return min(self.seconds / 4, max(1, len(self._held) / _HEARTBEATS_PER_SECOND))

    def overdue(self) -> list[Lease]:
        """Call it often. Time in which the controller could not have heard anyone counts against no lease."""
        now = time.monotonic()
        away, self._looked_at = now - self._looked_at, now
        for lease in self if away > min(_LONGEST_TICK, self.seconds / 2) else ():
            lease.deadline = min(lease.deadline + away, now + self.seconds)
        return [lease for lease in self if lease.deadline < now]


class AgentRegistry:
    """Safe to call from any thread."""

    def __init__(self, lease_seconds: float) -> None:
        self._patience = lease_seconds
        self._heard: dict[str, tuple[AgentInfo, float]] = {}
        self.leaving: set[str] = set()
        """Agents that exit when the work is done, and have not been told yet."""

    def hear(self, agent: AgentInfo) -> None:
        self._heard[agent.id] = (agent, time.monotonic())

    def remove(self, agent_id: str) -> None:
        self._heard.pop(agent_id, None)
        self.leaving.discard(agent_id)

    def silences(self) -> list[tuple[AgentInfo, float]]:
        """Each live agent, and the seconds since it spoke."""
        now, live = time.monotonic(), []
        for agent, heard_at in list(self._heard.values()):
            if now - heard_at > self._patience:
                self.remove(agent.id)
            else:
                live.append((agent, max(0, now - heard_at)))
        return live

    def live(self) -> list[AgentInfo]:
        return [agent for agent, _ in self.silences()]
