"""The commands' calls. Those that read have the same form as `store.results.Results`."""

from collections.abc import Iterator

from isosweep.client.connection import Connection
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
from isosweep.protocol.records import SweepStatus, TrialCheckpoints, TrialRecord


class OperatorClient(Connection):
    role = "operator"

    def submit(self, submission: Submission) -> Accepted:
        return Accepted.model_validate(self._call("POST", "sweeps", submission, wait=60))

    def steer(self, action: Action, instruction: ActionRequest) -> ActionResult:
        return ActionResult.model_validate(self._call("POST", f"actions/{action}", instruction, wait=60))

    def feed(self, sweep: str, after: int, wait: float) -> Feed:
        query = {"sweep": sweep, "after": after, "wait": wait}
        return Feed.model_validate(self._call("GET", "feed", wait=wait, params=query))

    def agents(self) -> list[AgentRecord]:
        return [AgentRecord.model_validate(row) for row in self._call("GET", "agents")]

    def status(self, sweep: str | None) -> SweepStatus:
        return SweepStatus.model_validate(self._call("GET", "status", params={"sweep": sweep}))

    def trials(self, sweep: str | None) -> list[TrialRecord]:
        return [TrialRecord.model_validate(row) for row in self._call("GET", "trials", params={"sweep": sweep})]

    def log(self, sweep: str, trial: int, attempt: int, offset: int) -> LogPiece:
        query = {"sweep": sweep, "trial": trial, "attempt": attempt, "offset": offset}
        return LogPiece.model_validate(self._call("GET", "log", params=query))

    def ledger(self, sweep: str | None) -> SyncManifest:
        return SyncManifest.model_validate(self._call("GET", "ledger", wait=60, params={"sweep": sweep}))

    def chronicle(self, sweep: str | None) -> SweepHistory:
        return SweepHistory.model_validate(self._call("GET", "chronicle", wait=60, params={"sweep": sweep}))

    def history(self, sweep: str, trial: int, attempt: int) -> Iterator[bytes]:
        return self._download("history", params={"sweep": sweep, "trial": trial, "attempt": attempt})

    def holdings(self, sweep: str, trial: int) -> TrialCheckpoints:
        return TrialCheckpoints.model_validate(self._call("GET", "holdings", params={"sweep": sweep, "trial": trial}))

    def checkpoint(self, sweep: str, trial: int, name: str) -> Iterator[bytes]:
        return self._download("checkpoint", params={"sweep": sweep, "trial": trial, "name": name})
