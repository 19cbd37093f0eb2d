"""Makes the interface of a script whose main function has `@hydra.main`."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from isosweep.code.frameworks import Framework
from isosweep.code.init.inputs.class_defaults import find_class, optimizer_settings, signature_settings
from isosweep.code.init.inputs.config_values import Config, merge, plain_values, remove, without_interpolations
from isosweep.code.init.inputs.flags import values_after
from isosweep.code.init.inputs.hydra_configs import HydraConfigs
from isosweep.code.init.inputs.hydra_defaults import MISSING, Composer
from isosweep.code.init.inputs.options import parse_value
from isosweep.code.init.roles import find_roles
from isosweep.code.init.settings import GIVEN, Interface, Setting
from isosweep.code.init.source.constants import value_of
from isosweep.code.init.source.names import library_calls
from isosweep.code.init.source.project import Project, short_path
from isosweep.code.init.source.syntax import argument
from isosweep.errors import InputError

_OVERRIDE = re.compile(r"(?P<sign>\+{0,2}|~)(?P<name>[\w./@][\w./@-]*)(?:=(?P<value>.*))?", re.DOTALL)
_RUN_FOLDER = "hydra.run.dir='${trial_dir}'"
"""Hydra's own folder is named after the second in which a run starts, so two trials could share it."""
_TRAINER_CLASSES = {
    Framework.LIGHTNING: re.compile(r"(pytorch_)?lightning\.[\w.]*Trainer"),
    Framework.HUGGING_FACE: re.compile(r"(transformers|trl)\.[\w.]*(Trainer|TrainingArguments)"),
}


def hydra_interface(project: Project, arguments: list[str]) -> Interface | None:
    """Return the interface, or None if the script does not use Hydra. Raises `InputError` for a multirun."""
    calls = library_calls(project, "hydra", "main")
    if not calls:
        return None
    if "-m" in arguments or "--multirun" in arguments:
        raise InputError("Each trial is one run of the script. Leave Hydra's --multirun out.")
    folder, name = _primary_config(project, calls[0], arguments)
    config, composer = _compose(HydraConfigs(project, folder), name, _overrides(arguments))
    targets = {key: str(setting.default) for key, setting in config.items() if key.rpartition(".")[2] == "_target_"}
    for target in targets.values():
        project.add_module(target)

    unset = [key for key, setting in config.items() if setting.default == MISSING]
    config |= {key: replace(config[key], default=None) for key in unset}
    settings = without_interpolations(config)
    found = find_roles(project, settings)
    implicit = find_roles(project, _implicit_settings(project, targets, config))
    settings += ([] if found.rates else implicit.rates) + ([] if found.batches else implicit.batches)
    return Interface(
        f"Hydra, from the config {name} in {short_path(folder)}" if name else "Hydra",
        settings,
        [*arguments, "${args_no_hyphens}", _RUN_FOLDER],
        prefix="",
        required={key: f"{key}=VALUE" for key in (*composer.unchosen, *unset)},
        doubts=[f"Hydra's config {path} was not found, so its values are not known." for path in composer.not_found],
        config=plain_values(config),
        framework=_framework(list(targets.values())),
    )


def _primary_config(project: Project, main: ast.Call, arguments: list[str]) -> tuple[Path, str | None]:
    """Return the folder of the configs, and the name of the first."""
    paths = values_after(("--config-path", "-cp"), arguments)
    names = values_after(("--config-name", "-cn"), arguments)
    path = paths[-1].text if paths else value_of(project, argument(main, "config_path", 0))
    name = names[-1].text if names else value_of(project, argument(main, "config_name", 1))
    return project.source_of(main).file.parent / str(path or ""), str(name) if name else None


def _overrides(arguments: list[str]) -> list[re.Match[str]]:
    matches = filter(None, map(_OVERRIDE.fullmatch, arguments))
    return [match for match in matches if match["value"] is not None or match["sign"] == "~"]


def _compose(configs: HydraConfigs, name: str | None, overrides: list[re.Match[str]]) -> tuple[Config, Composer]:
    """Return the config that the script gets with those overrides, and the composer that has made it."""
    of_groups = [match for match in overrides if configs.has_group(match["name"].partition("@")[0])]
    composer = Composer(
        configs.load,
        chosen={match["name"]: _option(match) for match in of_groups if match["sign"] != "+"},
        appended=[{match["name"]: _option(match)} for match in of_groups if match["sign"] == "+"],
    )
    config = composer.compose(name) if name else {}
    for match in overrides:
        if match in of_groups:
            continue
        if match["sign"] == "~":
            remove(config, match["name"])
        else:
            merge(config, [Setting(match["name"], parse_value(match["value"]), GIVEN)])
    remove(config, "hydra")
    return config, composer


def _option(override: re.Match[str]) -> Any:
    """Return the option, or the list of them, that an override gives to a group."""
    text = override["value"]
    if override["sign"] == "~" or text == "null":
        return None
    return [name.strip() for name in text.strip("[]").split(",")] if text.startswith("[") else text


def _implicit_settings(project: Project, targets: dict[str, str], config: Config) -> list[Setting]:
    """Return the parameters of the `_target_` classes that the config leaves out. Hydra adds one after a `+`."""
    settings = []
    for key, target in targets.items():
        section = key.rpartition(".")[0]
        settings += signature_settings(project, find_class(project, target), section)
        settings += optimizer_settings(target, section)
    optional = [setting for setting in settings if setting.name not in config and setting.default is not None]
    return [replace(setting, name=f"+{setting.name}") for setting in optional]


def _framework(targets: list[str]) -> Framework | None:
    return next((kind for kind, name in _TRAINER_CLASSES.items() if any(map(name.fullmatch, targets))), None)
