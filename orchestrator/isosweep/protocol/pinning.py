"""Writes and reads the pin at the end of a controller's URL, which says what certificate to expect there.

A pinned URL is `https://HOST:PORT/sha256=HEX`. The pin is no secret, and it is not sent to the controller. It looks
like a path, and not like a query or a fragment, so that no shell needs quotes around it.
"""

import hashlib
import re

from isosweep.errors import InputError

CERTIFICATE_SUBJECT = "CN=isosweep controller"
"""The subject of every certificate that a controller has made for itself."""

_PIN_PREFIX = "/sha256="


def pin_of(certificate: bytes) -> str:
    """Return the pin of a certificate that is given in DER form."""
    return hashlib.sha256(certificate).hexdigest()


def add_pin(url: str, pin: str | None) -> str:
    """Return the URL with the pin at its end, if there is a pin."""
    return url if pin is None else f"{url}{_PIN_PREFIX}{pin}"


def split_pin(url: str) -> tuple[str, str | None]:
    """Return a URL without its pin, and the pin if it has one. Raises `InputError` if the pin cannot be checked."""
    bare_url, separator, pin = url.partition(_PIN_PREFIX)
    if not separator:
        return url, None
    if not re.fullmatch(r"[0-9a-fA-F]{64}", pin):
        raise InputError(
            f"The pin at the end of {url} must have 64 hexadecimal digits. Copy the whole URL that the controller "
            "printed."
        )
    if not bare_url.lower().startswith("https://"):
        raise InputError(
            f"{url} pins a certificate, but http:// has none, and is not encrypted. Write https://, or for a "
            "controller that was started with --no-tls, leave out the pin."
        )
    return bare_url, pin.lower()
