"""Which of a sweep's trials an agent may take. It lives in memory: after a restart, failing again costs nothing.

What the end of an attempt makes of its trial.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isosweep.protocol.agent_api import AgentInfo, CodeVersion, Outcome
from isosweep.protocol.records import LOG_TAIL, Checkpoint
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.schema import Sweep

BENCH_SECONDS = 600
_TRIES_WITH_FREE_MEMORY = 3
STRIKES_THAT_FAIL = 5
_STRIKES = {"killed": 1, "crashed": 3}
"""A trial that gets no further is given up after five kills or lost agents, or after two crashes or hangs."""
_RESUME_POINTS = 2

EXPIRED = Outcome(state="failed", cause="killed", error="Its agent stopped answering.")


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

    def objection(self, agent: AgentInfo, sweep: Sweep, source: CodeVersion | None) -> str | None:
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


def changes(trial: StoredTrial, outcome: Outcome, outgrew: int | None) -> dict[str, Any]:
    """Return the trial's new fields. `outgrew` is a size of device that this attempt has shown to be too small."""
    if outcome.state in ("complete", "pruned"):
        # A pruned trial's value is that of its last report, which may be an earlier attempt's.
        value = trial.value if outcome.state == "pruned" and trial.curve else outcome.value
        kept = [point for point in trial.checkpoints if point.is_result][-1:] if outcome.state == "complete" else []
        return {"state": outcome.state, "value": value, "updates": outcome.updates, "checkpoints": kept}
    saved = max((point.reached for point in trial.checkpoints if point.resumable), default=0)
    again = {"state": "queued", "updates": saved}
    if outcome.state == "released":
        return again
    why = {"error": outcome.error, "cause": outcome.cause}
    strikes = trial.strikes + _STRIKES.get(outcome.cause, 0)
    if outcome.cause == "too_big":
        return again | why | ({} if outgrew is None else {"outgrew": max(trial.outgrew or 0, outgrew)})
    if outcome.cause in ("unproven", "agent") or (outcome.cause in _STRIKES and strikes < STRIKES_THAT_FAIL):
        return again | why | {"strikes": strikes}
    if outcome.cause in _STRIKES:
        reason, marker, tail = (outcome.error or "").partition(LOG_TAIL)
        why["error"] = f"{reason} It was given up after {trial.attempts} attempts.{marker}{tail}"
    return why | unfinished("failed") | {"updates": outcome.updates or trial.updates}


def unfinished(state: str) -> dict[str, Any]:
    return {"state": state, "value": None, "checkpoints": []}


def with_checkpoint(trial: StoredTrial, new: Checkpoint, agent: AgentInfo | None, is_program: bool) -> dict[str, Any]:
    """Keep two points to resume from, and the weights behind the trial's value.

    One that is no earlier than the new one comes from an attempt that could not be resumed, and is dropped.
    """
    if new in trial.checkpoints:  # it was sent again after a lost reply
        return {"checkpoints": trial.checkpoints}
    points = [*(point for point in trial.checkpoints if point.updates < new.updates), new]
    kept = [p for p in points if p.resumable][-_RESUME_POINTS:] + [p for p in points if p.is_result][-1:]
    # An older agent gives a program's saves one number until the program logs again.
    got_further = new.resumable and (is_program or all(point.updates < new.updates for point in trial.checkpoints))
    return {
        "checkpoints": [point for point in points if point in kept],
        "strikes": 0 if got_further else trial.strikes,
        "trained_in": max(trial.trained_in or 0, agent.memory if agent else 0),
    }
