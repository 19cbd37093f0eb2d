"""Makes HTTP clients that talk only to a server with the right certificate, and explains why one was refused."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from isosweep.errors import InputError
from isosweep.protocol.pinning import CERTIFICATE_SUBJECT, pin_of

_HANDSHAKE_SECONDS = 5
_PLAIN_ANSWER_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
"""The codes with which the versions of OpenSSL end a handshake that is answered in plain text."""


class TlsError(InputError):
    """The server could not be verified, or only one side speaks TLS."""


class Trust(NamedTuple):
    """Says how to reach and verify a controller. With no pin and no file, the system's authorities verify it."""

    is_local: bool
    """Whether to ignore the environment's proxies, which could not reach this machine's loopback address."""
    pin: str | None = None
    """The pin of the only certificate to accept, under any host name."""
    own_certificate: Path | None = None
    """The `--tls-cert` of this state folder's controller, to accept under any host name."""
    authority: Path | None = None
    """The file in SWEEP_CA."""


def make_http_client(url: str, trust: Trust) -> httpx.Client:
    """Return a client for which OpenSSL verifies the server on every connection, before anything is sent.

    For a pin, the certificate is fetched from `url` first. That may raise `httpx.HTTPError`, or `TlsError`.
    """
    if trust.pin is None:
        context = _context_from_file(trust)
    else:
        certificate = _fetch_certificate(httpx.URL(url), trust.is_local)
        if certificate is None or pin_of(certificate) != trust.pin:
            raise _other_certificate(url)
        context = ssl.create_default_context(cadata=certificate)
        context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return httpx.Client(trust_env=not trust.is_local, verify=context, limits=httpx.Limits(keepalive_expiry=20))


def explain_handshake_failure(error: httpx.HTTPError, url: str, trust: Trust) -> TlsError | None:
    """Return why the server was refused, or None if the request failed for a reason other than TLS."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        if trust.pin is not None:
            return _other_certificate(url)
        return TlsError(
            f"The certificate of {url} is not trusted ({cause.verify_message}). If the controller made it, use the "
            "whole URL that the controller prints, which ends in /sha256=... Otherwise set SWEEP_CA to a copy of the "
            "certificate, or of its authority's, and use a host name that it lists."
        )
    if isinstance(error, httpx.ConnectError) and getattr(cause, "reason", None) in _PLAIN_ANSWER_REASONS:
        return TlsError(
            f"{url} does not speak TLS, so it was sent nothing. Check the address. A controller that was started "
            "with --no-tls, or with no --host, has the http:// URL that it prints."
        )
    return None


def explain_plain_failure(url: str, trust: Trust) -> TlsError | None:
    """Return an error if an http:// URL got no proper answer because its port speaks TLS, and otherwise None."""
    plain_url = httpx.URL(url)
    if plain_url.scheme != "http":
        return None
    try:
        _fetch_certificate(plain_url.copy_with(scheme="https", port=plain_url.port or 80), trust.is_local)
    except httpx.HTTPError:
        return None
    return TlsError(
        f"The controller at {url} speaks TLS. Use the https:// URL that it prints as it starts, with the /sha256=... "
        "at its end if it has one."
    )


def _other_certificate(url: str) -> TlsError:
    return TlsError(
        f"The certificate of {url} is not the one that the URL pins, so the connection was refused. Either another "
        "program answers at that address, or the controller has a new key. Check the address, and use the URL that "
        "the controller printed when it last started."
    )


def _context_from_file(trust: Trust) -> ssl.SSLContext:
    """Return a context that trusts the certificates in a file, or the system's authorities if none is named."""
    file = trust.own_certificate or trust.authority
    try:
        context = ssl.create_default_context(cafile=file)
        if trust.own_certificate or (file and _was_made_by_a_controller(file.read_bytes())):
            context.check_hostname = False
    except OSError as error:
        raise TlsError(f"Cannot read the certificate {file}: {error.strerror}. Check SWEEP_CA.") from None
    return context


def _was_made_by_a_controller(pem: bytes) -> bool:
    """Return whether a file holds only certificates that controllers made. Those do not list their machines' names."""
    from cryptography import x509  # It is slow to import, and only this needs it.

    with suppress(ValueError, x509.InvalidVersion):
        certificates = x509.load_pem_x509_certificates(pem)
        return all(certificate.subject.rfc4514_string() == CERTIFICATE_SUBJECT for certificate in certificates)
    return False


class _HandshakeDone(Exception):
    """Ends a connection right after its handshake, and carries the certificate that the server showed."""

    def __init__(self, certificate: bytes | None) -> None:
        self.certificate = certificate


class _HandshakeOnlySocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        with self:
            super().do_handshake(block)
            raise _HandshakeDone(self.getpeercert(binary_form=True))


class _HandshakeOnlyObject(ssl.SSLObject):
    """Takes the place of `_HandshakeOnlySocket` inside the tunnel of a proxy that itself speaks TLS."""

    def do_handshake(self) -> None:
        super().do_handshake()
        raise _HandshakeDone(self.getpeercert(binary_form=True))


def _fetch_certificate(url: httpx.URL, is_local: bool) -> bytes | None:
    """Return the server's certificate in DER form, unverified. The server gets a handshake, and no request.

    httpx makes the connection, so that it goes through the same proxy as the requests will.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.sslsocket_class = _HandshakeOnlySocket
    context.sslobject_class = _HandshakeOnlyObject
    try:
        httpx.head(url, verify=context, trust_env=not is_local, timeout=_HANDSHAKE_SECONDS)
    except _HandshakeDone as done:
        return done.certificate
    return None
