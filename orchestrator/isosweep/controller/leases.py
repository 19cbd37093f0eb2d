"""Tracks which agents are alive, which trial each one holds, and until when."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from isosweep.protocol.agent_api import AgentInfo, Heartbeat, LeaseRequest

_MAX_TICK_SECONDS = 1.5
"""The longest gap between two checks of the deadlines in which the controller is not taken to be frozen."""
_HEARTBEATS_PER_SECOND = 100


class LeaseEndedError(Exception):
    """The lease has ended. The request that carried its token changed nothing."""


@dataclass
class Lease:
    """Holds one agent's right to run one trial, which lasts while its heartbeats arrive."""

    token: str
    sweep: str
    number: int
    """The trial's number."""
    devices: int
    deadline: float = 0
    agent: AgentInfo | None = None
    """The agent that holds the lease, or None from a restart of the controller until the next heartbeat."""
    request: LeaseRequest | None = None
    """The request that the lease answered. None after a restart."""
    unstored_heartbeat: Heartbeat | None = None
    """The latest heartbeat, until its updates and seconds are stored."""
    is_pausing: bool = False
    """Whether the trial has been told to pause, so that a repeated report gets the same answer."""


class Leases:
    """Holds the leases by token. Each one lasts for `seconds` after it was last renewed.

    Deadlines are on the monotonic clock and in memory only, so a restart gives every lease its full time again.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._by_token: dict[str, Lease] = {}
        self._checked_at = time.monotonic()

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_token.values()))  # It is a copy, so that leases may be added and removed meanwhile.

    def __len__(self) -> int:
        return len(self._by_token)

    @property
    def heartbeat_seconds(self) -> float:
        """Return how long an agent should wait between two heartbeats.

        A few agents send them often, so that progress shows and a cancel acts at once. Many share a fixed rate.
        """
        shared_interval = max(1, len(self) / _HEARTBEATS_PER_SECOND)
        return min(self.seconds / 4, shared_interval)

    def get(self, token: str) -> Lease | None:
        """Return the lease that has this token, if there is one."""
        return self._by_token.get(token)

    def add(self, lease: Lease) -> None:
        """Start a lease, unless there already is one with its token."""
        self.renew(lease)
        self._by_token.setdefault(lease.token, lease)

    def renew(self, lease: Lease) -> None:
        """Give the lease its full time again."""
        lease.deadline = time.monotonic() + self.seconds

    def remove(self, lease: Lease) -> None:
        """Forget a lease that has ended."""
        del self._by_token[lease.token]

    def devices_by_sweep(self) -> Counter[str]:
        """Return how many devices each sweep's running trials hold."""
        devices: Counter[str] = Counter()
        for lease in self:
            devices[lease.sweep] += lease.devices
        return devices

    def find_overdue(self) -> list[Lease]:
        """Return the leases whose deadlines have passed.

        Call it often. Time in which the controller could not have received a heartbeat counts against no lease.
        """
        now = time.monotonic()
        gap = now - self._checked_at
        self._checked_at = now
        if gap > min(_MAX_TICK_SECONDS, self.seconds / 2):
            for lease in self:
                lease.deadline = min(lease.deadline + gap, now + self.seconds)
        return [lease for lease in self if lease.deadline < now]


class AgentRegistry:
    """Holds the agents that have called within the last `timeout_seconds`. Any thread may call it.

    It is kept in memory only, and fills again within a heartbeat of a restart.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._last_seen: dict[str, tuple[AgentInfo, float]] = {}
        self.waiting_to_exit: set[str] = set()
        """The ids of agents that exit when the work is done, and have not yet been told that it is."""

    def mark_seen(self, agent: AgentInfo) -> None:
        """Record that the agent has just called."""
        self._last_seen[agent.id] = (agent, time.monotonic())

    def remove(self, agent_id: str) -> None:
        """Forget an agent, if it is known."""
        self._last_seen.pop(agent_id, None)
        self.waiting_to_exit.discard(agent_id)

    def live(self) -> list[AgentInfo]:
        """Return the live agents."""
        return [agent for agent, _ in self.live_with_silence()]

    def live_with_silence(self) -> list[tuple[AgentInfo, float]]:
        """Return each live agent with the seconds since it last called, and forget the others."""
        now = time.monotonic()
        live = []
        for agent, seen_at in list(self._last_seen.values()):
            if now - seen_at > self._timeout_seconds:
                self.remove(agent.id)
            else:
                live.append((agent, max(0, now - seen_at)))
        return live
