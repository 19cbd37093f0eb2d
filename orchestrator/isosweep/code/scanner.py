"""Finds what looks like a key, with MongoDB's Kingfisher. Its scans use no network, and we validate nothing."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kingfisher_sdk import DetectionPolicy, Finding, Rules, ScanInput, Scanner

IGNORE_COMMENT = "kingfisher:ignore"
"""The comment with which a user says that a line holds no secret."""

_OUR_RULES = Path(__file__).with_name("scanner_rules.yml")
_DIGEST = re.compile(r"[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}")
_NAMES_A_KEY = re.compile(rb"(?i)(auth|bearer|key|passw|secret|token(?!iz))(?!.*(commit|hash|md5|rev|sha))")
_WORD = re.compile(r"[A-Za-z_-]{1,12}|[A-Z_]+")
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
    findings = _scanner().scan_input(ScanInput(file_name, content))
    keys = [finding for finding in findings if finding.visible and not _is_harmless(finding, content)]
    return [LikelyKey(_kind_of(key), key.location["line"], key.secret) for key in keys]


@cache
def _scanner() -> Scanner:
    """Load the rules. Compiling them takes seconds, so Kingfisher keeps the result in the user's cache folder."""
    return Scanner(Rules([_OUR_RULES], confidence="low"), policy=DetectionPolicy())


def _kind_of(finding: Finding) -> str:
    catalog, _, rule = finding.rule_id.partition(".")
    if catalog == "isosweep":
        return finding.rule_name
    return "a URL with a password" if rule == "generic-credential-uri" else f"a key of the kind {rule}"


def _is_harmless(finding: Finding, content: bytes) -> bool:
    """Return whether the finding is a word, as in `user:password@host`, or a commit hash or checksum.

    The catalog takes any digest for a key if a provider is named before it, as in `WANDB_GIT_COMMIT=...`.
    """
    if _WORD.fullmatch(finding.secret):
        return True
    if finding.rule_id.startswith("isosweep.") or not _DIGEST.fullmatch(finding.secret):
        return False
    start = content.find(finding.secret.encode(), finding.location["start_offset"])
    if start < 0:  # The scanner has decoded it, from Base64 or UTF-16.
        return False
    line_before = content[max(0, start - _CONTEXT_BYTES) : start].rpartition(b"\n")[2]
    return _NAMES_A_KEY.search(line_before) is None
