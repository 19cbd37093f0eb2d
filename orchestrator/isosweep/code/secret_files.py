"""Searches a project's file for secrets, also inside a notebook's cells and an archive's members."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from kingfisher_sdk import ScanInput, expand_archives

from isosweep.code.scanner import IGNORE_COMMENT, scan
from isosweep.code.secret_names import has_secret_name
from isosweep.code.secret_values import SecretValues
from isosweep.code.state_files import is_our_database
from isosweep.protocol.records import MAX_CODE_BYTES

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def why_secret(name: str, content: bytes, secrets: SecretValues) -> str | None:
    """Return why a file with this content must not be shipped, or None. The reason never quotes a secret."""
    file_name = PurePath(name).name
    if reason := _search_file(file_name, content, secrets):
        return reason
    for member, member_content in _archive_members(file_name, content):
        is_private = has_secret_name(member) or is_our_database(member_content)
        if is_private or _search_file(PurePath(member).name, member_content, secrets):
            return f"it is an archive, and its {secrets.masked(member)!a} seems to hold a secret"
    return None


def _search_file(file_name: str, content: bytes, secrets: SecretValues) -> str | None:
    parts = _notebook_parts(content) if ".ipynb" in file_name.lower() else {}
    for place, text in parts.items():
        if secret := secrets.find_in_text(text):
            return f"its {place} holds {secret.name}"
    if found := secrets.find(content):
        secret, line = found
        return f"its line {line} holds {secret.name}"

    advice = f"If it is no secret, add the comment `{IGNORE_COMMENT}` to that line"
    for place, text in parts.items():
        for key in scan("cell.py", text.encode(errors="replace")):
            return f"line {key.line} of its {place} seems to hold {key.kind}. {advice}"
    for key in () if parts else scan(file_name, content):
        return f"its line {key.line} seems to hold {key.kind}. {advice}"
    return None


def _notebook_parts(content: bytes) -> dict[str, str]:
    """Return the decoded text of each cell, of its output and of the rest. Returns nothing if this is no notebook."""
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
        return "\n".join(f"{key}: {_text_of(item)}" for key, item in value.items() if not key.startswith("image/"))
    if not isinstance(value, list):
        return _COLOUR_CODE.sub("", str(value))
    is_lines = all(isinstance(item, str) for item in value)
    return _text_of("".join(value)) if is_lines else "\n".join(map(_text_of, value))


def _archive_members(file_name: str, content: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the files in a zip, tar or compressed file. One that is damaged, or too large to unpack, yields none."""
    with suppress(RuntimeError):
        for member in expand_archives([ScanInput(file_name, content)], depth=2, max_bytes=MAX_CODE_BYTES):
            if member.path != file_name and member.data is not None:
                yield member.path.rpartition("!")[2], member.data
