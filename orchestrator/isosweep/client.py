"""Finding a controller and calling it."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from isosweep import protocol
from isosweep.errors import InputError, SweepError
from isosweep.home import Address, Home, is_loopback


class Unreachable(SweepError):
    """No answer. The call may be repeated."""


class LeaseLost(SweepError):
    """The controller has given the trial to another attempt, or ended it."""


class Client:
    """The controller at `url`, or else whichever is running on this machine at the time of each call."""

    def __init__(self, home: Home, url: str | None = None) -> None:
        self._home, self._url = home, url or home.url
        if self._url is not None:
            self._url = _checked(self._url)
        local = self._url is None or is_loopback(urlsplit(self._url).hostname or "")
        self._http = httpx.Client(trust_env=not local)  # a proxy cannot reach our loopback
        self._confirmed: Address | None = None

    @property
    def is_named(self) -> bool:
        """Whether the user gave its URL."""
        return self._url is not None

    def local_address(self) -> Address | None:
        """This machine's controller, if it is running. Another program may have taken its port since."""
        if (address := self._home.address()) is not None:
            with suppress(httpx.HTTPError, ValueError, AttributeError):
                if self._http.get(f"{address.url}/healthz", timeout=5).json().get("instance") == address.instance:
                    return address
        return None

    def ping(self) -> str:
        """Its URL, if it answers and accepts the token."""
        self._call("GET", "ping")
        return self._target()[0]

    def submit(self, submission: protocol.Submission) -> protocol.Accepted:
        return protocol.Accepted.model_validate(self._call("POST", "sweeps", submission, wait=60))

    def feed(self, sweep: str, after: int, wait: float) -> protocol.Feed:
        query = {"sweep": sweep, "after": after, "wait": wait}
        return protocol.Feed.model_validate(self._call("GET", "feed", query=query, wait=wait))

    def status(self, sweep: str | None) -> protocol.SweepStatus:
        return protocol.SweepStatus.model_validate(self._call("GET", "status", query={"sweep": sweep}))

    def trials(self, sweep: str | None) -> list[protocol.TrialRecord]:
        return [protocol.TrialRecord.model_validate(row) for row in self._call("GET", "trials", query={"sweep": sweep})]

    def lease(self, request: protocol.LeaseRequest) -> protocol.LeaseReply:
        return protocol.LeaseReply.model_validate(self._call("POST", "leases", request, wait=request.wait))

    def leave(self, agent: str) -> None:
        self._call("DELETE", "agents", query={"agent": agent})

    def progress(self, token: str, news: protocol.Progress) -> None:
        self._call("POST", f"attempts/{token}/progress", news)

    def report(self, token: str, report: protocol.Report) -> protocol.Verdict:
        return protocol.Verdict.model_validate(self._call("POST", f"attempts/{token}/reports", report))

    def finish(self, token: str, outcome: protocol.Outcome) -> protocol.Receipt:
        return protocol.Receipt.model_validate(self._call("POST", f"attempts/{token}/outcome", outcome))

    def _target(self) -> tuple[str, str]:
        if self._url is None:
            if (address := self._confirmed or self.local_address()) is None:
                raise Unreachable("No controller is running on this machine. `sweep launch FILE` starts one.")
            self._confirmed = address
            return address.url, self._home.stored_token("operator")
        own = self._home.address()
        is_own = is_loopback(urlsplit(self._url).hostname or "") or (own and self._url in (own.url, own.public_url))
        if self._home.token is None and not is_own:
            raise InputError(f"Set SWEEP_TOKEN for {self._url}. `sweep launch --host` prints the whole command.")
        return self._url, self._home.token or self._home.stored_token("operator")

    def _call(
        self,
        method: str,
        path: str,
        body: protocol.Message | None = None,
        query: dict[str, Any] | None = None,
        wait: float = 0,
    ) -> Any:
        url, token = self._target()
        try:
            response = self._http.request(
                method,
                f"{url}/v1/{path}",
                json=None if body is None else body.model_dump(mode="json"),
                params={name: value for name, value in (query or {}).items() if value is not None},
                headers={"Authorization": f"Bearer {token.strip()}".encode()},  # type: ignore[arg-type]
                timeout=httpx.Timeout(wait + 20, connect=5),
            )
        except httpx.HTTPError as error:
            self._confirmed = None
            raise Unreachable(f"Cannot reach the controller at {url} ({type(error).__name__}).") from None
        return _answer(response, url)


def _answer(response: httpx.Response, url: str) -> Any:
    status = response.status_code
    if status >= 500:
        raise Unreachable(f"The controller at {url} answered with error {status}. Its own output says why.")
    try:
        body: Any = response.json() if status != 204 else None
        detail = body["detail"] if status >= 300 else None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{url} is not a sweep controller (status {status}). Check the URL.") from None
    if status == 409:
        raise LeaseLost(detail)
    if status in (401, 403):
        raise InputError(f"The controller at {url} refused the token. {detail} Check SWEEP_TOKEN.")
    if status >= 300:
        raise InputError(str(detail))
    return body


def _checked(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise InputError(f"{url!r} is not a controller's URL. Write it as http://HOST:PORT.")
