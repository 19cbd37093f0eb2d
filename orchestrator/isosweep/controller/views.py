"""What a running controller shows of itself."""

from collections import defaultdict

from isosweep.controller.controller import Controller
from isosweep.controller.journal import Journal
from isosweep.protocol.operators import AgentRecord, Feed


def journal(controller: Controller, name: str) -> Journal:
    with controller.changing():
        return controller.sweep(name).journal


def feed(controller: Controller, name: str, after: int) -> Feed:
    with controller.changing():  # or the feed could say that the sweep has ended, and lack its last line
        sweep = controller.sweep(name)
        lines, cursor = sweep.journal.after(after)
        active = [trial.record for trial in sweep.tally.trials if not trial.has_ended]
        return Feed(lines=lines, cursor=cursor, status=controller.services.reader.status(name), active=active)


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
