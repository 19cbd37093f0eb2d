"""Describes what only a running controller knows: a sweep's latest events, and the state of each agent."""

from collections import defaultdict

from isosweep.controller.controller import Controller, describe_not_running
from isosweep.controller.events import Notifier
from isosweep.protocol.agent_api import AgentInfo
from isosweep.protocol.operator_api import AgentRecord, Event, Feed
from isosweep.protocol.records import OPEN_STATES
from isosweep.search.state import Timestamp

_NOT_RUNNING_CURSOR = 1
"""The cursor of a sweep that the controller does not run. It comes before those of any event log."""


def read_feed(controller: Controller, name: str, after: int) -> Feed:
    """Return the sweep's status, and its events after that cursor. Asking does not make the controller run it."""
    with controller.locked():  # Without the lock, the feed could say that the sweep has ended and lack its last line.
        status = controller.services.reader.status(name)
        sweep = controller.sweeps.get(name)
        if sweep is None:
            needs_notice = after != _NOT_RUNNING_CURSOR and status.state in OPEN_STATES
            events = [Event(code="note", text=describe_not_running(name))] if needs_notice else []
            return Feed(events=events, cursor=_NOT_RUNNING_CURSOR, status=status, active=[])
        events, cursor = sweep.events.after(after)
        active = [trial.record for trial in sweep.trials if not trial.has_ended]
        return Feed(events=events, cursor=cursor, status=status, active=active)


def feed_notifier(controller: Controller, name: str) -> Notifier:
    """Return the notifier that announces changes to the sweep's feed."""
    sweep = controller.sweeps.get(name)
    return controller.services.work_changed if sweep is None else sweep.events.changed


def list_agents(controller: Controller, quote_errors: bool = False) -> list[AgentRecord]:
    """Return the live agents, by name. It takes no lock.

    With `quote_errors`, a benched agent's record has the error of the trial that failed there.
    """
    trials_by_agent = defaultdict(list)
    for lease in controller.leases:
        if lease.agent is not None:
            trials_by_agent[lease.agent.id].append(f"{lease.sweep}/{lease.number}")
    records = [
        _describe_agent(controller, agent, trials_by_agent[agent.id], silent_seconds, quote_errors)
        for agent, silent_seconds in controller.agents.live_with_silence()
    ]
    return sorted(records, key=lambda record: record.name)


def _describe_agent(
    controller: Controller, agent: AgentInfo, trials: list[str], silent_seconds: float, quote_errors: bool
) -> AgentRecord:
    now = Timestamp.now()
    sweeps = controller.open_sweeps(agent.sweep)
    refusals = {sweep.name: reason for sweep in sweeps if (reason := sweep.why_ineligible(agent, now, quote_errors))}
    problems = [f"{name}: {reason}" for name, reason in refusals.items()]

    if trials:
        state = "running"
    elif not problems:
        state = "idle"
    elif any(sweep.failures.why_benched(agent, now.monotonic) for sweep in sweeps):
        state = "benched"
    else:
        state = "mismatched"

    return AgentRecord(
        name=agent.name,
        state=state,
        devices=agent.devices,
        memory=agent.memory,
        usage=agent.usage,
        trials=trials,
        problems=problems,
        refusals=refusals,
        silent_seconds=silent_seconds,
    )
