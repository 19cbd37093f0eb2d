"""Holds what the scheduler knows of one sweep: its search, the policy for that, and which agents may work on it."""

import hashlib
import json
from collections.abc import Sequence

from isosweep.controller.agent_failures import AgentFailures
from isosweep.controller.agents_view import DETAILS_WITHHELD
from isosweep.protocol.agent_api import AgentInfo, CodeVersion
from isosweep.protocol.packages import Packages, describe_difference
from isosweep.protocol.records import OPEN_STATES, Imports
from isosweep.search.policies import make_policy
from isosweep.search.same_curves import SameCurves
from isosweep.search.state import SearchState, Timestamp
from isosweep.storage.tables import StoredSweep, StoredTrial


class ScheduledSweep(SearchState):
    """Holds one sweep as the scheduler sees it. It touches no database or file."""

    def __init__(self, stored: StoredSweep, trials: Sequence[StoredTrial] = ()) -> None:
        self.name = stored.spec.name
        self.failures = AgentFailures()
        self.last_started_at = 0.0
        """When one of the sweep's attempts last started, on the monotonic clock."""
        self.is_waiting_for_wandb = False
        """Whether the sweep's launch is waiting for W&B. No trial starts meanwhile."""
        self.trials_from_tensorboard: set[int] = set()
        """The trials that have not ended, and whose reports so far are TensorBoard's."""
        self.reset(stored, trials)

    def reset(self, stored: StoredSweep, trials: Sequence[StoredTrial]) -> None:
        """Replace the sweep's row and all of its trials. What is known of agents' failures is kept."""
        self.set_stored(stored)
        self.clear(stored)
        self.policy = make_policy(self)
        self.same_curves = SameCurves(stored.spec)
        for trial in trials:
            self.put(trial)

    def put(self, trial: StoredTrial, now: Timestamp | None = None) -> None:
        """Add the next trial, or replace a trial with its latest state. `now` is given if that has just changed."""
        previous = self.trials[trial.number] if trial.number < len(self.trials) else None
        super().put(trial)
        self.policy.observe(previous, trial, now)
        self.same_curves.observe(trial)
        if trial.has_ended or not trial.curve:
            self.trials_from_tensorboard.discard(trial.number)

    def set_stored(self, stored: StoredSweep) -> None:
        """Replace the sweep's row."""
        code_version = None
        archive = stored.archives[-1] if stored.archives else None
        data = stored.data.entries if stored.data else None
        imports = stored.imports or Imports()
        if stored.code or archive or stored.imports or stored.spec.same_data:
            identity = [stored.key, stored.code, archive, data, imports.model_dump()]
            digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
            code_version = CodeVersion(
                key=digest[:16],
                sweep=stored.spec.name,
                sweep_key=stored.key,
                code=stored.code or {},
                archive=archive,
                imports=imports,
                spec=stored.spec,
            )
        self.stored = stored
        self.code_version = code_version

    @property
    def has_ended(self) -> bool:
        """Return whether the sweep is finished, stopped, cancelled or failed."""
        return self.stored.state not in OPEN_STATES

    @property
    def has_doubtful_reports(self) -> bool:
        """Return whether some reports may yet be replaced, so that no trial must be judged by them or against them.

        TensorBoard's values are known to be the metric's only once a trial has completed with no others.
        """
        is_known_source = self.index.best_value is not None and not self.stored.logs_own_metric
        return bool(self.trials_from_tensorboard) and not is_known_source

    def matches_name(self, name: str | None) -> bool:
        """Return whether an agent that was given this sweep name, or none, works on this sweep."""
        return name in (None, self.name, self.stored.family)

    def describe_package_difference(self, packages: Packages) -> str | None:
        """Return how these versions differ from the launcher's, or where it has none, from the first trial's."""
        launchers = self.stored.imports.versions if self.stored.imports else {}
        if difference := describe_difference(packages, launchers, "the launcher"):
            return difference
        first = next((trial for trial in self.trials if trial.packages), None)
        if first is None or first.packages is None:
            return None
        others = {name: version for name, version in first.packages.items() if name not in launchers}
        return describe_difference(packages, others, f"trial {first.number}")

    def why_ineligible(self, agent: AgentInfo, now: Timestamp, quote_errors: bool = False) -> str | None:
        """Return why the agent takes none of the sweep's trials, or None if it may take them.

        With `quote_errors`, the text may hold a trial's error, which only the operator may read.
        """
        precision = self.spec.training.precision
        if precision not in agent.precisions:
            return f"its device cannot run {precision}"
        if self.code_version is not None:
            difference = agent.code.get(self.code_version.key)
            if difference:
                return difference
        if error := self.failures.why_benched(agent, now.monotonic):
            details = error if quote_errors else DETAILS_WITHHELD
            return f"it is benched, because a trial that runs elsewhere fails there. {details}"
        return None
