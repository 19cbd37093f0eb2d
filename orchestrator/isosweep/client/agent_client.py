"""Makes an agent's requests to the controller."""

from collections.abc import Iterable, Iterator

from isosweep.client.connection import Connection
from isosweep.errors import InputError, NoSuchSweepError
from isosweep.protocol import agent_api
from isosweep.protocol.pinning import add_pin
from isosweep.protocol.records import Checkpoint, DataDigests, LogKind

_DISK_SYNC_SECONDS = 120
"""How long the controller may take to write a large file to its disk."""


class AgentClient(Connection):
    """Calls the routes that agents use. Any call may be repeated after `Unreachable`.

    `token` is always an attempt's token. A call that takes one raises `LeaseLost` once that attempt is over.
    """

    role = "agent"

    def credentials(self) -> tuple[str, str, str | None]:
        """Return what an agent on another machine needs: the URL, the agents' token, and the certificate to trust.

        The token is the agents' even if this client holds the operator's. The certificate is given as its text, and is
        None if the URL pins it.
        """
        token = self._call("GET", "agent-token")
        url, _, trust = self._endpoint()
        if not self.is_named and (own := self._own_address(url)):
            url = own.public_url or url
        certificate = trust.own_certificate or trust.authority
        certificate_text = certificate.read_text() if certificate else None
        return add_pin(url, trust.pin), token, certificate_text

    def why_no_such_sweep(self, sweep: str) -> str | None:
        """Return the controller's error message if it has sweeps but none of that name, and otherwise None."""
        try:
            self._call("GET", "status", params={"sweep": sweep})
        except NoSuchSweepError as error:
            return str(error)
        except InputError:  # There is no sweep yet, or the token is wrong, which the next request reports.
            pass
        return None

    def lease(self, request: agent_api.LeaseRequest) -> agent_api.LeaseReply:
        """Ask for a trial, and wait up to `request.wait` seconds for one."""
        return self._ask(agent_api.LeaseReply, "POST", "leases", request, wait=request.wait)

    def code_archive(self, digest: str) -> Iterator[bytes]:
        """Download shipped code. Iterating raises `FileNotFoundError` if it is not there."""
        return self._download(f"code/{digest}")

    def offer_data(self, offer: agent_api.DataOffer) -> DataDigests:
        """Return the digests of a sweep's data, which are the offered ones if it had none."""
        return self._ask(DataDigests, "POST", "data", offer)

    def leave(self, agent_id: str) -> None:
        """Tell the controller that the agent is exiting."""
        self._call("DELETE", f"agents/{agent_id}", timeout=2)

    def heartbeat(self, token: str, heartbeat: agent_api.Heartbeat, timeout: float = 5) -> agent_api.Renewal:
        """Renew the attempt's lease."""
        return self._ask(
            agent_api.Renewal, "POST", "attempt/heartbeat", heartbeat, attempt_token=token, timeout=timeout
        )

    def progress(self, token: str, progress: agent_api.Progress) -> None:
        """Send the trial's batch plan, or a note for the user."""
        self._call("POST", "attempt/progress", progress, attempt_token=token)

    def reports(self, token: str, reports: list[agent_api.Report]) -> agent_api.PruneDecisions:
        """Send reports in one request, and return the step at which the trial is pruned, if it is."""
        return self._ask(
            agent_api.PruneDecisions, "POST", "attempt/reports", agent_api.Reports(reports=reports), attempt_token=token
        )

    def check_data_fingerprint(self, token: str, fingerprint: agent_api.DataFingerprint) -> agent_api.FingerprintCheck:
        """Ask whether the trial's data is the same as that of the sweep's other trials."""
        return self._ask(
            agent_api.FingerprintCheck, "POST", "attempt/data-fingerprint", fingerprint, attempt_token=token
        )

    def self_test_params(self, token: str) -> agent_api.SelfTestParams:
        """Return the parameters of a trial that is known to train, with which the agent can test itself."""
        return self._ask(agent_api.SelfTestParams, "GET", "attempt/self-test-params", attempt_token=token)

    def finish(self, token: str, outcome: agent_api.Outcome) -> agent_api.Receipt:
        """Report how the attempt ended, which ends its lease."""
        return self._ask(agent_api.Receipt, "POST", "attempt/outcome", outcome, attempt_token=token)

    def upload(self, token: str, checkpoint: Checkpoint, chunks: Iterable[bytes]) -> agent_api.Receipt:
        """Send a checkpoint's file for the controller to store and record. Raises `NotStored` if its disk is full."""
        return self._ask(
            agent_api.Receipt,
            "PUT",
            "attempt/checkpoint",
            wait=_DISK_SYNC_SECONDS,
            attempt_token=token,
            params=checkpoint.model_dump(),
            content=chunks,
        )

    def register(self, token: str, checkpoint: Checkpoint) -> agent_api.Receipt:
        """Have the controller record a checkpoint that the agent has stored at the sweep's checkpoint URL."""
        return self._ask(agent_api.Receipt, "POST", "attempt/checkpoint", checkpoint, attempt_token=token)

    def checkpoint(self, token: str, name: str) -> Iterator[bytes]:
        """Download one of the trial's checkpoints. Iterating raises `FileNotFoundError` if it is not there."""
        return self._download("attempt/checkpoint", attempt_token=token, params={"name": name})

    def previous_history(self, token: str) -> Iterator[bytes]:
        """Download the end of what the trial's previous attempt gave to W&B."""
        return self._download("attempt/previous-history", attempt_token=token)

    def add_log(self, token: str, offset: int, data: bytes, kind: LogKind = "log") -> None:
        """Write a piece of the attempt's output, or of its W&B history, at a byte offset in the controller's copy."""
        self._call("PUT", "attempt/log", attempt_token=token, params={"offset": offset, "kind": kind}, content=data)
