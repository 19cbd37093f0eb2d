"""Reads config files as values by dotted name, merges them, and follows their `${...}` interpolations."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from isosweep.code.init.settings import Setting
from isosweep.code.init.source.project import Project, short_path
from isosweep.errors import InputError
from isosweep.sweepfile.config_files import read_settings

SUFFIXES = (".yaml", ".yml", ".json", ".toml")

Config = dict[str, Setting]
"""The settings of one or more files, by name."""

_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)\s*\}")
_CONFIG_FOLDERS = (".", "conf", "confs", "config", "configs", "cfg")
_MAX_NEARBY_FILES = 100


def read_config(file: Path, prefix: str = "") -> Config:
    """Return a file's settings, with `prefix` before their names. A list of whole numbers stays one setting."""
    values: dict[str, Any] = {}
    for name, value in read_settings(file).items():
        parent, _, index = name.rpartition(".")
        items = values.get(parent, [])
        if type(value) is int and isinstance(items, list) and index == str(len(items)):
            values[parent] = [*items, value]
        else:
            values[name] = value
    settings = [Setting(join(prefix, name), value, short_path(file)) for name, value in values.items()]
    return {setting.name: setting for setting in settings}


def join(*parts: str) -> str:
    """Return a dotted name, without the parts that are empty."""
    return ".".join(filter(None, parts))


def merge(config: Config, later: Iterable[Setting]) -> None:
    """Add settings to a config. Each replaces whatever the config has at its name, or below it."""
    for setting in later:
        if setting.default != {}:
            remove(config, setting.name, keep=setting.name)
            config[setting.name] = setting


def remove(config: Config, name: str, keep: str | None = None) -> None:
    """Remove a setting, or a whole section."""
    for known in [known for known in config if f"{known}.".startswith(f"{name}.") and known != keep]:
        del config[known]


def is_interpolated(setting: Setting) -> bool:
    """Return whether a setting's value is made from others."""
    return isinstance(setting.default, str) and "${" in setting.default


def without_interpolations(config: Config) -> list[Setting]:
    """Return the settings that hold values of their own. Each has the names of those that repeat it as aliases."""
    sources = {name: setting for name, setting in config.items() if not is_interpolated(setting)}
    for name, setting in config.items():
        source = sources.get(_source_name(config, name)) if is_interpolated(setting) else None
        if source:
            sources[source.name] = replace(source, aliases=(*source.aliases, name, *setting.aliases))
    return list(sources.values())


def plain_values(config: Config) -> dict[str, Any]:
    """Return each setting's value, or the value of the setting that it repeats."""
    return {name: config.get(_source_name(config, name), setting).default for name, setting in config.items()}


def nearby_configs(project: Project) -> Iterator[tuple[Path, Config]]:
    """Yield the config files beside the script and in the working folder, and in their usual folders for configs."""
    folders = [
        Path(short_path(root / name)) for root in (Path(), project.script.file.parent) for name in _CONFIG_FOLDERS
    ]
    files = [file for folder in dict.fromkeys(folders) for file in sorted(folder.glob("*")) if file.suffix in SUFFIXES]
    for file in files[:_MAX_NEARBY_FILES]:
        try:
            config = read_config(file)
        except InputError:
            continue
        is_sweep_file = "method" in config and any(name.startswith("parameters.") for name in config)
        if not is_sweep_file:
            yield file, config


def _source_name(config: Config, name: str) -> str:
    """Follow values that are only `${other}`, and return the name at which that ends."""
    seen = set()
    while name in config and name not in seen and (match := _REFERENCE.fullmatch(str(config[name].default))):
        seen.add(name)
        target = match[1].lstrip(".")
        levels_up = len(match[1]) - len(target)
        name = join(*name.split(".")[:-levels_up], target) if levels_up else target
    return name
