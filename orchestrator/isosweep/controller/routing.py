"""Which of a sweep's trials an agent may take. It lives in memory: after a restart, failing again costs nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from isosweep.protocol.agents import AgentInfo, Outcome, Source
from isosweep.store.rows import StoredTrial
from isosweep.sweepfile.schema import Sweep

BENCH_SECONDS = 600
_TRIES_WITH_FREE_MEMORY = 3


@dataclass
class _MemoryFailures:
    """How often a trial has run out of memory on one agent since it last got further."""

    updates: int
    count: int = 0
    with_free_memory: int = 0
    """The latest of them, in a row, that no other process explains."""
    retry_at: float = 0


class Routing:
    def __init__(self) -> None:
        self._benched: dict[str, tuple[float, str]] = {}
        self._failed_on: dict[int, dict[str, StoredTrial]] = {}
        self._stranded_since: dict[int, float] = {}
        self._memory_failures: dict[tuple[int, str], _MemoryFailures] = {}

    def bench(self, agent_id: str, reason: str) -> None:
        self._benched[agent_id] = (time.monotonic() + BENCH_SECONDS, reason)

    def benched(self, agent: AgentInfo) -> str | None:
        until, reason = self._benched.get(agent.id, (0, ""))
        return reason if time.monotonic() < until else None

    def doubt(self, trial: StoredTrial, agent: AgentInfo) -> None:
        """The trial failed there, and nothing shows yet whether it or the agent is at fault."""
        self._failed_on.setdefault(trial.number, {})[agent.id] = trial

    def is_doubted(self, number: int) -> bool:
        return number in self._failed_on

    def bench_doubted(self, trial: StoredTrial) -> None:
        """If the trial has got further elsewhere, the agents on which it failed were at fault."""
        failures = self._failed_on.get(trial.number, {})
        if trial.state == "complete" or all(len(trial.curve) > len(then.curve) for then in failures.values()):
            for agent_id, then in self._failed_on.pop(trial.number, {}).items():
                self.bench(agent_id, then.reason)

    def drop_doubts(self) -> bool:
        """Returns whether there were any."""
        had, self._failed_on = bool(self._failed_on), {}
        return had

    def outgrown(self, trial: StoredTrial, outcome: Outcome, agent: AgentInfo | None, pause: float) -> int | None:
        """Note that the trial ran out of memory, and return the agent's memory if that is too small for it.

        A trial that has trained may only have met another process on its device. The agent then gets it again after
        `pause` seconds, which double each time, until it has failed there several times with the device to itself.
        """
        if not trial.can_resume:
            return agent.memory if agent else 0
        if agent is None:
            return None
        reached = max(point.reached for point in trial.checkpoints)
        failures = self._memory_failures.get((trial.number, agent.id))
        if failures is None or failures.updates < reached:
            failures = self._memory_failures[trial.number, agent.id] = _MemoryFailures(reached)
        failures.retry_at = time.monotonic() + min(pause * 2 ** min(failures.count, 20), BENCH_SECONDS)
        failures.count += 1
        failures.with_free_memory = failures.with_free_memory + 1 if outcome.had_free_memory else 0
        return agent.memory if failures.with_free_memory >= _TRIES_WITH_FREE_MEMORY else None

    def objection(self, agent: AgentInfo, sweep: Sweep, source: Source | None) -> str | None:
        """Why the agent takes none of the sweep's trials."""
        if sweep.training.precision not in agent.precisions:
            return f"its device cannot run {sweep.training.precision}"
        if source is not None and (difference := agent.code.get(source.key)):
            return difference
        if reason := self.benched(agent):
            return f"it is benched, because a trial that runs elsewhere fails there. {reason}"
        return None

    def may_take(self, agent: AgentInfo, trial: StoredTrial) -> bool:
        failures = self._memory_failures.get((trial.number, agent.id))
        is_due = failures is None or time.monotonic() >= failures.retry_at
        return is_due and self._suits(agent, trial)

    def _suits(self, agent: AgentInfo, trial: StoredTrial) -> bool:
        fits = trial.outgrew is None or agent.memory > trial.outgrew
        return fits and agent.id not in self._failed_on.get(trial.number, ())

    def stranded(self, failed: Sequence[StoredTrial], agents: Sequence[AgentInfo], grace: float) -> list[StoredTrial]:
        """Those of `failed` that none of `agents` has been able to take for `grace` seconds."""
        now, before = time.monotonic(), self._stranded_since
        alone = [trial for trial in failed if not any(self._suits(agent, trial) for agent in agents)]
        self._stranded_since = {trial.number: before.get(trial.number, now) for trial in alone}
        return [trial for trial in alone if now - self._stranded_since[trial.number] >= grace]
