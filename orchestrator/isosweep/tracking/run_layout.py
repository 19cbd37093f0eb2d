"""Decides what a trial's W&B run is called, and which config, tags, axes and summary it has.

The same functions serve a run that the trial opens, one that a program opens, and one that `sweep sync` opens.
"""

from collections.abc import Mapping
from typing import Any

from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.tracking.history import Entry

UPDATES_KEY = "trainer/global_step"
DATA_SEEN_KEY = "trainer/data_seen"
_LOSS_KEY = "trainer/loss"
_TAGGED_STATES = ("pruned", "failed", "cancelled")


def run_name(sweep: Sweep, number: int) -> str:
    """Return the name of that trial's run."""
    return f"{sweep.name}-trial-{number}"


def run_config(sweep: Sweep, params: Params) -> dict[str, Any]:
    """Return the config that a run starts with: the trial's parameters."""
    return dict(params) if sweep.owns_wandb_runs else sweep.program_config(params)


def run_tags(attempts: int = 1, state: str | None = None, cause: str | None = None) -> list[str]:
    """Return the tags of a trial that has had that many attempts, and ended in that state for that cause."""
    tags = []
    if attempts > 1:
        tags.append("resumed")
    if state in _TAGGED_STATES:
        tags.append(state)
    if cause == "diverged":
        tags.append("diverged")
    return tags


def prefixed(sweep: Sweep, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return our fields under the names that they have in a run. In a program's run, `sweep/` sets them apart."""
    if sweep.owns_wandb_runs:
        return dict(fields)
    return {f"sweep/{name}": value for name, value in fields.items()}


def fields_entry(sweep: Sweep, fields: Mapping[str, Any]) -> Entry:
    """Return the entry that adds fields which describe the attempt, such as its agent and its batch plan.

    A program's go in the summary, since it may pass its whole config on as arguments.
    """
    part = "config" if sweep.owns_wandb_runs else "summary"
    return {part: prefixed(sweep, fields)}


def axis_entries(sweep: Sweep) -> list[Entry]:
    """Return the entries that make W&B draw each key against the number of updates, or against the data seen."""
    definitions = [
        {"name": UPDATES_KEY},
        {"name": "*", "step_metric": UPDATES_KEY},
        {"name": "by_data_seen/*", "step_metric": DATA_SEEN_KEY, "summary": "none"},
    ]
    if sweep.objective.name:
        # W&B would copy each logged value to the summary, also from an attempt that has lost its lease.
        definitions.append({"name": sweep.objective.name, "step_metric": UPDATES_KEY, "summary": "none"})
    return [{"define": definition} for definition in definitions]


def row_with_axes(sweep: Sweep, values: Mapping[str, Any], updates: int) -> dict[str, Any]:
    """Return a row with its number of updates.

    W&B draws a key against one axis only, so the metric and the loss get a second key for the data seen.
    """
    row = {**values, UPDATES_KEY: updates}
    if DATA_SEEN_KEY in values:
        for name in (sweep.objective.name, _LOSS_KEY):
            if name in values:
                row[f"by_data_seen/{name}"] = values[name]
    return row


def final_entries(sweep: Sweep, trial: TrialRecord, cause: str | None) -> list[Entry]:
    """Return the entries that give a run the state, value and tags of its ended trial.

    No history holds them: they follow from the controller's record, which is made after the attempt's last entry.
    """
    summary = prefixed(sweep, {"state": trial.state})
    if trial.value is not None:
        summary[sweep.objective.name] = trial.value
    return [{"summary": summary}, {"tags": run_tags(trial.attempts, trial.state, cause)}]
