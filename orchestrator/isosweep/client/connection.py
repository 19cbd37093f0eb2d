"""Finding a controller, and turning its answers into values and errors."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import CONTROLLER_HEADER, Message
from isosweep.settings import Address, Role, Settings, is_loopback

_ANSWER_SECONDS = 20
_CONTROLLERS_ERRORS = (400, 401, 403, 409, 413, 422, 503, 507)
_NO_SUCH_FILE = "The controller has no such file."


class Unreachable(SweepError):
    """No answer, or none that counts. The call may be repeated."""


class WrongServer(Unreachable):
    """Something other than a controller answered. A wrong URL does that for good, and a proxy for a while."""

    exit_status = InputError.exit_status


class TooLarge(Unreachable):
    """A proxy refused the request for its size, and will refuse it again."""


class LeaseLost(SweepError):
    """The controller has given the trial to another attempt, or ended it."""


class NotStored(SweepError):
    """The controller's disk did not take a file."""


class Connection:
    """To the controller at `url`, or else to whichever is running on this machine at the time of each call."""

    role: Role

    def __init__(self, home: Settings, url: str | None = None) -> None:
        self._home, self._url = home, url or home.url
        if self._url is not None:
            self._url = _checked(self._url)
        self._http = cache(_http_client)
        self._confirmed: Address | None = None
        self._has_seen_header = False

    @property
    def is_named(self) -> bool:
        """Whether the user gave its URL."""
        return self._url is not None

    def local_address(self) -> Address | None:
        """Return the address of this state folder's controller if it answers, with the URL that works from here.

        It may run on another machine that shares the folder. Another program may have taken its port since.
        """
        if (address := self._home.address()) is None:
            return None
        is_elsewhere = address.host not in (None, socket.gethostname())
        urls = [address.url] if not is_elsewhere else []
        if address.public_url and self._home.running_address():
            urls.append(address.public_url)
        for url in urls:
            with suppress(httpx.HTTPError, ValueError, AttributeError, InputError):
                health = self._http(True, address.certificate).get(f"{url}/healthz", timeout=5)
                if health.json().get("instance") == address.instance:
                    return address.model_copy(update={"url": url})
        return None

    def has_local_controller(self) -> bool:
        """Return whether this state folder's controller is running. Raises `Unreachable` if it is, but out of reach."""
        if self.local_address() is not None:
            return True
        if reason := self._why_out_of_reach():
            raise Unreachable(reason)
        return False

    def ping(self) -> str:
        """Its URL, if it answers and accepts the token."""
        self._call("GET", "ping")
        return self._target()[1]

    def _why_out_of_reach(self) -> str | None:
        if (address := self._home.running_address()) is None:
            return None
        where = f"The controller of {self._home.home} is running on {address.host}"
        if address.public_url is not None:
            return f"{where}, but {address.public_url} does not answer from here. Run this there, or open that port."
        return f"{where}, and listens only there, at {address.url}. Run this there, or start it with --host 0.0.0.0."

    def _call(self, method: str, path: str, body: Message | None = None, wait: float = 0, **options: Any) -> Any:
        if body is not None:
            options["json"] = body.model_dump(mode="json")
        with self._answer(method, path, wait, **options) as response:
            response.read()
            return None if response.status_code == 204 else _json(response)

    def _download(self, path: str, **options: Any) -> Iterator[bytes]:
        with self._answer("GET", path, 0, **options) as response:
            yield from response.iter_bytes()

    @contextmanager
    def _answer(
        self, method: str, path: str, wait: float, attempt: str | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        http, url, token = self._target()
        headers = {b"Authorization": f"Bearer {token.strip()}".encode()}
        options["params"] = {name: value for name, value in options.get("params", {}).items() if value is not None}
        options["headers"] = (
            options.get("headers", {}) | headers | ({b"Attempt-Token": attempt.encode()} if attempt else {})
        )
        options.setdefault("timeout", httpx.Timeout(wait + _ANSWER_SECONDS, connect=5))
        try:
            with http.stream(method, f"{url}/v1/{path}", **options) as response:
                if response.status_code >= 300:
                    response.read()
                if not self._is_from_controller(response):
                    raise _proxy_error(response, url)
                if response.status_code >= 300:
                    raise _refusal(response, url)
                yield response
        except httpx.HTTPError as error:
            self._confirmed = None
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(
                    f"The certificate of {url} is not trusted ({error}). Set SWEEP_CA to a copy of it, or of its "
                    "authority's, and use a host name that it lists."
                ) from None
            raise Unreachable(f"Cannot reach the controller at {url} ({type(error).__name__}).") from None

    def _is_from_controller(self, response: httpx.Response) -> bool:
        """An older controller, or one behind a proxy that drops our header, is known by the form of its answers."""
        if CONTROLLER_HEADER in response.headers:
            self._has_seen_header = True
            return True
        if self._has_seen_header:
            return False
        if response.is_success:
            return "html" not in response.headers.get("content-type", "")
        detail = _detail(response)
        return detail == _NO_SUCH_FILE or (detail is not None and response.status_code in _CONTROLLERS_ERRORS)

    def _target(self) -> tuple[httpx.Client, str, str]:
        home = self._home
        if self._url is None:
            if (address := self._confirmed or self.local_address()) is None:
                absent = "No controller is running on this machine. `sweep launch` or `sweep serve` starts one."
                raise Unreachable(self._why_out_of_reach() or absent)
            self._confirmed = address
            return self._http(True, address.certificate), address.url, home.stored_token(self.role)
        own, local = home.address(), is_loopback(urlsplit(self._url).hostname or "")
        if own is not None and self._url in (own.url, own.public_url):
            return self._http(True, own.certificate), self._url, home.token or home.stored_token(self.role)
        if home.token is None and not local:
            raise InputError(f"Set SWEEP_TOKEN for {self._url}. `sweep launch --host` prints the whole command.")
        return self._http(local, None, home.ca), self._url, home.token or home.stored_token(self.role)


def _http_client(is_local: bool, own_certificate: Path | None, authority: Path | None = None) -> httpx.Client:
    """A proxy cannot reach our loopback. Our own controller's certificate is trusted under any host name."""
    trusted = own_certificate or authority
    try:
        context = ssl.create_default_context(cafile=trusted)
    except OSError as error:
        raise InputError(f"Cannot read the certificate {trusted}: {error.strerror}. Check SWEEP_CA.") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = own_certificate is None
    return httpx.Client(trust_env=not is_local, verify=context, limits=httpx.Limits(keepalive_expiry=20))


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        raise WrongServer(f"{response.url.host} did not answer as a sweep controller does. Check the URL.") from None


def _detail(response: httpx.Response) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["detail"])
    return None


def _proxy_error(response: httpx.Response, url: str) -> Unreachable:
    status = response.status_code
    if status == 413:
        return TooLarge(
            f"A proxy in front of {url} limits the size of a request's body (status 413). Raise its limit, which in "
            "nginx is client_max_body_size."
        )
    if status >= 500 or status in (408, 425, 429):
        return Unreachable(f"The controller at {url}, or a proxy in front of it, answered with error {status}.")
    return WrongServer(
        f"{url} did not answer as a sweep controller does (status {status}). Check the URL and any proxy."
    )


def _refusal(response: httpx.Response, url: str) -> Exception:
    status, detail = response.status_code, _detail(response)
    if status >= 500:
        kind = NotStored if status == 507 else Unreachable
        return kind(detail or f"The controller at {url} answered with error {status}. Its own output says why.")
    if detail is None or detail == "Not Found":
        return InputError(f"{url} is not a sweep controller of this version (status {status}). Check the URL.")
    if status in (401, 403):
        return InputError(f"The controller at {url} refused the token. {detail} Check SWEEP_TOKEN.")
    return {404: FileNotFoundError, 409: LeaseLost}.get(status, InputError)(detail)


def _checked(url: str) -> str:
    if "@" in url:
        raise InputError("A controller's URL takes no user or password. Put its token in SWEEP_TOKEN.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise InputError(f"{url!r} is not a controller's URL. Write it as http://HOST:PORT.")
