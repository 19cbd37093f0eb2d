"""Keeping tokens, passwords and keys out of text that is shown, stored or sent."""

import netrc
import os
import re
from contextlib import suppress
from pathlib import Path

from isosweep.home import TOKENS, Home

_VARIABLES = (*TOKENS, "WANDB_API_KEY", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/@]{1,200}(?=@)")
_SHORTEST = 6
"""Hiding anything shorter would garble ordinary words."""


def redacted(text: str) -> str:
    for secret in _known():
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1***", text)


def _known() -> list[str]:
    found = [os.environ.get(name, "") for name in _VARIABLES]
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser())
        found += [entry[2] for entry in logins.hosts.values()]
    with suppress(OSError):
        found += [path.read_text() for path in Home.load().home.glob("*.token")]
    return [secret.strip() for secret in found if secret and len(secret.strip()) >= _SHORTEST]
