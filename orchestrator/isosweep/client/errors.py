"""Defines how a request to the controller may fail, and picks the error for a response or a lost connection."""

from contextlib import suppress

import httpx
from pydantic import ValidationError

from isosweep.client import tls
from isosweep.errors import InputError, NoSuchSweepError, SweepError
from isosweep.protocol.records import ErrorAnswer


class Unreachable(SweepError):
    """The controller gave no answer, or none that counts. The call may be repeated."""


class WrongServer(Unreachable):
    """Something other than a controller of this version answered, as with a wrong URL, or a proxy for a while."""

    exit_status = InputError.exit_status


class RequestTooLarge(Unreachable):
    """A proxy refused the request for its size, and will refuse it again."""


class LeaseLost(SweepError):
    """The controller has given the trial to another attempt, or ended it."""


class NotStored(SweepError):
    """The controller could not write a file to its disk."""


_ERROR_BY_CODE: dict[str, type[Exception]] = {
    "bad_input": InputError,
    "no_such_sweep": NoSuchSweepError,
    "no_such_file": FileNotFoundError,
    "lease_ended": LeaseLost,
    "database_unavailable": Unreachable,
    "disk_full": NotStored,
}


def error_answer(response: httpx.Response) -> ErrorAnswer | None:
    """Return the controller's error, or None if the response has another form."""
    with suppress(ValidationError):
        return ErrorAnswer.model_validate_json(response.content)
    return None


def wrong_version(url: str) -> WrongServer:
    return WrongServer(
        f"The controller at {url} has another version of isosweep. Upgrade the controller, its agents and this "
        "machine to the same version."
    )


def transport_error(error: httpx.HTTPError, url: str, trust: tls.Trust) -> SweepError:
    """Return the error to raise when a request got no complete response."""
    if isinstance(error, httpx.ReadError | httpx.RemoteProtocolError):  # The server hung up, or spoke no HTTP.
        refusal = tls.explain_plain_failure(url, trust)
    else:
        refusal = tls.explain_handshake_failure(error, url, trust)
    if refusal is not None:
        return refusal
    if isinstance(error, httpx.ProxyError):
        return Unreachable(f"The proxy did not connect to {url} ({error}). To go around it, add the host to NO_PROXY.")
    return Unreachable(f"Cannot reach the controller at {url} ({type(error).__name__}).")


def proxy_error(response: httpx.Response, url: str) -> Unreachable:
    """Return the error to raise for a response that the controller did not write."""
    status = response.status_code
    if status == 413:
        return RequestTooLarge(
            f"A proxy in front of {url} limits the size of a request's body (status 413). Raise its limit, which in "
            "nginx is client_max_body_size."
        )
    if status >= 500 or status in (408, 425, 429):
        return Unreachable(f"The controller at {url}, or a proxy in front of it, answered with error {status}.")
    return WrongServer(
        f"{url} did not answer as a sweep controller does (status {status}). Check the URL and any proxy."
    )


def controller_error(response: httpx.Response, url: str) -> Exception:
    """Return the error to raise for a request that the controller refused, or failed to carry out."""
    answer = error_answer(response)
    if answer is None:
        status = response.status_code
        return Unreachable(f"The controller at {url} answered with error {status}. Its own output says why.")
    if answer.code == "wrong_version":
        return wrong_version(url)
    if answer.code == "no_such_route":
        return InputError(f"{url} is not a sweep controller of this version (status 404). Check the URL.")
    if answer.code == "token_refused":
        return InputError(f"The controller at {url} refused the token. {answer.detail} Check SWEEP_TOKEN.")
    return _ERROR_BY_CODE[answer.code](answer.detail)
