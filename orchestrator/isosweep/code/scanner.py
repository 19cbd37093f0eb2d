"""Finds what looks like a key, with MongoDB's Kingfisher. Its scans use no network, and we validate nothing."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The library is loaded only for a sweep that ships something.
    from kingfisher_sdk import Finding, Scanner

from isosweep.code.full_assignments import with_block_names, with_constants_in_place
from isosweep.known_secrets import is_made_of_words

IGNORE_COMMENT = "kingfisher:ignore"
"""The comment with which a user says that a line holds no secret."""

_OUR_RULES = Path(__file__).with_name("scanner_rules.yml")
_DIGEST = re.compile(r"[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}")
_NAMES_A_KEY = re.compile(rb"(?i)(auth|bearer|key|passw|secret|token(?!iz))(?!.*(commit|hash|md5|rev|sha))")
_WORD = re.compile(r"[A-Za-z_-]{1,12}|[A-Z_]+")
_NAMES_A_CACHE_KEY = re.compile(rb"(?i)(cache|commit|git|hash)[_.-]?key\W*$")
_RECORD_ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NAME_OF_A_SECRET = re.compile(rb"(?i:(?:access|api|auth|secret)[_-]?token|bearer|key|passw|secret|token)|_TOKEN=")
_SETTINGS_SUFFIXES = {".cfg", ".cnf", ".conf", ".ini", ".properties", ".yaml", ".yml"}
_NOT_ASCII = bytes([0, *range(128, 256)])
_CONTEXT_BYTES = 80


@dataclass(frozen=True)
class LikelyKey:
    """Says where the scanner has found something, and of what kind it is."""

    kind: str
    """Words for the user, such as "a W&B key"."""
    line: int
    value: str = field(repr=False)


def scan(file_name: str, content: bytes) -> list[LikelyKey]:
    """Return the likely keys in a file's content. Some rules apply only to certain names of files."""
    keys = [LikelyKey(_kind_of(key), key.location["line"], key.secret) for key in _find(file_name, content)]
    text = content.translate(None, delete=_NOT_ASCII)  # Names and keys then read the same in UTF-8 and UTF-16.
    rewritten = with_constants_in_place(with_block_names(text), IGNORE_COMMENT.encode())
    if rewritten == text:
        return keys
    our_keys = (key for key in _find(file_name, rewritten) if key.rule_id.startswith("isosweep."))
    return keys + [LikelyKey(_kind_of(key), _first_line_with(key.secret, text), key.secret) for key in our_keys]


def _find(file_name: str, content: bytes) -> list["Finding"]:
    from kingfisher_sdk import ScanInput

    findings = _scanner().scan_input(ScanInput(file_name, content))
    return [finding for finding in findings if finding.visible and not _is_harmless(finding, file_name, content)]


def _first_line_with(value: str, text: bytes) -> int:
    return text.partition(value.encode())[0].count(b"\n") + 1


@cache
def _scanner() -> "Scanner":
    """Load the rules. Compiling them takes seconds, so Kingfisher keeps the result in the user's cache folder."""
    from kingfisher_sdk import DetectionPolicy, Rules, Scanner

    return Scanner(Rules([_OUR_RULES], confidence="low"), policy=DetectionPolicy())


def _kind_of(finding: "Finding") -> str:
    catalog, _, rule = finding.rule_id.partition(".")
    if catalog == "isosweep":
        return finding.rule_name
    return "a URL with a password" if rule == "generic-credential-uri" else f"a key of the kind {rule}"


def _is_harmless(finding: "Finding", file_name: str, content: bytes) -> bool:
    """Return whether the finding is a word, as in `user:password@host`, a name in code, a hash or a record's id."""
    value = finding.secret
    if _WORD.fullmatch(value):
        return True
    if finding.rule_id == "isosweep.unquoted-password":  # In source code, a value without quotes is a variable.
        return _SETTINGS_SUFFIXES.isdisjoint(Path(file_name.lower()).suffixes)
    start = content.find(value.encode(), finding.location["start_offset"])
    if start < 0:  # The scanner has decoded it, from Base64 or UTF-16.
        return False
    before = content[max(0, start - _CONTEXT_BYTES) : start]
    if finding.rule_id == "isosweep.named-key":
        is_variable = file_name.endswith(".py") and not before.endswith((b'"', b"'")) and is_made_of_words(value)
        return is_variable or _is_token_of_data(value, before) or bool(_NAMES_A_CACHE_KEY.search(before))
    return not finding.rule_id.startswith("isosweep.") and _is_hash(value, before)


def _is_token_of_data(value: str, before: bytes) -> bool:
    """Return whether this is only called a token, and is a piece of text or a record's UUID, as nuScenes has them."""
    names = _NAME_OF_A_SECRET.findall(before)
    is_plain_token = bool(names) and names[-1].lower() == b"token"
    return is_plain_token and (is_made_of_words(value) or _RECORD_ID.fullmatch(value) is not None)


def _is_hash(value: str, before: bytes) -> bool:
    """Return whether this is a digest that its line does not call a key.

    The catalog takes any digest for a key if a provider is named before it, as in `WANDB_GIT_COMMIT=...`.
    """
    line = before.rpartition(b"\n")[2]
    return bool(_DIGEST.fullmatch(value) and (_NAMES_A_CACHE_KEY.search(line) or not _NAMES_A_KEY.search(line)))
