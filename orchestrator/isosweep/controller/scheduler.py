"""Decides what an agent runs next, whether a trial goes on, what follows an attempt, and when a sweep is over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from isosweep.checkpoints.retention import beaten_trials, checkpoints_to_keep
from isosweep.controller.repeats import missing_repeats
from isosweep.controller.scheduled_sweep import ScheduledSweep
from isosweep.controller.trial_changes import end_trial, requeue, roll_back
from isosweep.errors import InputError
from isosweep.protocol.agent_api import AgentInfo, CodeVersion, Outcome, Report
from isosweep.protocol.records import LOG_TAIL, Checkpoint
from isosweep.search.policies.base import Choice, SlowStep
from isosweep.search.samplers import Suggestion
from isosweep.search.state import MAX_FIRST_FAILURES, Timestamp
from isosweep.storage.tables import Changes, StoredTrial, Verdict

_LARGER_MEMORY = 1.05
"""An agent counts as larger if it has more than this many times the memory."""
_MAX_STRIKES = 5
_STRIKES_BY_CAUSE = {"killed": 1, "crashed": 3}
"""A trial that makes no progress is given up after five kills or lost agents, or after two crashes or hangs."""


@dataclass(frozen=True)
class NextTrial:
    """Says what to do for an agent that asks for a trial."""

    skipped: dict[str, str]
    """Why the agent is ineligible for each sweep whose turn came first, by the sweep's name."""
    sweep: str = ""
    """The name of the sweep that `choice` is for."""
    choice: Choice = None
    code_versions: list[CodeVersion] | None = None
    """Code that the agent must compare with its own before anything is chosen for it."""


@dataclass(frozen=True)
class ReportDecision:
    """Says whether a trial goes on after a report, and what to store with the report."""

    verdict: Verdict
    changes: Changes | None
    """The changes to the trial's row, or None if the report repeats a stored value."""


class Scheduler:
    """Makes the decisions about trials and sweeps, and carries none of them out.

    The caller asks `next_trial`, `on_report`, `on_checkpoint` or `on_attempt_end`, stores the decision, and passes the
    changed trial to `observe`. What depends on the search method is left to each sweep's `policy`. Neither touches a
    database, lock, file or clock, so a table of results can be replayed through them. Only one thread may call
    them at a time.

    `sweeps` is by name, and its owner may add and remove sweeps. `grace_seconds` is how long a trial that no attached
    agent can run waits for another to attach, and how long one that was short of memory waits before its first retry.
    """

    def __init__(self, sweeps: Mapping[str, ScheduledSweep], grace_seconds: float) -> None:
        self._sweeps = sweeps
        self._grace_seconds = grace_seconds

    def next_trial(
        self,
        agent: AgentInfo,
        devices_held: Mapping[str, int],
        steps_done: Mapping[str, SlowStep[Any]],
        live_agents: Sequence[AgentInfo],
        now: Timestamp,
    ) -> NextTrial:
        """Decide what to do for an agent that asks for a trial.

        Of the sweeps that have a trial for it, the one that holds the fewest devices goes first, and among equals the
        one that has waited longest. `devices_held` counts the devices of each sweep's running trials, and `steps_done`
        has the slow steps that have been run for this request. Both are by the sweep's name.
        """
        sweeps = [sweep for sweep in self._sweeps.values() if not sweep.has_ended and sweep.matches_name(agent.sweep)]
        versions = [sweep.code_version for sweep in sweeps if sweep.code_version]
        if any(version.key not in agent.code for version in versions):
            return NextTrial(skipped={}, code_versions=versions)

        skipped = {}
        sweeps.sort(key=lambda sweep: (devices_held.get(sweep.name, 0), sweep.last_started_at))
        for sweep in sweeps:
            if sweep.stored.state == "paused" or sweep.is_waiting_for_wandb:
                continue
            free_part = agent.for_sweep(sweep.spec, only_free=True)
            if reason := sweep.why_ineligible(agent.for_sweep(sweep.spec), now, quote_errors=True):
                skipped[sweep.name] = reason
            elif sweep.why_ineligible(free_part, now):
                continue  # Its GPUs that have the sweep's precision are busy.
            elif choice := self._next_in_sweep(sweep, free_part, steps_done.get(sweep.name), live_agents, now):
                return NextTrial(skipped, sweep.name, choice)
        return NextTrial(skipped)

    def prefers_larger_agent(
        self, sweep: ScheduledSweep, trial: StoredTrial, memory: int, live_agents: Sequence[AgentInfo], now: Timestamp
    ) -> bool:
        """Return whether a trial that may be cut inexactly should not be, in `memory`, as a larger agent can try."""
        if sweep.spec.training.require_exact is not False:
            return False
        tried = max(memory, sweep.failures.memory_too_small_to_be_exact(trial) or 0)
        return any(agent.memory > tried * _LARGER_MEMORY for agent in _eligible_agents(sweep, live_agents, now))

    def on_report(self, sweep: ScheduledSweep, trial: StoredTrial, report: Report) -> ReportDecision:
        """Decide whether a running trial goes on after this report.

        A report that comes again, after a lost reply or a resume, keeps its first verdict. Its new value is stored,
        since the first may be from updates that were lost before an audit. Raises `InputError` if an earlier report is
        missing.
        """
        if report.step > len(trial.curve):
            raise InputError(f"Validation {report.step} came before validation {len(trial.curve)}.")
        if report.is_from_tensorboard:
            sweep.trials_from_tensorboard.add(trial.number)
        changes = report.model_dump(include={"updates", "metrics", "noise_scale"}, exclude_none=True)
        changes["value"] = report.so_far
        if report.step < len(trial.curve):
            verdict = trial.verdicts.get(report.step, "continue")
            if report.value == trial.curve[report.step]:
                return ReportDecision(verdict, changes=None)
            is_latest = report.step == len(trial.curve) - 1
            return ReportDecision(verdict, changes if is_latest else {})

        if sweep.has_doubtful_reports:
            return ReportDecision("continue", changes)
        # The pruner sees the report before it is stored, so that the value and its verdict are stored together.
        sweep.search.observe(trial.model_copy(update=changes | {"curve": [*trial.curve, report.value]}))
        should_prune, pruner_memo = sweep.search.ask_pruner(trial.number)
        if pruner_memo:
            changes["memo"] = (trial.memo or {}) | pruner_memo
        return ReportDecision("prune" if should_prune else "continue", changes)

    def on_checkpoint(
        self, sweep: ScheduledSweep, trial: StoredTrial, checkpoint: Checkpoint, agent: AgentInfo | None
    ) -> Changes:
        """Return what a new checkpoint changes in a running trial. Progress clears the trial's strikes."""
        if checkpoint in trial.checkpoints:  # It was sent again after a lost reply.
            return {}
        memory = agent.for_sweep(sweep.spec).memory if agent else 0
        changes: Changes = {
            "checkpoints": checkpoints_to_keep([*trial.checkpoints, checkpoint], trial.state),
            "trained_in": max(trial.trained_in or 0, memory),
        }
        is_latest = all(earlier.updates < checkpoint.updates for earlier in trial.checkpoints)
        if checkpoint.resumable and is_latest:
            changes["strikes"] = 0
        return changes

    def on_attempt_end(
        self,
        sweep: ScheduledSweep,
        trial: StoredTrial,
        outcome: Outcome,
        agent: AgentInfo | None,
        live_agents: Sequence[AgentInfo],
        now: Timestamp,
    ) -> Changes:
        """Decide whether the trial has ended, is paused or is queued again, and return its changes.

        `agent` ran the attempt, and is None if it has not been heard from since the controller started.
        """
        if outcome.state == "complete" or outcome.state == "pruned":
            value = outcome.value
            if outcome.state == "pruned" and trial.curve:
                value = trial.value  # This is its last report's, which may have been an earlier attempt's.
            changes = end_trial(trial, outcome.state) | {"value": value, "updates": outcome.updates}
            # An attempt that has resumed after the last validation knows only what came later.
            earlier_metrics = {} if sweep.spec.objective.name in outcome.metrics else trial.metrics
            return changes | {"metrics": earlier_metrics | outcome.metrics, "error": outcome.instead_of_value}
        if outcome.state == "released" and outcome.rollback is not None:
            return roll_back(sweep, trial, outcome.rollback) | {"error": outcome.error}
        # A trial that is told to pause may lose its agent before it has said that it has paused.
        is_interrupted = outcome.state == "released" or (outcome.state == "failed" and outcome.cause == "killed")
        if trial.can_resume and (outcome.state == "paused" or (is_interrupted and sweep.policy.must_wait(trial, now))):
            kept = checkpoints_to_keep(trial.checkpoints, "paused")
            return requeue(trial) | {"state": "paused", "checkpoints": kept}
        if outcome.state == "released":
            return requeue(trial)
        if outcome.state == "paused":
            return end_trial(trial, "pruned") | {"value": trial.value, "updates": outcome.updates}

        failure: Changes = {"error": outcome.error, "cause": outcome.cause}
        if agent is not None and outcome.memory is not None:
            agent = agent.model_copy(update={"memory": outcome.memory})
        if outcome.fits_inexactly and sweep.spec.training.require_exact is False:
            sweep.failures.record_inexact_fit(trial, agent.memory if agent else 0)
            return requeue(trial) | {"error": f"It is offered to an agent with more memory. {outcome.error}"}
        if outcome.fits_inexactly and not outcome.memory_was_taken:
            # Another try in as much memory would be refused too.
            outgrew = max(trial.outgrew or 0, agent.memory if agent else 0)
            failure["error"] = f"It needs an agent with more memory. {outcome.error}"
            return requeue(trial) | failure | {"outgrew": outgrew}
        if outcome.cause == "too_big":
            too_small = sweep.failures.record_out_of_memory(trial, agent, outcome, self._grace_seconds, now.monotonic)
            if too_small is not None:
                failure["outgrew"] = max(trial.outgrew or 0, too_small)
                failure["error"] = f"It needs an agent with more memory. {outcome.error}"
            return requeue(trial) | failure
        if outcome.cause == "storage" and outcome.is_agents_disk and _has_other_agent(sweep, agent, live_agents, now):
            failure["cause"] = "agent"
        if outcome.cause in ("agent", "storage"):
            return requeue(trial) | failure
        if outcome.cause == "unproven":
            if self._may_retry_elsewhere(sweep, trial, agent, live_agents, now):
                return requeue(trial) | failure
            failure["cause"] = "error"
        if outcome.cause in _STRIKES_BY_CAUSE:
            strikes = trial.strikes + _STRIKES_BY_CAUSE[outcome.cause]
            if strikes < _MAX_STRIKES:
                return requeue(trial) | failure | {"strikes": strikes}
            reason, marker, tail = (outcome.error or "").partition(LOG_TAIL)
            failure["error"] = f"{reason} It was given up after {trial.attempts} attempts.{marker}{tail}"
        return end_trial(trial, "failed") | failure | {"updates": outcome.updates or trial.updates}

    def on_cancel(self, trial: StoredTrial) -> Changes:
        """Return the changes that cancel a trial which has not ended."""
        return end_trial(trial, "cancelled")

    def observe(
        self, sweep: ScheduledSweep, trial: StoredTrial, now: Timestamp, ended_on: AgentInfo | None = None
    ) -> bool:
        """Take in a trial that is new or has changed, once it is stored. New trials must come in order.

        If the change is the end of an attempt, `ended_on` is that attempt's agent. Returns whether some queued trials
        have become open to agents that could not take them before.
        """
        if trial.state == "running" and trial.number not in sweep.index.running:
            sweep.last_started_at = now.monotonic
        if ended_on is not None and trial.cause == "unproven":
            sweep.failures.record_suspect_failure(trial, ended_on)
        if ended_on is not None and trial.cause == "agent":
            sweep.failures.bench(ended_on.id, trial.reason, now.monotonic)
        sweep.put(trial, now)

        if not sweep.spec.allows_self_test:
            sweep.failures.bench_suspects_if_passed(trial, now.monotonic)
            return False
        # Once some trial is known to train, an agent can test itself with that one, and needs no suspicion.
        return sweep.index.known_good is not None and sweep.failures.clear_suspect_failures()

    def pause_for_storage(self, sweep: ScheduledSweep, trial: StoredTrial) -> Changes | None:
        """Return the changes that pause a running sweep, if the trial's attempt could not store its weights."""
        if trial.cause != "storage" or trial.state != "queued" or sweep.stored.state not in ("running", "paused"):
            return None
        error = (
            f"The sweep is paused, and trial {trial.number} keeps the checkpoints that it had. {trial.reason} "
            "Once that is mended, run the same `sweep launch` command again, or `sweep resume`."
        )
        return {"state": "paused", "error": error}

    def drop_beaten_weights(self, sweep: ScheduledSweep) -> list[tuple[StoredTrial, Changes]]:
        """Return the complete trials that are no longer good enough to keep their weights, with their changes."""
        return [(trial, {"checkpoints": []}) for trial in beaten_trials(sweep.index.ranked_with_weights())]

    def fail_stranded(
        self, sweep: ScheduledSweep, live_agents: Sequence[AgentInfo], now: Timestamp
    ) -> list[tuple[StoredTrial, Changes]]:
        """Return the queued trials that have waited in vain for a suitable agent, with the changes that fail them.

        Call it regularly.
        """
        waiting = []
        if sweep.stored.state != "paused":
            waiting = [trial for trial in sweep.index.queued.values() if _needs_another_agent(sweep, trial)]
        agents = _eligible_agents(sweep, live_agents, now) if waiting else []
        stranded = sweep.failures.find_stranded(waiting, agents, self._grace_seconds, now.monotonic)
        return [(trial, end_trial(trial, "failed")) for trial in stranded]

    def repeats_to_add(self, sweep: ScheduledSweep, now: Timestamp) -> list[Suggestion]:
        """Return the repeats that are due, once the search is over. A sweep that is being stopped gets none."""
        if sweep.stored.state == "stopping" or not self._is_over(sweep, now):
            return []
        return missing_repeats(sweep.spec, sweep.trials)

    def end_sweep(self, sweep: ScheduledSweep, now: Timestamp) -> Changes | None:
        """Return the changes that end the sweep, or None if it is not over or has ended already."""
        if not self._is_over(sweep, now):
            return None
        if sweep.stored.state == "stopping":
            return {"state": "stopped"}
        if error := _why_no_result(sweep):
            return {"state": "failed", "error": error}
        return {"state": "finished", "ended_by": sweep.limit_reached(now)}

    def _is_over(self, sweep: ScheduledSweep, now: Timestamp) -> bool:
        """Return whether a sweep that has not ended has no trial left to run or to sample."""
        counts = sweep.index.counts
        if sweep.has_ended or counts["queued"] or counts["running"] or counts["paused"]:
            return False
        return not sweep.wants_more_trials(now)

    def _next_in_sweep(
        self,
        sweep: ScheduledSweep,
        agent: AgentInfo,
        done: SlowStep[Any] | None,
        live_agents: Sequence[AgentInfo],
        now: Timestamp,
    ) -> Choice:
        """Choose the oldest queued trial that the agent may take, or else ask the sweep's policy."""

        def may_take(trial: StoredTrial) -> bool:
            too_small = sweep.failures.memory_too_small_to_be_exact(trial)
            is_too_small = too_small is not None and agent.memory <= too_small * _LARGER_MEMORY
            if is_too_small and self.prefers_larger_agent(sweep, trial, too_small or 0, live_agents, now):
                return False
            return sweep.failures.may_take(agent, trial, now.monotonic)

        queued = sweep.index.queued
        for number in sorted(queued):
            if may_take(queued[number]):
                return queued[number]

        # An agent on which everything fails may leave only a few trials behind for others.
        if len(queued) >= MAX_FIRST_FAILURES:
            return None
        return sweep.policy.choose(may_take, done, now)

    def _may_retry_elsewhere(
        self,
        sweep: ScheduledSweep,
        trial: StoredTrial,
        agent: AgentInfo | None,
        live_agents: Sequence[AgentInfo],
        now: Timestamp,
    ) -> bool:
        """Return whether a trial whose failure may be the machine's fault is queued again.

        It always is if agents can test themselves. Otherwise it gets one more try, if another agent can make that.
        """
        if sweep.spec.allows_self_test:
            return True
        if sweep.failures.has_suspect_failure(trial):
            return False
        return _has_other_agent(sweep, agent, live_agents, now)


def _why_no_result(sweep: ScheduledSweep) -> str | None:
    """Return the error of a sweep that is over, if trials have failed or given no value, and none has a result."""
    if sweep.has_result:
        return None
    own_trials = [trial for trial in sweep.trials if not trial.has_only_run_elsewhere]
    if first := next((trial for trial in own_trials if trial.state == "complete"), None):
        metric = sweep.spec.objective.name
        return f"No trial gave a value of {metric!r}. Trial {first.number} ended without one. {first.reason}".strip()
    if first := next((trial for trial in own_trials if trial.state == "failed"), None):
        return f"No trial completed. Trial {first.number} failed first: {first.error}"
    return None


def _has_other_agent(
    sweep: ScheduledSweep, agent: AgentInfo | None, live_agents: Sequence[AgentInfo], now: Timestamp
) -> bool:
    return any(agent is None or other.id != agent.id for other in _eligible_agents(sweep, live_agents, now))


def _eligible_agents(sweep: ScheduledSweep, agents: Sequence[AgentInfo], now: Timestamp) -> list[AgentInfo]:
    """Return the agents that may take the sweep's trials, each with the best of its GPUs for them."""
    at_best = [agent.for_sweep(sweep.spec) for agent in agents if sweep.matches_name(agent.sweep)]
    return [agent for agent in at_best if not sweep.why_ineligible(agent, now)]


def _needs_another_agent(sweep: ScheduledSweep, trial: StoredTrial) -> bool:
    """Return whether a queued trial must fail unless a bigger agent, or one that has not tried it, is attached."""
    if trial.cause == "too_big":
        if trial.outgrew is None:
            return False  # It waits for memory to be free.
        return (trial.trained_in or 0) <= trial.outgrew  # If it has trained on a bigger agent, it waits for that one.
    if trial.cause == "unproven":
        # Once another trial has trained, the agent can test itself with that one.
        another_may_train = sweep.index.counts["running"] > 0 or sweep.index.known_good is not None
        return not (sweep.spec.allows_self_test and another_may_train)
    return False
