"""Searches what agents would be sent for the values of the secrets that the launcher has."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dotenv import dotenv_values

from isosweep import host
from isosweep.code.secret_names import is_dotenv
from isosweep.errors import InputError
from isosweep.known_secrets import Secret, find_secrets, passwords_in_urls, secrets_in_variables
from isosweep.sweepfile.schema import Sweep

_MIN_PASSWORD_LENGTH = 4
_NAMED_PASSWORD = rb"(?i:pass(?:word|wd)?|pwd)[\"'\]\\ ]{0,4}[=: ][\"'\\ ]{0,4}%b(?![\w.(\[])"
_PASSWORD_IN_URL = rb"://[^\s/:@]{0,100}:%b@"


class SecretValues:
    """Holds the launcher's secrets, in each spelling that a file might have for them."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self._secrets = list(secrets)
        self._spellings: dict[bytes, Secret] = {}
        self._short_passwords: list[Secret] = []
        for secret in self._secrets:
            if secret.is_distinctive:
                self._spellings = dict.fromkeys(_spell(secret.value), secret) | self._spellings
            elif len(secret.value) >= _MIN_PASSWORD_LENGTH:
                self._short_passwords.append(secret)

    @classmethod
    def of_launcher(cls, state_dir: Path, database: str | None = None) -> "SecretValues":
        """Collect this process's secrets, those in the project's `.env` files, and the password in `--db`."""
        secrets = [*find_secrets(state_dir), *_in_dotenv_files(), *passwords_in_urls(database or "", "--db's password")]
        commit = host.git_commit()
        return cls(secret for secret in secrets if secret.value != commit)

    def find(self, content: bytes) -> tuple[Secret, int] | None:
        """Return a secret that the content holds and its line's number, or None.

        A password that is a short word or number counts only in a URL, or right after a word such as "password".
        """
        for secret, offset in self._search(content):
            return secret, content.count(b"\n", 0, offset) + 1
        return None

    def find_in_text(self, text: str) -> Secret | None:
        """Return a secret that the text holds, or None."""
        found = self.find(_to_bytes(text))
        return found[0] if found else None

    def masked(self, text: str) -> str:
        """Return the text with `***` in place of each secret."""
        for secret in self._secrets:
            if secret.is_distinctive:
                text = text.replace(secret.value, "***")
        return text

    def _search(self, content: bytes) -> Iterator[tuple[Secret, int]]:
        for spelling, secret in self._spellings.items():
            if (offset := content.find(spelling)) >= 0:
                yield secret, offset
        for secret in self._short_passwords:
            value = _to_bytes(secret.value)
            if value in content:
                for pattern in (_NAMED_PASSWORD, _PASSWORD_IN_URL):
                    yield from ((secret, match.start()) for match in re.finditer(pattern % re.escape(value), content))


def refuse_secrets_in_sweep(sweep: Sweep, secrets: SecretValues) -> None:
    """Raise `InputError` if the sweep's own settings hold a secret, since the agents' token can read them."""
    for key, text in _texts_by_key(sweep.model_dump(mode="json", by_alias=True)):
        if secret := secrets.find_in_text(f"{key}: {text}"):
            raise InputError(
                f"{secrets.masked(key)} holds {secret.name}, and anyone with the agents' token can read a sweep. Write "
                "${envvar:NAME} in its place, and set the variable NAME on each agent."
            )


def _texts_by_key(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each plain value in nested dicts and lists as text, with its key, such as `parameters.lr.value`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts_by_key(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_by_key(item, key)
    else:
        yield key, str(value)


def _in_dotenv_files() -> Iterator[Secret]:
    for file in sorted(Path().iterdir()):
        if is_dotenv(file.name) and file.is_file():
            with suppress(OSError):
                text = file.read_text(encoding="utf-8-sig", errors="replace")
                variables = dotenv_values(stream=io.StringIO(text), interpolate=False)
                values = {name: value for name, value in variables.items() if value}
                yield from secrets_in_variables(values, f" in {file.name}")


def _spell(value: str) -> list[bytes]:
    """Return the value as it is, as JSON and URLs escape it, and in the UTF-16 that Windows tools write."""
    plain = _to_bytes(value)
    wide = [value.encode(encoding, errors="replace") for encoding in ("utf-16-le", "utf-16-be")]
    return [plain, json.dumps(value)[1:-1].encode(), quote(plain, safe="").encode(), *wide]


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
