"""Makes the interface of a script that reads its settings from a config file which an argument names."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from isosweep.code.init.inputs.config_values import (
    SUFFIXES,
    Config,
    merge,
    nearby_configs,
    plain_values,
    read_config,
    without_interpolations,
)
from isosweep.code.init.inputs.flags import CommandLine, leaves_values_to_config
from isosweep.code.init.inputs.options import Option, parse_value
from isosweep.code.init.roles import find_roles
from isosweep.code.init.settings import GIVEN, Interface, Setting
from isosweep.code.init.source.constants import texts_of
from isosweep.code.init.source.names import full_name, library_calls
from isosweep.code.init.source.project import Project, short_path
from isosweep.errors import InputError

_CONFIG_NAME = re.compile(r"conf|cfg|params|hyp|yaml|yml|toml|settings|recipe|^opts?$", re.IGNORECASE)
_MAIN_CONFIG_NAME = re.compile(r"(config|conf|cfg)(_?(file|path))?")


def config_interfaces(project: Project, line: CommandLine) -> Iterator[Interface]:
    """Yield an interface for each config file that the arguments name, or else an option's default does."""
    names_by_place = {given.place: name for name, given in line.given.items()}
    for place, word in enumerate(line.arguments):
        path = word.partition("=")[2] if word.startswith("-") else word
        if _is_config(path, names_by_place.get(place, "config")) and "=" not in path:
            item = word.removesuffix(path) + config_macro(path)
            yield _interface(project, line, path, [*line.arguments[:place], item, *line.arguments[place + 1 :]])

    for option in line.options:
        if option.origin == GIVEN or option.value_count == 0:
            continue
        if isinstance(option.default, str) and _is_config(option.default, option.name):
            if os.path.isfile(option.default):  # noqa: PTH113, which is false for any unusable path
                yield _with_option(project, line, option, short_path(Path(option.default)))
        elif (option.is_required and _CONFIG_NAME.search(option.name)) or _is_needed(project, line, option):
            yield from _with_nearby_file(project, line, option)
    if not line.options and not line.arguments and reads_argv(project) and _parses_config(project):
        yield from _with_nearby_file(project, line, Option("config", (), None, ""))


def unread_config_doubts(line: CommandLine) -> list[str]:
    """Return a sentence for each option that seems to name a config file, for when none could be read."""
    return [
        f"{option.flag if option.flags else option.name} seems to name a config file. To sweep what is in one, run "
        f"`sweep init` again where you train, with `-- {option.flag + ' ' if option.flags else ''}FILE`."
        for option in line.options
        if option.value_count != 0 and _CONFIG_NAME.search(option.name) and option.origin != GIVEN
    ]


def dotted_overrides_interface(project: Project, arguments: list[str]) -> Interface | None:
    """Return the interface of a script that merges `name=value` arguments into its config with OmegaConf."""
    if not library_calls(project, "omegaconf", "from_cli"):
        return None
    config: Config = {}
    overrides = [word.partition("=") for word in arguments]
    named = [Path(value) for name, _, value in overrides if _is_config(value, name)]
    for file in [*(file for file, _ in fixed_configs(project)), *named]:
        merge(config, read_config(file).values())
    merge(config, [Setting(name, parse_value(value), GIVEN) for name, equals, value in overrides if equals])
    settings = without_interpolations(config)
    command = [*arguments, "${args_no_hyphens}"]
    return Interface("name=value arguments, through OmegaConf", settings, command, "", config=plain_values(config))


def fixed_configs(project: Project) -> list[tuple[Path, str]]:
    """Return each config file that the source opens by a constant path, with the place where it does so."""
    found: dict[Path, str] = {}
    for call in project.calls("open", "load", "read_text", "read_bytes", "Path", "load_config", "read_config"):
        owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        paths = [text for node in (*call.args[:1], *owner) for text in texts_of(project, node)]
        for path in paths:
            if _is_config(path, Path(path).name) and os.path.isfile(path):  # noqa: PTH113
                found.setdefault(Path(short_path(Path(path))), project.place_of(call))
    return list(found.items())


def reads_argv(project: Project) -> bool:
    """Return whether the project looks at `sys.argv` itself."""
    nodes = [*project.nodes(ast.Attribute), *project.nodes(ast.Name)]
    return any(full_name(project, node) == "sys.argv" for node in nodes)


def config_macro(path: str) -> str:
    """Return the macro for a trial's copy of a config file. Raises `InputError` if the path cannot stand in one."""
    if "{" in path or "}" in path:
        raise InputError(f"A sweep cannot name the config file {path}, since its path has a brace. Rename it.")
    return f"${{config:{path}}}"


def _is_config(path: str, option_name: str) -> bool:
    """Return whether a path is that of a config file. JSON also holds data, so its option's name must say so."""
    return path.endswith(SUFFIXES) and (not path.endswith(".json") or bool(_CONFIG_NAME.search(option_name)))


def _is_needed(project: Project, line: CommandLine, option: Option) -> bool:
    """Return whether an optional config is one without which the script has no rate or batch."""
    is_another_named = any(word.endswith(SUFFIXES) for word in line.arguments)
    is_main = option.is_unset and bool(_MAIN_CONFIG_NAME.fullmatch(option.name))
    return is_main and not is_another_named and leaves_values_to_config(project, line)


def _parses_config(project: Project) -> bool:
    modules = {name.partition(".")[0] for source in project.modules.values() for name in source.imports.values()}
    return not modules.isdisjoint({"yaml", "ruamel", "json", "toml", "tomllib", "tomli", "omegaconf"})


def _with_nearby_file(project: Project, line: CommandLine, option: Option) -> Iterator[Interface]:
    """Yield the interface for the only nearby config file that has a rate or a batch, if there is just one."""
    files = [file for file, config in nearby_configs(project) if any(find_roles(project, [*config.values()]).score)]
    if len(files) == 1:
        interface = _with_option(project, line, option, str(files[0]))
        interface.notes.append(f"You named no config file, and {files[0]} is the only one here with a rate or a batch.")
        yield interface


def _with_option(project: Project, line: CommandLine, option: Option, path: str) -> Interface:
    item = f"{option.flag}={config_macro(path)}" if option.flags else config_macro(path)
    others = [other for other in line.options if other is not option]
    return _interface(project, replace(line, options=others), path, [*line.arguments, item])


def _interface(project: Project, line: CommandLine, path: str, arguments: list[str]) -> Interface:
    config = read_config(Path(path))
    if line.takes_file_alone:
        return Interface(f"the config file {path}", [*config.values()], arguments, None, config=plain_values(config))

    flags = line.flags
    folders = [folder.name for folder in find_roles(project, [flag.as_setting() for flag in flags.values()]).folders]
    folder_items = [f"{flags[name].flag}=${{trial_dir}}" for name in folders]
    required = {name: example for name, example in line.required.items() if name not in folders}
    return Interface(
        f"the config file {path}",
        without_interpolations(config),
        [*arguments, *folder_items],
        prefix=None,
        required=required,
        notes=[*line.notes],
        config=plain_values(config),
    )
