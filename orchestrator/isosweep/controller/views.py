"""What a running controller shows of itself."""

from collections import defaultdict

from isosweep.controller.controller import Controller
from isosweep.controller.signal import Signal
from isosweep.protocol.operators import AgentRecord, Feed
from isosweep.protocol.records import OPEN_STATES

_NOT_RUNNING = 1
"""The cursor of a sweep that the controller does not run. It comes before those of any journal."""


def feed_signal(controller: Controller, name: str) -> Signal:
    """Return what announces a change to the sweep's feed."""
    sweep = controller.sweeps.get(name)
    return controller.services.work if sweep is None else sweep.journal.changed


def feed(controller: Controller, name: str, after: int) -> Feed:
    """Return the sweep's news. Asking about a sweep does not make the controller run it."""
    with controller.changing():  # or the feed could say that the sweep has ended, and lack its last line
        status = controller.services.reader.status(name)
        if (sweep := controller.sweeps.get(name)) is None:
            is_news = after != _NOT_RUNNING and status.state in OPEN_STATES
            lines = [f"The controller is not running sweep {name}. `sweep launch` continues it."] if is_news else []
            return Feed(lines=lines, cursor=_NOT_RUNNING, status=status, active=[])
        lines, cursor = sweep.journal.after(after)
        active = [trial.record for trial in sweep.tally.trials if not trial.has_ended]
        return Feed(lines=lines, cursor=cursor, status=status, active=active)


def agents(controller: Controller) -> list[AgentRecord]:
    held, records = defaultdict(list), []
    for lease in controller.leases:
        held[lease.agent and lease.agent.id].append(f"{lease.sweep}/{lease.number}")
    sweeps = [sweep for sweep in list(controller.sweeps.values()) if not sweep.ended]
    for agent, silence in controller.roster.silences():
        own = [sweep for sweep in sweeps if sweep.answers_to(agent.sweep)]
        problems = [f"{sweep.name}: {objection}" for sweep in own if (objection := sweep.objection(agent))]
        stalled = "benched" if any(sweep.routing.benched(agent) for sweep in own) else "mismatched"
        records.append(
            AgentRecord(
                name=agent.name,
                state="running" if held[agent.id] else stalled if problems else "idle",
                devices=agent.devices,
                memory=agent.memory,
                usage=agent.usage,
                trials=held[agent.id],
                problems=problems,
                silent_seconds=silence,
            )
        )
    return sorted(records, key=lambda record: record.name)
