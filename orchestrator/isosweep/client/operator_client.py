"""Makes the commands' requests to the controller."""

from collections.abc import Iterator, Sequence

from isosweep.client.connection import Connection
from isosweep.protocol.curves import MetricCurves
from isosweep.protocol.operator_api import (
    Accepted,
    Action,
    ActionRequest,
    ActionResult,
    AgentRecord,
    Feed,
    LogPiece,
    Submission,
    SweepHistory,
    SyncManifest,
)
from isosweep.protocol.records import SweepStatus, SweepSummary, TrialCheckpoints, TrialRecord

_SLOW_CALL_SECONDS = 60
"""The extra time for a call that changes a sweep, or that reads all of one."""


class OperatorClient(Connection):
    """Calls the routes that commands use. Where `sweep` may be None, that means the latest sweep.

    The methods that read results match those of `isosweep.storage.results.Results`, so a command can use either.
    """

    role = "operator"

    def submit(self, submission: Submission) -> Accepted:
        """Start a sweep, or continue one that was launched before."""
        return self._ask(Accepted, "POST", "sweeps", submission, wait=_SLOW_CALL_SECONDS)

    def upload_code(self, digest: str, content: bytes) -> None:
        """Send the archive of a sweep that is about to be submitted."""
        self._call("PUT", f"code/{digest}", wait=_SLOW_CALL_SECONDS, content=content)

    def delete(self, sweep: str) -> SweepSummary:
        """Delete a sweep that has ended."""
        return self._ask(SweepSummary, "DELETE", "sweeps", wait=_SLOW_CALL_SECONDS, params={"sweep": sweep})

    def sweeps(self) -> list[SweepSummary]:
        """Return every sweep with its size on disk, the oldest first."""
        return [SweepSummary.model_validate(row) for row in self._call("GET", "sweeps", wait=_SLOW_CALL_SECONDS)]

    def apply_action(self, action: Action, request: ActionRequest) -> ActionResult:
        """Apply an action such as `pause` or `retry` to a sweep."""
        return self._ask(ActionResult, "POST", f"actions/{action}", request, wait=_SLOW_CALL_SECONDS)

    def feed(self, sweep: str, after: int, wait: float) -> Feed:
        """Return a sweep's events since the cursor `after`, waiting up to `wait` seconds for one."""
        query = {"sweep": sweep, "after": after, "wait": wait}
        return self._ask(Feed, "GET", "feed", wait=wait, params=query)

    def agents(self) -> list[AgentRecord]:
        """Return the agents that the controller knows of."""
        return [AgentRecord.model_validate(row) for row in self._call("GET", "agents")]

    def status(self, sweep: str | None) -> SweepStatus:
        """Return a sweep's state, its counts of trials and its best trial."""
        return self._ask(SweepStatus, "GET", "status", params={"sweep": sweep})

    def trials(self, sweep: str | None) -> list[TrialRecord]:
        """Return all of a sweep's trials."""
        return [TrialRecord.model_validate(row) for row in self._call("GET", "trials", params={"sweep": sweep})]

    def log(self, sweep: str, trial: int, attempt: int, offset: int) -> LogPiece:
        """Return the piece of a trial's output that starts at that attempt and byte offset."""
        query = {"sweep": sweep, "trial": trial, "attempt": attempt, "offset": offset}
        return self._ask(LogPiece, "GET", "log", params=query)

    def sync_manifest(self, sweep: str | None) -> SyncManifest:
        """Return what `sweep sync` needs to know about a sweep and its trials."""
        return self._ask(SyncManifest, "GET", "sync-manifest", wait=_SLOW_CALL_SECONDS, params={"sweep": sweep})

    def sweep_history(self, sweep: str | None) -> SweepHistory:
        """Return a sweep with all its trials, their curves and their attempts."""
        return self._ask(SweepHistory, "GET", "sweep-history", wait=_SLOW_CALL_SECONDS, params={"sweep": sweep})

    def metric_curves(self, sweep: str, trials: Sequence[int]) -> MetricCurves:
        """Return the curves of all that those trials have logged, apart from the sweep's own metric."""
        query = {"sweep": sweep, "trial": list(trials)}
        return self._ask(MetricCurves, "GET", "metric-curves", wait=_SLOW_CALL_SECONDS, params=query)

    def wandb_history(self, sweep: str, trial: int, attempt: int) -> Iterator[bytes]:
        """Download what one attempt gave to W&B."""
        return self._download("wandb-history", params={"sweep": sweep, "trial": trial, "attempt": attempt})

    def trial_checkpoints(self, sweep: str, trial: int) -> TrialCheckpoints:
        """Return which checkpoints a trial has, and where they are stored."""
        return self._ask(TrialCheckpoints, "GET", "checkpoints", params={"sweep": sweep, "trial": trial})

    def checkpoint(self, sweep: str, trial: int, name: str) -> Iterator[bytes]:
        """Download a checkpoint that the controller stores. Iterating raises `FileNotFoundError` if it is not there."""
        return self._download("checkpoint", params={"sweep": sweep, "trial": trial, "name": name})
