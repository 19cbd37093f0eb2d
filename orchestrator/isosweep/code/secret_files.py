"""Recognises the files of a project that look like secrets, by their names or their contents."""

import re
from fnmatch import fnmatch
from pathlib import Path, PurePath

_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".secrets", ".ssh", "secrets"}
_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".git-credentials", "[._]netrc", ".npmrc", ".pgpass", ".pypirc", ".s3cfg"),
    *("*.jks", "*.key", "*.p12", "*.pem", "*.pfx", "*.ppk", "*.secret", "*.token", "id_[dr]sa*", "id_ecdsa*"),
    *("id_ed25519*", "kaggle.json", "*service[-_]account*.json", "client_secret*.json"),
)
_STEMS = re.compile(r"\.?(.*[-_])?(api[-_]?keys?|credentials|passwords?|secrets?|token|wandb[-_]key)")
_SETTINGS_SUFFIXES = ("", ".cfg", ".ini", ".json", ".toml", ".txt", ".yaml", ".yml")
"""The suffixes with which a name in `_STEMS` counts as a secret's. Source code is judged by its contents."""
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template")
_CONTENTS = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[\w+/]{20}"
    rb"|\b(AKIA[A-Z0-9]{16}|hf_[A-Za-z0-9]{34}|gh[pos]_[A-Za-z0-9]{36}|github_pat_\w{60,}|wandb_v1_\w{40,})\b"
    rb"|\bsk-(proj|ant)-[\w-]{40}"
    rb"""|(?i:api_?key|wandb_key|secret(_access)?_key|login\(\s*key)["'\]\s]{0,4}[=:]\s{0,4}["']?"""
    rb"(?=[a-zA-Z/+]{0,40}\d)[a-zA-Z0-9/+]{32}"
)
_MAX_BYTES_SEARCHED = 2**20


def why_secret(name: str, file: Path) -> str | None:
    """Return why the file looks like a secret, or None. `name` is its path in the project."""
    if _has_secret_name(PurePath(name.lower())):
        return "its name looks like a secret's"
    with file.open("rb") as stream:
        start = stream.read(_MAX_BYTES_SEARCHED)
    if match := _CONTENTS.search(start):
        line = start.count(b"\n", 0, match.start()) + 1
        return f"its line {line} looks like a secret key"
    return None


def _has_secret_name(path: PurePath) -> bool:
    if path.suffix in (*_TEMPLATE_SUFFIXES, ".py"):
        return False
    if _FOLDERS.intersection(path.parts[:-1]) or any(fnmatch(path.name, pattern) for pattern in _NAMES):
        return True
    return path.suffix in _SETTINGS_SUFFIXES and _STEMS.fullmatch(path.stem) is not None
