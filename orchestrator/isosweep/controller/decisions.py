"""Defines what the scheduler returns. Whoever calls the scheduler carries these decisions out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from isosweep.protocol.agent_api import CodeVersion
from isosweep.search.freeze_thaw import Ranking
from isosweep.search.samplers import Suggestion
from isosweep.storage.tables import StoredTrial, Verdict

Changes = dict[str, Any]
"""New values for some fields of a stored trial or sweep, by field name."""
Sample = Suggestion | Ranking | None
"""The result of a `RunSampler` decision: a ranking under `freeze_thaw`, and else a suggestion unless that failed."""


@dataclass(frozen=True)
class StartQueuedTrial:
    """Give the agent a trial that is queued or paused."""

    sweep: str
    trial: StoredTrial


@dataclass(frozen=True)
class StartNewTrial:
    """Add a trial with these parameters, and give it to the agent."""

    sweep: str
    suggestion: Suggestion


@dataclass(frozen=True)
class RunSampler:
    """Call `run`, which may take seconds and needs no lock, and then ask again with its result."""

    sweep: str
    run: Callable[[], Sample]


@dataclass(frozen=True)
class CompareCode:
    """Have the agent compare this code with its own before it asks again."""

    versions: list[CodeVersion]


@dataclass(frozen=True)
class NextTrial:
    """Says what to do for an agent that asks for a trial."""

    action: StartQueuedTrial | StartNewTrial | RunSampler | CompareCode | None
    """None if there is nothing that the agent can run now."""
    skipped: dict[str, str]
    """Why the agent is ineligible for each sweep whose turn came first, by the sweep's name."""


@dataclass(frozen=True)
class ReportDecision:
    """Says whether a trial goes on after a report, and what to store with the report."""

    verdict: Verdict
    changes: Changes | None
    """None if the report repeats a stored value."""
