"""Searches a project's file for secrets, also inside a notebook's cells and an archive's members."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from isosweep.code.scanner import IGNORE_COMMENT, scan
from isosweep.code.secret_names import has_secret_name
from isosweep.code.secret_values import SecretValues
from isosweep.code.state_files import is_our_database
from isosweep.protocol.records import MAX_CODE_BYTES

NOT_SECRET_ADVICE = "If it is no secret, list the file under `not_secret` in the sweep file"

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def why_secret(name: str, content: bytes, secrets: SecretValues, *, may_guess: bool = True) -> str | None:
    """Return why a file with this content must not be shipped, or None. The reason never quotes a secret.

    Without `may_guess`, only the launcher's own secrets and isosweep's databases count.
    """
    file_name = PurePath(name).name
    if reason := _find_known(file_name, content, secrets):
        return reason
    guess = _guess(file_name, content) if may_guess else None
    for member, member_content in _archive_members(file_name, content):
        member_name = PurePath(member).name
        place = f"it is an archive, and its {secrets.masked(member)!a}"
        if is_our_database(member_content) or _find_known(member_name, member_content, secrets):
            return f"{place} holds a secret"
        if may_guess and not guess and (has_secret_name(member) or _guess(member_name, member_content)):
            guess = f"{place} seems to hold a secret. {NOT_SECRET_ADVICE}"
    return guess


def _find_known(file_name: str, content: bytes, secrets: SecretValues) -> str | None:
    """Return where the file holds one of the launcher's secrets, or None."""
    for place, text in _notebook_parts(file_name, content).items():
        if secret := secrets.find_in_text(text):
            return f"its {place} holds {secret.name}"
    if found := secrets.find(content):
        secret, line = found
        return f"its line {line} holds {secret.name}"
    return None


def _guess(file_name: str, content: bytes) -> str | None:
    """Return where the scanner finds what looks like a key, or None."""
    parts = _notebook_parts(file_name, content)
    advice = f"{NOT_SECRET_ADVICE}, or add the comment `{IGNORE_COMMENT}` to that line"
    for place, text in parts.items():
        for key in scan("cell.py", text.encode(errors="replace")):
            return f"line {key.line} of its {place} seems to hold {key.kind}. {advice}"
    for key in () if parts else scan(file_name, content):
        return f"its line {key.line} seems to hold {key.kind}. {advice}"
    return None


def _notebook_parts(file_name: str, content: bytes) -> dict[str, str]:
    """Return the decoded text of each cell, of its output and of the rest. Returns nothing if this is no notebook."""
    if ".ipynb" not in file_name.lower():
        return {}
    parts = {}
    try:
        notebook = json.loads(content)
        for number, cell in enumerate(notebook.pop("cells"), start=1):
            parts[f"cell {number}"] = _text_of(cell.pop("source", ""))
            parts[f"cell {number}'s output"] = _text_of(cell)
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}
    return parts | {"metadata": _text_of(notebook)}


def _text_of(value: Any) -> str:
    """Return the text in a part of a notebook, without its images and its colours."""
    if isinstance(value, dict):
        texts = {key: _text_of(item) for key, item in value.items() if not key.startswith("image/")}
        return "\n".join(f"{key}:\n{text}" if "\n" in text else f"{key}: {text}" for key, text in texts.items())
    if not isinstance(value, list):
        return _COLOUR_CODE.sub("", str(value))
    is_lines = all(isinstance(item, str) for item in value)
    return _text_of("".join(value)) if is_lines else "\n".join(map(_text_of, value))


def _archive_members(file_name: str, content: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the files in a zip, tar or compressed file. One that is damaged, or too large to unpack, yields none."""
    from kingfisher_sdk import ScanInput, expand_archives

    with suppress(RuntimeError):
        for member in expand_archives([ScanInput(file_name, content)], depth=2, max_bytes=MAX_CODE_BYTES):
            if member.path != file_name and member.data is not None:
                yield member.path.rpartition("!")[2], member.data
