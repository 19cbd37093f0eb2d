"""An agent's calls. `token` is an attempt's."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from isosweep.client.connection import Connection, WrongServer
from isosweep.errors import InputError
from isosweep.protocol import agent_api
from isosweep.protocol.records import Checkpoint, LogKind, Message

M = TypeVar("M", bound=Message)

_SYNC_SECONDS = 120
"""For the controller's disk to take a large file."""


class AgentClient(Connection):
    role = "agent"

    def credentials(self) -> tuple[str, str, str | None]:
        """What another machine needs: the URL, the agents' token whichever we hold, and the certificate to trust."""
        token, url = self._call("GET", "agent-token"), self._target()[1]
        own, trusted = self._home.address(), self._home.ca
        if own is not None and url in (own.url, own.public_url):
            url, trusted = self._url or own.public_url or url, own.certificate
        return url, token, trusted.read_text() if trusted else None

    def lease(self, request: agent_api.LeaseRequest) -> agent_api.LeaseReply:
        return _parsed(agent_api.LeaseReply, self._call("POST", "leases", request, wait=request.wait))

    def doubt(self, sweep: str) -> str | None:
        """What the controller says if it has sweeps, and none of that name."""
        try:
            self._call("GET", "status", params={"sweep": sweep})
        except InputError as error:
            return str(error) if "There is no sweep named" in str(error) else None
        return None

    def leave(self, agent_id: str) -> None:
        self._call("DELETE", f"agents/{agent_id}", timeout=2)

    def heartbeat(self, token: str, beat: agent_api.Heartbeat, timeout: float = 5) -> agent_api.Renewal:
        answer = self._call("POST", "attempt/heartbeat", beat, attempt=token, timeout=timeout)
        return _parsed(agent_api.Renewal, answer)

    def progress(self, token: str, news: agent_api.Progress) -> None:
        self._call("POST", "attempt/progress", news, attempt=token)

    def report(self, token: str, report: agent_api.Report) -> agent_api.PruneDecision:
        return _parsed(agent_api.PruneDecision, self._call("POST", "attempt/report", report, attempt=token))

    def reports(self, token: str, reports: list[agent_api.Report]) -> agent_api.PruneDecisions:
        """Send several in one request. An older controller takes only one."""
        if len(reports) == 1:
            return agent_api.PruneDecisions(pruned_at=reports[0].step if self.report(token, reports[0]).prune else None)
        answer = self._call("POST", "attempt/reports", agent_api.Reports(reports=reports), attempt=token)
        return _parsed(agent_api.PruneDecisions, answer)

    def attest(self, token: str, labels: agent_api.DataFingerprint) -> agent_api.FingerprintCheck:
        return _parsed(agent_api.FingerprintCheck, self._call("POST", "attempt/labels", labels, attempt=token))

    def control(self, token: str) -> agent_api.SelfTestParams:
        return _parsed(agent_api.SelfTestParams, self._call("GET", "attempt/control", attempt=token))

    def finish(self, token: str, outcome: agent_api.Outcome) -> agent_api.Receipt:
        return _parsed(agent_api.Receipt, self._call("POST", "attempt/outcome", outcome, attempt=token))

    def upload(self, token: str, point: Checkpoint, chunks: Iterable[bytes]) -> agent_api.Receipt:
        options = {"params": point.model_dump(), "content": chunks}
        answer = self._call("PUT", "attempt/checkpoint", None, _SYNC_SECONDS, attempt=token, **options)
        return _parsed(agent_api.Receipt, answer)

    def register(self, token: str, point: Checkpoint) -> agent_api.Receipt:
        return _parsed(agent_api.Receipt, self._call("POST", "attempt/checkpoint", point, attempt=token))

    def checkpoint(self, token: str, name: str) -> Iterator[bytes]:
        return self._download("attempt/checkpoint", attempt=token, params={"name": name})

    def previous_history(self, token: str) -> Iterator[bytes]:
        """Download the end of what the trial's previous attempt gave to W&B."""
        return self._download("attempt/previous-history", attempt=token)

    def add_log(self, token: str, offset: int, data: bytes, kind: LogKind = "log") -> None:
        self._call("PUT", "attempt/log", attempt=token, params={"offset": offset, "kind": kind}, content=data)


def _parsed(kind: type[M], answer: Any) -> M:
    try:
        return kind.model_validate(answer)
    except ValidationError:
        raise WrongServer(
            "The answer was not that of a controller of this version. Check the URL, or upgrade."
        ) from None
