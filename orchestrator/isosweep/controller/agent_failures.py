"""Remembers which trials have failed on which agents, so that the scheduler can send them elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from isosweep.protocol.agent_api import AgentInfo, Outcome
from isosweep.storage.tables import StoredTrial

_BENCH_SECONDS = 600
"""How long an agent that was at fault takes no trial of the sweep."""
_MAX_BACKOFF_SECONDS = 600
_MAX_TRIES_WITH_FREE_MEMORY = 3
_MAX_TRIES_WITH_TAKEN_MEMORY = 12
"""How often a trial that has not trained yet is tried beside another process. That takes over an hour."""


@dataclass
class _MemoryFailures:
    """Counts how often a trial has run out of memory on one agent since it last made progress."""

    updates: int
    """How many updates the trial's checkpoints had reached when the count began."""
    count: int = 0
    with_free_memory: int = 0
    """How many of the latest failures, in a row, no other process explains."""
    retry_at: float = 0


class AgentFailures:
    """Holds the failures of one sweep's trials that may depend on the agent.

    They are kept in memory only, since after a restart it costs little to fail again. Every `now` is in seconds on a
    monotonic clock.
    """

    def __init__(self) -> None:
        self._benched: dict[str, tuple[float, str]] = {}
        """Until when each agent is benched, and why, by agent id."""
        self._suspect: dict[int, dict[str, StoredTrial]] = {}
        """The trial as it was when it failed, by trial number and agent id."""
        self._out_of_memory: dict[tuple[int, str], _MemoryFailures] = {}
        self._stranded_since: dict[int, float] = {}
        self._inexact_in: dict[int, int] = {}

    def bench(self, agent_id: str, reason: str, now: float) -> None:
        """Give the agent no trial of this sweep for ten minutes."""
        self._benched[agent_id] = (now + _BENCH_SECONDS, reason)

    def why_benched(self, agent: AgentInfo, now: float) -> str | None:
        """Return the error for which the agent is benched, or None if it is not benched."""
        if agent.id not in self._benched:
            return None
        until, reason = self._benched[agent.id]
        return reason if now < until else None

    def record_suspect_failure(self, trial: StoredTrial, agent: AgentInfo) -> None:
        """Record that the trial failed on the agent, and that nothing shows yet which of the two is at fault."""
        self._suspect.setdefault(trial.number, {})[agent.id] = trial

    def has_suspect_failure(self, trial: StoredTrial) -> bool:
        """Return whether the trial has had a failure that is still unexplained."""
        return trial.number in self._suspect

    def bench_suspects_if_passed(self, trial: StoredTrial, now: float) -> None:
        """Bench the agents on which the trial failed, if it has now got further elsewhere."""
        failures = self._suspect.get(trial.number)
        if failures is None:
            return
        got_further = all(len(trial.curve) > len(failed.curve) for failed in failures.values())
        if trial.state == "complete" or got_further:
            del self._suspect[trial.number]
            for agent_id, failed in failures.items():
                self.bench(agent_id, failed.reason, now)

    def clear_suspect_failures(self) -> bool:
        """Forget all unexplained failures, and return whether there were any."""
        had_any = bool(self._suspect)
        self._suspect = {}
        return had_any

    def record_out_of_memory(
        self, trial: StoredTrial, agent: AgentInfo | None, outcome: Outcome, first_backoff: float, now: float
    ) -> int | None:
        """Record that the trial ran out of memory, and return the agent's memory if that is too small for it.

        A trial that has trained may only have met another process on its device. The agent then gets it again after
        `first_backoff` seconds, which double each time, until it has failed there several times with the device to
        itself. So does one that has not trained, for a limited time, if it saw such a process.
        """
        if not trial.can_resume and not outcome.memory_was_taken:
            return agent.memory if agent else 0
        if agent is None:
            return None

        updates = max(checkpoint.reached for checkpoint in trial.checkpoints) if trial.can_resume else 0
        failures = self._out_of_memory.get((trial.number, agent.id))
        if failures is None or failures.updates < updates:
            failures = _MemoryFailures(updates)
            self._out_of_memory[trial.number, agent.id] = failures

        doublings = min(failures.count, 20)
        failures.retry_at = now + min(first_backoff * 2**doublings, _MAX_BACKOFF_SECONDS)
        failures.count += 1
        if not trial.can_resume:
            return agent.memory if failures.count >= _MAX_TRIES_WITH_TAKEN_MEMORY else None
        if outcome.had_free_memory and not outcome.memory_was_taken:
            failures.with_free_memory += 1
        else:
            failures.with_free_memory = 0
        return agent.memory if failures.with_free_memory >= _MAX_TRIES_WITH_FREE_MEMORY else None

    def record_inexact_fit(self, trial: StoredTrial, memory: int) -> None:
        """Record that the trial fits in that much memory only if its batch is cut in a way that changes its result."""
        self._inexact_in[trial.number] = max(memory, self._inexact_in.get(trial.number, 0))

    def memory_too_small_to_be_exact(self, trial: StoredTrial) -> int | None:
        """Return the most memory that `record_inexact_fit` was given for the trial, or None."""
        return self._inexact_in.get(trial.number)

    def may_take(self, agent: AgentInfo, trial: StoredTrial, now: float) -> bool:
        """Return whether the trial's failures so far allow this agent to take it now."""
        failures = self._out_of_memory.get((trial.number, agent.id))
        if failures is not None and now < failures.retry_at:
            return False
        return self._is_suitable(agent, trial)

    def find_stranded(
        self, trials: Sequence[StoredTrial], agents: Sequence[AgentInfo], grace_seconds: float, now: float
    ) -> list[StoredTrial]:
        """Return those of the trials that none of the agents has been suitable for during `grace_seconds`.

        Call it regularly. A trial's wait starts again after any call that leaves it out.
        """
        stranded_since = {}
        overdue = []
        for trial in trials:
            if any(self._is_suitable(agent, trial) for agent in agents):
                continue
            since = self._stranded_since.get(trial.number, now)
            stranded_since[trial.number] = since
            if now - since >= grace_seconds:
                overdue.append(trial)
        self._stranded_since = stranded_since
        return overdue

    def _is_suitable(self, agent: AgentInfo, trial: StoredTrial) -> bool:
        """Return whether the agent is large enough for the trial, and is not suspected of having made it fail."""
        fits = trial.outgrew is None or agent.memory > trial.outgrew
        return fits and agent.id not in self._suspect.get(trial.number, ())
