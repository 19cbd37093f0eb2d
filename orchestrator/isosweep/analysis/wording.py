"""Describes sweeps, trials and agents in words, for commands and Python. Even `--help` imports it, so it is light."""

import json
from typing import TYPE_CHECKING, Any

from isobatch.units import format_bytes
from isosweep.analysis.formatting import format_value

if TYPE_CHECKING:
    from isosweep.protocol.operator_api import AgentRecord
    from isosweep.protocol.records import SweepStatus, TrialRecord

RULE_NAMES = {"linear": "linear rule", "sqrt": "square-root rule"}
AGENT_HEADINGS = ("agent", "state", "trials", "devices", "memory in use", "busy", "per trial", "silent for")


def describe_sweep(status: "SweepStatus") -> str:
    """Return one line with a sweep's state, its trials by state, and the work that is left."""
    from isosweep.protocol.records import OPEN_STATES

    state = f"is {status.state}" if status.state in OPEN_STATES else status.state
    if status.limit not in (None, "run_cap"):
        state += f" at its {status.limit}"
    counts = ", ".join(f"{count} {name}" for name, count in status.counts.items() if count) or "no trials yet"
    if status.run_cap and sum(status.counts.values()) <= status.run_cap:  # Repeats and retries come on top of it.
        counts += f" (of at most {status.run_cap})"
    return f"Sweep {status.name} {state}: {counts}. {describe_time_left(status)}".rstrip()


def describe_progress(status: "SweepStatus") -> str:
    """Return one line with a sweep's state and its best value so far."""
    if status.best is None:
        return describe_sweep(status)
    value = format_value(status.best.value)
    return f"{describe_sweep(status)} Best {status.metric}: {value} (trial {status.best.number})."


def describe_time_left(status: "SweepStatus") -> str:
    """Return a sentence with the device time that a sweep still needs, or an empty text if there is no estimate."""
    if status.device_hours_left is None:
        return ""
    hours = float(f"{status.device_hours_left:.2g}")
    return f"About {hours:g} device-hours left."


def describe_trial(trial: "TrialRecord", metric: str | None, title: str) -> str:
    """Return several lines with a trial's value, its parameters, how it ran and what else it logged."""
    lines = [f"{title}: {metric} {format_value(trial.value)}" if metric else f"{title}:"]
    for name, value in trial.params.items():
        lines.append(f"  {name} = {value if isinstance(value, str) else json.dumps(value)}")

    is_last_value = trial.metrics.get(metric or "", trial.value) == trial.value
    if not is_last_value:
        lines.append(f"  That is its best {metric}, not its last. The lines below are from the end of the trial.")
    ending = f"  ended after {trial.extent}" if trial.extent else "  ended"
    if trial.budget is not None:
        ending += f" (a budget of {trial.budget:,.10g})"
    if trial.agent:
        ending += f" on {trial.agent}"
    if trial.micro_batch is not None:
        ending += f", micro-batch {format_value(trial.micro_batch)}"
        ending += f", accumulation steps {format_value(trial.accumulation_steps)}"
    if trial.mode:
        ending += f", mode {trial.mode}"
    lines.append(ending)
    if trial.split_invariant is False:
        lines.append(f"  Its value depends on the machine. `sweep logs {trial.number}` says why.")
    if trial.exact_resume is False:
        lines.append(f"  It was resumed after a fault, and not exactly. `sweep logs {trial.number}` says why.")

    shown = [name for name in trial.metrics if name != metric or not is_last_value]
    if shown:
        lines.append("  last logged " + ", ".join(f"{name} {format_value(trial.metrics[name])}" for name in shown))
    return "\n".join(lines)


def agent_row(agent: "AgentRecord") -> list[Any]:
    """Return an agent's row under `AGENT_HEADINGS`. Three of its cells have a line for each device."""
    devices = []
    memory_in_use = []
    busy = []
    for usage in agent.usage:
        used = "?" if usage.used is None else format_bytes(usage.used)
        devices.append(usage.device)
        memory_in_use.append(f"{used} of {format_bytes(usage.total)}")
        busy.append("-" if usage.utilisation is None else f"{usage.utilisation}%")
    return [
        agent.name,
        agent.state,
        " ".join(agent.trials) or None,
        "\n".join(devices or [agent.devices]),
        "\n".join(memory_in_use) or None,
        "\n".join(busy) or None,
        format_bytes(agent.memory),
        f"{agent.silent_seconds:.0f} s",
    ]
