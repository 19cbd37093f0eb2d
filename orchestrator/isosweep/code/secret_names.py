"""Recognises the files that usually hold secrets by their names."""

import re
from fnmatch import fnmatch
from pathlib import PurePath

_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".secrets", ".ssh", "secrets"}
_DOTENV_NAMES = (".env", ".env[-._]*", "*.env", ".envrc")
_NAMES = (
    *(*_DOTENV_NAMES, ".git-credentials", "[._]netrc", ".npmrc", ".pgpass", ".pypirc", ".s3cfg"),
    *("*.jks", "*.key", "*.p12", "*.pem", "*.pfx", "*.ppk", "*.secret", "*.token", "id_[dr]sa*", "id_ecdsa*"),
    *("id_ed25519*", "kaggle.json", "*service[-_]account*.json", "client_secret*.json"),
)
_STEMS = re.compile(r"\.?(.*[-_])?(api[-_]?keys?|credentials|passwords?|secrets?|token|wandb[-_]key)")
_SETTINGS_SUFFIXES = ("", ".cfg", ".ini", ".json", ".toml", ".txt", ".yaml", ".yml")
"""The suffixes with which a name in `_STEMS` counts as a secret's. Source code is judged by its contents."""
_HARMLESS_SUFFIXES = (".example", ".sample", ".template", ".py")
_BACKUP_MARKS = re.compile(r"^#|(#|~|\.~\d+~|[._](backup|bak|old|orig|save|tmp)(\.?\d+)?| copy( \d+)?| \(\d+\))+$")
_VIM_SWAP_FILE = re.compile(r"\.(.+)\.sw[m-p]")


def has_secret_name(name: str) -> bool:
    """Return whether a path is named like a file of secrets, or like an editor's backup of one."""
    path = PurePath(name.lower())
    originals = [_BACKUP_MARKS.sub("", path.name)]
    if swap := _VIM_SWAP_FILE.fullmatch(path.name):
        originals = [swap[1], f".{swap[1]}"]  # Vim adds no second dot to a hidden file's name.
    return any(_is_secret_file(path.parent / original) for original in originals)


def is_dotenv(name: str) -> bool:
    """Return whether a file's name is that of a file of environment variables, and not of a template for one."""
    return not name.endswith(_HARMLESS_SUFFIXES) and any(fnmatch(name, pattern) for pattern in _DOTENV_NAMES)


def _is_secret_file(path: PurePath) -> bool:
    if path.suffix in _HARMLESS_SUFFIXES:
        return False
    if _FOLDERS.intersection(path.parts[:-1]) or any(fnmatch(path.name, pattern) for pattern in _NAMES):
        return True
    return path.suffix in _SETTINGS_SUFFIXES and _STEMS.fullmatch(path.stem) is not None
