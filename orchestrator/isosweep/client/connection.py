"""Finds a controller, sends it requests, and turns its answers into values."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx
from pydantic import ValidationError

from isobatch import PROTOCOL
from isosweep.client import errors, tls
from isosweep.client.errors import Unreachable, WrongServer
from isosweep.errors import InputError
from isosweep.protocol.pinning import split_pin
from isosweep.protocol.records import CLIENT_HEADER, CONTROLLER_HEADER, Message
from isosweep.settings import Address, Role, Settings, is_loopback

M = TypeVar("M", bound=Message)
_RESPONSE_SECONDS = 20


class _Endpoint(NamedTuple):
    """Holds what is needed to send a request to the controller."""

    url: str
    token: str
    trust: tls.Trust


class Connection:
    """Sends requests to the controller at `url` or SWEEP_URL, or else to whichever one runs the state folder.

    In the last case the controller is looked up again after any failure, since a new one may have another port.

    A server that fails verification is sent nothing. On first contact that is an `InputError`. Once the controller has
    answered, it is a `WrongServer`, so that an agent keeps its trials and waits for the controller to come back.
    """

    role: Role
    """Which of the state folder's tokens is sent when the user has given none."""

    def __init__(self, settings: Settings, url: str | None = None) -> None:
        self._settings = settings
        self._url = url or settings.url
        self._pin: str | None = None
        if self._url is not None:
            self._url, self._pin = split_pin(_validate_url(self._url))
        self._http_client = cache(tls.make_http_client)
        self._confirmed_address: Address | None = None
        self._has_seen_header = False
        self._has_been_answered = False
        self._is_plain_http_confirmed = False

    @property
    def is_named(self) -> bool:
        """Whether the user gave the controller's URL."""
        return self._url is not None

    def local_address(self) -> Address | None:
        """Return the address of this state folder's controller if it answers, with the URL that works from here.

        It may run on another machine that shares the folder. Another program may have taken its port since.
        """
        address = self._settings.address()
        if address is None:
            return None
        urls = []
        if address.host in (None, socket.gethostname()):
            urls.append(address.url)
        if address.public_url and self._settings.running_address():
            urls.append(address.public_url)
        for url in urls:
            with suppress(httpx.HTTPError, ValueError, AttributeError, InputError):
                health = self._http_client(url, _trust_in(address)).get(f"{url}/healthz", timeout=5)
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
        """Check that the controller answers and accepts the token, and return its URL."""
        self._call("GET", "ping")
        return self._endpoint().url

    def _call(self, method: str, path: str, body: Message | None = None, wait: float = 0, **options: Any) -> Any:
        """Send a request, and return the answer's JSON, or None if it has no body. `options` are as for `_request`."""
        if body is not None:
            options["json"] = body.model_dump(mode="json")
        with self._request(method, path, wait, **options) as response:
            response.read()
            if response.status_code == httpx.codes.NO_CONTENT:
                return None
            with suppress(ValueError):
                return response.json()
            raise WrongServer(f"{response.url.host} did not answer as a sweep controller does. Check the URL.")

    def _ask(self, answer_class: type[M], method: str, path: str, body: Message | None = None, **options: Any) -> M:
        """Send a request, and return its answer as a message of that class. Raises `WrongServer` if it is not one."""
        answer = self._call(method, path, body, **options)
        with suppress(ValidationError):
            return answer_class.model_validate(answer)
        raise WrongServer("The answer was not that of a controller of this version. Check the URL, or upgrade.")

    def _download(self, path: str, **options: Any) -> Iterator[bytes]:
        """Yield a file in chunks. The request is sent when the iteration begins."""
        with self._request("GET", path, **options) as response:
            yield from response.iter_bytes()

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        wait: float = 0,
        attempt_token: str | None = None,
        params: dict[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[httpx.Response]:
        """Send a request to a path under /v1, and yield the response if it is a controller's, and a success.

        `wait` is how many seconds longer than usual the controller may take to answer. Query parameters that are None
        are left out, and `options` go to httpx.
        """
        url, token, trust = self._endpoint()
        headers = {b"Authorization": f"Bearer {token.strip()}".encode(), CLIENT_HEADER.encode(): b"%d" % PROTOCOL}
        if attempt_token:
            headers[b"Attempt-Token"] = attempt_token.encode()
        query = {name: value for name, value in (params or {}).items() if value is not None}
        options.setdefault("timeout", httpx.Timeout(wait + _RESPONSE_SECONDS, connect=5))
        with self._translating_errors(url, trust):
            http = self._http_client(url, trust)
            self._confirm_plain_http(http, url, trust, options["timeout"])
            with http.stream(method, f"{url}/v1/{path}", headers=headers, params=query, **options) as response:
                has_failed = response.status_code >= 300
                if has_failed:
                    response.read()
                if not self._is_from_controller(response):
                    raise errors.proxy_error(response, url)
                self._has_been_answered = True
                if response.headers.get(CONTROLLER_HEADER, str(PROTOCOL)) != str(PROTOCOL):
                    raise errors.wrong_version(url)
                if has_failed:
                    raise errors.controller_error(response, url)
                yield response

    @contextmanager
    def _translating_errors(self, url: str, trust: tls.Trust) -> Iterator[None]:
        """Turn a failure to connect, or to verify the server, into the error that the caller should see."""
        try:
            yield
        except (httpx.HTTPError, tls.TlsError) as failure:
            self._confirmed_address = None
            self._is_plain_http_confirmed = False
            error = failure if isinstance(failure, tls.TlsError) else errors.transport_error(failure, url, trust)
            if isinstance(error, tls.TlsError):
                self._http_client.cache_clear()  # The file of the certificate to trust may have been replaced.
                if self._has_been_answered or not self.is_named:
                    raise WrongServer(str(error)) from None
            raise error from None

    def _confirm_plain_http(self, http: httpx.Client, url: str, trust: tls.Trust, timeout: httpx.Timeout) -> None:
        """Before the token crosses a network unencrypted, ask without it whether a controller speaks plain HTTP there.

        A port that speaks TLS could not read the token, but anyone on the way could.
        """
        parts = urlsplit(url)
        if self._is_plain_http_confirmed or parts.scheme == "https" or is_loopback(parts.hostname or ""):
            return
        response = http.get(f"{url}/v1/ping", timeout=timeout)
        if response.is_success or not self._is_from_controller(response):
            # On first contact, this may be a proxy's way to say that the port behind it speaks TLS.
            refusal = None if self._has_been_answered else tls.explain_plain_failure(url, trust)
            raise refusal or errors.proxy_error(response, url)
        self._is_plain_http_confirmed = True

    def _is_from_controller(self, response: httpx.Response) -> bool:
        """Return whether the controller wrote this response, and not a proxy in front of it.

        The controller marks its responses with a header. A proxy may drop that, so until it has been seen, a response
        is judged by its form.
        """
        if CONTROLLER_HEADER in response.headers:
            self._has_seen_header = True
            return True
        if self._has_seen_header:
            return False
        if response.is_success:
            return "html" not in response.headers.get("content-type", "")
        return errors.error_answer(response) is not None

    def _endpoint(self) -> _Endpoint:
        """Return where to send the next request, and with which token."""
        if self._url is None:
            return self._local_endpoint()
        settings = self._settings
        own = self._own_address(self._url)
        is_local = own is not None or is_loopback(urlsplit(self._url).hostname or "")
        if settings.token is None and not is_local:
            raise InputError(f"Set SWEEP_TOKEN for {self._url}. `sweep launch --host` prints the whole command.")
        if self._pin is not None:
            trust = tls.Trust(is_local, pin=self._pin)
        elif own is not None and (own.pin is None or settings.ca is None):
            trust = _trust_in(own)
        else:
            trust = tls.Trust(is_local, authority=settings.ca)
        return _Endpoint(self._url, settings.token or settings.stored_token(self.role), trust)

    def _own_address(self, url: str) -> Address | None:
        """Return the address of this state folder's controller, if `url` is one of its URLs."""
        address = self._settings.address()
        return address if address is not None and url in (address.url, address.public_url) else None

    def _local_endpoint(self) -> _Endpoint:
        """Return the endpoint of this state folder's controller. Raises `Unreachable` if none answers."""
        address = self._confirmed_address or self.local_address()
        if address is None:
            not_running = "No controller is running on this machine. `sweep launch` or `sweep serve` starts one."
            raise Unreachable(self._why_out_of_reach() or not_running)
        self._confirmed_address = address
        return _Endpoint(address.url, self._settings.stored_token(self.role), _trust_in(address))

    def _why_out_of_reach(self) -> str | None:
        """Return why this state folder's running controller does not answer here, or None if none is running."""
        address = self._settings.running_address()
        if address is None:
            return None
        where = f"The controller of {self._settings.home} is running on {address.host}"
        if address.public_url is not None:
            return f"{where}, but {address.public_url} does not answer from here. Run this there, or open that port."
        return f"{where}, and listens only there, at {address.url}. Run this there, or start it with --host 0.0.0.0."


def _trust_in(address: Address) -> tls.Trust:
    """Return how to verify this state folder's own controller."""
    return tls.Trust(is_local=True, pin=address.pin, own_certificate=address.certificate)


def _validate_url(url: str) -> str:
    """Return a controller's URL without a final slash. Raises `InputError` if it cannot be one."""
    if "@" in url:
        raise InputError("A controller's URL takes no user or password. Put its token in SWEEP_TOKEN.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise InputError(f"{url!r} is not a controller's URL. Use the one that it prints, or https://HOST:PORT.")
