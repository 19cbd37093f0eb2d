"""Makes the interface of a script that runs LightningCLI."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from isosweep.code.frameworks import Framework
from isosweep.code.init.inputs.config_file import config_macro
from isosweep.code.init.inputs.config_values import (
    SUFFIXES,
    Config,
    is_interpolated,
    nearby_configs,
    plain_values,
    read_config,
    without_interpolations,
)
from isosweep.code.init.inputs.flags import values_after
from isosweep.code.init.inputs.lightning_cli_parser import apply_links, parser_defaults, short_name
from isosweep.code.init.inputs.options import is_flag, parse_value
from isosweep.code.init.roles import find_roles
from isosweep.code.init.settings import GIVEN, Interface, Setting
from isosweep.code.init.source.constants import value_of
from isosweep.code.init.source.names import class_names
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument
from isosweep.errors import InputError

_CONFIG_FLAGS = ("--config", "-c")
_OTHER_SUBCOMMANDS = ("validate", "test", "predict")
_CLASS_SECTIONS = ("model", "data", "optimizer")


def lightning_cli_interface(project: Project, arguments: list[str]) -> Interface | None:
    """Return the interface, or None if there is no LightningCLI. Raises `InputError` if the command does not train."""
    cli = _find_cli(project)
    if cli is None:
        return None
    interface = Interface("LightningCLI", [], [*arguments], framework=Framework.LIGHTNING)
    default_files = _default_files(value_of(project, argument(cli, "parser_kwargs")))
    if value_of(project, argument(cli, "run")) is not False:
        _add_subcommand(interface)
    if not default_files and not any(word.endswith(SUFFIXES) for word in arguments):
        _add_nearby_config(project, interface)

    given = [setting for file in default_files for setting in read_config(file).values()]
    given += _given_settings(interface.arguments)
    config = _merged([*parser_defaults(project, cli, _class_paths(given)), *given])
    apply_links(project, config)
    by_full_name = {setting.name: setting for setting in config.values()}
    interface.settings = without_interpolations(by_full_name)
    interface.config = plain_values(by_full_name)
    if argument(cli, "model_class", 0) is None and "model.class_path" not in config and "model" not in config:
        interface.required["model"] = "--model=CLASS"
    _pass_parameters(project, interface, default_files)
    return interface


def _find_cli(project: Project) -> ast.Call | None:
    if b"LightningCLI" not in project.text:
        return None
    return next((call for call in project.nodes(ast.Call) if "LightningCLI" in class_names(project, call.func)), None)


def _default_files(parser_arguments: Any) -> list[Path]:
    """Return the files under `default_config_files` that exist, which may be listed for the subcommand `fit`."""
    if not isinstance(parser_arguments, dict):
        return []
    names = parser_arguments.get("default_config_files")
    files = [Path(name) for name in names if isinstance(name, str)] if isinstance(names, list) else []
    return [file for file in files if file.is_file()] + _default_files(parser_arguments.get("fit"))


def _add_subcommand(interface: Interface) -> None:
    if interface.arguments[:1] and interface.arguments[0] in _OTHER_SUBCOMMANDS:
        raise InputError(f"LightningCLI's {interface.arguments[0]} does not train. Give the subcommand fit.")
    if "fit" not in interface.arguments:
        interface.arguments.insert(0, "fit")


def _add_nearby_config(project: Project, interface: Interface) -> None:
    """Add the project's config file to the arguments if it has just one, and else say which there are."""
    files = [
        str(file)
        for file, config in nearby_configs(project)
        if any(name.startswith(("model.", "trainer.")) for name in config)
    ]
    if len(files) == 1:
        place = interface.arguments.index("fit") + 1 if "fit" in interface.arguments else 0
        interface.arguments.insert(place, f"--config={files[0]}")
        interface.notes.append(f"You named no config file, and {files[0]} is the only one here for LightningCLI.")
    elif files:
        interface.doubts.append(
            f"No config file is used, and there are {len(files)} here. To use one, run `sweep init` again with, "
            f"for example, `-- --config {files[0]}`."
        )


def _given_settings(arguments: list[str]) -> Iterator[Setting]:
    """Yield the settings of the arguments and of the files that they name, in the order in which they apply."""
    for word, following in pairwise([*arguments, "--end"]):
        flag, equals, attached = word.partition("=")
        if not is_flag(word) or (not equals and is_flag(following)):
            continue
        name, text = flag.lstrip("-"), attached if equals else following
        if flag in _CONFIG_FLAGS:
            for setting in read_config(Path(text)).values():
                yield replace(setting, name=setting.name.removeprefix("fit."))
        elif text.endswith(SUFFIXES) and name in (*_CLASS_SECTIONS, "trainer"):
            yield from read_config(Path(text), prefix=name).values()
        else:
            yield Setting(name, parse_value(text), GIVEN)


def _class_paths(settings: list[Setting]) -> dict[str, str]:
    """Return the class of each section that names one, as `class_path` does or as the short `--model=Class` does."""
    paths = {}
    for setting in settings:
        section, _, key = setting.name.rpartition(".")
        if isinstance(setting.default, str) and (key == "class_path" or key in _CLASS_SECTIONS):
            paths[section if key == "class_path" else setting.name] = setting.default
    return paths


def _merged(settings: list[Setting]) -> Config:
    """Return the last of each setting by its short name. It keeps the longest spelling, which interpolations use."""
    config: Config = {}
    for setting in settings:
        earlier = config.get(short_name(setting.name), setting)
        config[short_name(setting.name)] = replace(setting, name=max(setting.name, earlier.name, key=len))
    return config


def _pass_parameters(project: Project, interface: Interface, default_files: list[Path]) -> None:
    """Add the parameters to the command as flags, and also write them into each config file that refers to one.

    LightningCLI resolves a file's interpolations as it reads that file, so a later flag would not reach them.
    """
    names = [setting.name for setting in find_roles(project, interface.settings).chosen]
    arguments = interface.arguments
    for given in values_after(_CONFIG_FLAGS, arguments):
        macro = config_macro(given.text)
        if _refers_to(Path(given.text), names):
            arguments[given.place] = arguments[given.place].removesuffix(given.text) + macro
        elif _interpolations(Path(given.text)):
            interface.notes.append(f"To sweep a value that {given.text} interpolates, write {macro} in `command`.")
    place = arguments.index("fit") + 1 if "fit" in arguments else 0
    referring = [file for file in default_files if _refers_to(file, names)]
    arguments[place:place] = [f"--config={config_macro(str(file))}" for file in referring]
    arguments.append("${args}")


def _refers_to(file: Path, names: list[str]) -> bool:
    """Return whether an interpolation in the file may use one of those settings. It may name it relatively."""
    last_parts = re.findall(r"([\w-]+)\s*\}", " ".join(_interpolations(file)))
    return any(name.rpartition(".")[2] in last_parts for name in names)


def _interpolations(file: Path) -> list[str]:
    return [setting.default for setting in read_config(file).values() if is_interpolated(setting)]
