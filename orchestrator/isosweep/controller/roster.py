"""The agents that have been heard from lately. It lives in memory, and fills again within a heartbeat of a restart."""

import time

from isosweep.protocol.agents import AgentInfo


class Roster:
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
