"""An agent's calls. `token` is an attempt's."""

from collections.abc import Iterable, Iterator

from isosweep.client.connection import Connection
from isosweep.errors import InputError
from isosweep.protocol import agents
from isosweep.protocol.records import Checkpoint, LogKind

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

    def lease(self, request: agents.LeaseRequest) -> agents.LeaseReply:
        return agents.LeaseReply.model_validate(self._call("POST", "leases", request, wait=request.wait))

    def doubt(self, sweep: str) -> str | None:
        """What the controller says if it has sweeps, and none of that name."""
        try:
            self._call("GET", "status", params={"sweep": sweep})
        except InputError as error:
            return str(error) if "There is no sweep named" in str(error) else None
        return None

    def leave(self, agent_id: str) -> None:
        self._call("DELETE", f"agents/{agent_id}", timeout=2)

    def heartbeat(self, token: str, beat: agents.Heartbeat, timeout: float = 5) -> agents.Renewal:
        answer = self._call("POST", "attempt/heartbeat", beat, attempt=token, timeout=timeout)
        return agents.Renewal.model_validate(answer)

    def progress(self, token: str, news: agents.Progress) -> None:
        self._call("POST", "attempt/progress", news, attempt=token)

    def report(self, token: str, report: agents.Report) -> agents.Verdict:
        return agents.Verdict.model_validate(self._call("POST", "attempt/report", report, attempt=token))

    def attest(self, token: str, labels: agents.Labels) -> agents.Objection:
        return agents.Objection.model_validate(self._call("POST", "attempt/labels", labels, attempt=token))

    def control(self, token: str) -> agents.Control:
        return agents.Control.model_validate(self._call("GET", "attempt/control", attempt=token))

    def finish(self, token: str, outcome: agents.Outcome) -> agents.Receipt:
        return agents.Receipt.model_validate(self._call("POST", "attempt/outcome", outcome, attempt=token))

    def upload(self, token: str, point: Checkpoint, chunks: Iterable[bytes]) -> agents.Receipt:
        options = {"params": point.model_dump(), "content": chunks}
        answer = self._call("PUT", "attempt/checkpoint", None, _SYNC_SECONDS, attempt=token, **options)
        return agents.Receipt.model_validate(answer)

    def register(self, token: str, point: Checkpoint) -> agents.Receipt:
        return agents.Receipt.model_validate(self._call("POST", "attempt/checkpoint", point, attempt=token))

    def checkpoint(self, token: str, name: str) -> Iterator[bytes]:
        return self._download("attempt/checkpoint", attempt=token, params={"name": name})

    def add_log(self, token: str, offset: int, data: bytes, kind: LogKind = "log") -> None:
        self._call("PUT", "attempt/log", attempt=token, params={"offset": offset, "kind": kind}, content=data)
