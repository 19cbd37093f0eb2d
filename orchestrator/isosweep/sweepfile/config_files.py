"""Reads a project's YAML, JSON or TOML config, and merges a trial's parameters into it by their dotted names.

A YAML file is changed as a tree of nodes, and no value in it is built. So its tags, anchors and interpolations stay as
they are, and mean to the script's own parser what they did.
"""

import json
import tomllib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from isosweep.errors import InputError
from isosweep.sweepfile.json_text import as_json
from isosweep.sweepfile.yaml_config import YamlConfig, split_name
from isosweep.sweepfile.yaml_reader import explain_syntax_error, refuse_no_break_spaces

MAX_BYTES = 4 * 2**20
SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MAX_SETTINGS = 200_000


class _PlainConfig:
    """Holds the values of a JSON or a TOML file."""

    def __init__(self, values: Any, is_toml: bool) -> None:
        self.values = values
        self._is_toml = is_toml

    def set(self, name: str, value: Any) -> None:
        holder, rest = self.values, name
        while True:
            key: Any
            key, rest = split_name(rest, holder if isinstance(holder, dict) else map(str, range(len(holder))))
            if isinstance(holder, list):
                if not key.isdecimal() or int(key) >= len(holder):
                    raise LookupError(f"a list there has no item {key}")
                key = int(key)
            if not rest:
                break
            if isinstance(holder, dict) and holder.get(key) is None:
                holder[key] = {}
            holder = holder[key]
            if not isinstance(holder, dict | list):
                raise LookupError(f"{key} is a single value there, and no section")
        holder[key] = value
        if value is None and self._is_toml:  # TOML has no null, and leaves the key out instead.
            del holder[key]

    def text(self) -> str:
        return tomli_w.dumps(self.values) if self._is_toml else as_json(self.values, indent=2) + "\n"


def read_settings(path: Path) -> dict[str, Any]:
    """Return the file's single values by dotted name, and a list's items by index. Raises `InputError` if it is bad."""
    settings = {}
    with _explaining_errors(path):
        for count, (name, value) in enumerate(_leaves(_read(path).values, prefix="")):
            if count == _MAX_SETTINGS:
                raise InputError(f"{path}: with its aliases expanded, a config may hold {_MAX_SETTINGS:,} values.")
            settings[name] = value
    return settings


def has_setting(settings: Collection[str], name: str) -> bool:
    """Return whether a file with these settings has a value, a list or a section of that name."""
    return name in settings or any(other.startswith(f"{name}.") for other in settings)


def assign_to_files(paths: Sequence[Path], names: Collection[str]) -> dict[Path, list[str]]:
    """Return the names to merge into each file: those that it has, and for the first also those that none has."""
    if len(paths) == 1:
        return {paths[0]: list(names)}
    settings = {path: read_settings(path) for path in paths}
    assigned: dict[Path, list[str]] = {path: [] for path in paths}
    for name in names:
        for path in [path for path in paths if has_setting(settings[path], name)] or paths[:1]:
            assigned[path].append(name)
    return assigned


def merged_text(path: Path, params: Mapping[str, Any]) -> str:
    """Return the text of the file with those values set. Raises `InputError` if it is bad or cannot hold one."""
    with _explaining_errors(path):
        config = _read(path)
        for name in sorted(params):  # A section comes before its members.
            try:
                config.set(name, params[name])
            except LookupError as error:
                raise InputError(f"{path} has no place for the parameter {name}: {error}. Check its name.") from None
        try:
            return config.text()
        except TypeError:
            raise InputError(f"{path}: TOML cannot hold a null inside a list or a map. Use another value.") from None


def _read(path: Path) -> "YamlConfig | _PlainConfig":
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        endings = ", ".join(SUFFIXES)
        raise InputError(f"{path}: a config's name must end with one of {endings}. For another kind, use ${{args}}.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config may be at most {MAX_BYTES // 2**20} MiB. Is this the right file?")
    if suffix == ".toml":
        return _PlainConfig(tomllib.loads(content.decode("utf-8-sig")), is_toml=True)
    if suffix != ".json":
        return YamlConfig(content, str(path))
    values = json.loads(content)
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config must hold keys and values at its top. Is this the right file?")
    return _PlainConfig(values, is_toml=False)


def _leaves(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and (value or not prefix):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    kind = path.suffix[1:].upper().replace("YML", "YAML")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except OSError as error:
        raise InputError(f"Cannot read the config {path} in {Path.cwd()}: {error.strerror}. Check its path.") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path}: its values are nested too deeply, or hold themselves.") from None
    except MarkedYAMLError as error:
        refuse_no_break_spaces(error.problem_mark.buffer, str(path))
        raise InputError(explain_syntax_error(error, str(path))) from None
    except (YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path}: not valid {kind} ({reason}). Correct it, and save it as UTF-8.") from None
