"""Works out the settings that LightningCLI's parser has, from the classes and the parser's own calls."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from isosweep.code.init.inputs.class_defaults import find_class, optimizer_settings, signature_settings
from isosweep.code.init.inputs.config_values import Config, remove
from isosweep.code.init.inputs.declared_options import argparse_options
from isosweep.code.init.settings import Setting
from isosweep.code.init.source.constants import texts_of, value_of
from isosweep.code.init.source.names import class_names, full_name, resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.signatures import fields_of
from isosweep.code.init.source.syntax import argument, last_name

_SECTIONS = (("model", "model_class", "subclass_mode_model"), ("data", "datamodule_class", "subclass_mode_data"))
"""Each section of the config, with LightningCLI's arguments for its class and for letting that be a subclass."""


def short_name(name: str) -> str:
    """Return a name without `init_args`, which LightningCLI lets one leave out."""
    return name.replace(".init_args.", ".")


def parser_defaults(project: Project, cli: ast.Call, class_paths: dict[str, str]) -> list[Setting]:
    """Return the settings that hold before any config file, the later winning. `class_paths` is by section."""
    seed = argument(cli, "seed_everything_default")
    seed_default = value_of(project, seed) if seed else 0
    settings = [Setting("seed_everything", 0 if seed_default is True else seed_default, "LightningCLI")]
    for position, (section, class_argument, subclass_argument) in enumerate(_SECTIONS):
        takes_subclass = value_of(project, argument(cli, subclass_argument))
        named_class = argument(cli, class_argument, position)
        project.add_module(full_name(project, named_class), even_if_installed=True)
        definition = resolved(project, named_class)
        settings += _class_settings(project, definition, f"{section}.init_args" if takes_subclass else section)
    settings += _added_settings(project)
    for section, class_path in class_paths.items():
        project.add_module(class_path, even_if_installed=section in ("model", "data"))
        settings += _class_settings(project, find_class(project, class_path), f"{section}.init_args")
        settings += optimizer_settings(class_path, f"{section}.init_args")
    settings += _dict_settings(project, argument(cli, "trainer_defaults"), "trainer.")
    for call in project.calls("set_defaults"):
        settings += _dict_settings(project, call.args[0] if call.args else None, "")
    return settings


def apply_links(project: Project, config: Config) -> None:
    """Remove each setting that `link_arguments` computes. If it is a copy, its source gets its name as an alias."""
    for call in project.calls("link_arguments"):
        source = config.get(short_name(str(value_of(project, argument(call, "source", 0)))))
        for target in texts_of(project, argument(call, "target", 1)):
            remove(config, short_name(target))
            if source and argument(call, "compute_fn", 2) is None:
                config[short_name(source.name)] = replace(source, aliases=(*source.aliases, target))


def _class_settings(project: Project, definition: ast.AST | None, section: str) -> list[Setting]:
    """Return a class's parameters, and the rate of any optimizer that is the default of one."""
    settings = signature_settings(project, definition, section)
    for field in fields_of(project, definition):
        settings += _default_optimizer(project, field.default, f"{section}.{field.name}.init_args")
    return settings


def _default_optimizer(project: Project, default: ast.expr | None, section: str) -> list[Setting]:
    """Return the rate of a default such as `Adam` or `lambda weights: Adam(weights, lr=0.1)`, and else nothing."""
    made = resolved(project, default)
    call = made.body if isinstance(made, ast.Lambda) and isinstance(made.body, ast.Call) else None
    optimizer = resolved(project, call.func) if call else made
    if isinstance(optimizer, ast.ClassDef):
        rates = [found for found in signature_settings(project, optimizer, section) if found.name == f"{section}.lr"]
        rates += [rate for name in class_names(project, optimizer) for rate in optimizer_settings(name, section)]
    else:
        rates = optimizer_settings(full_name(project, optimizer), section)
    if call and (given := argument(call, "lr", 1)):
        return [replace(rate, default=value_of(project, given), origin=project.place_of(given)) for rate in rates[:1]]
    return rates[:1]


def _added_settings(project: Project) -> Iterator[Setting]:
    """Yield the settings that `add_arguments_to_parser` declares."""
    for option in argparse_options(project):
        if option.flags:
            yield option.as_setting()
    for call in project.calls("add_lightning_class_args", "add_class_arguments"):
        for section in texts_of(project, argument(call, "nested_key", 1)):
            yield from signature_settings(project, resolved(project, call.args[0] if call.args else None), section)
    for call in project.calls("add_optimizer_args"):
        section = value_of(project, argument(call, "nested_key", 1)) or "optimizer"
        optimizer = argument(call, "optimizer_class", 0)
        if last_name(optimizer):
            yield from optimizer_settings(full_name(project, optimizer), section)


def _dict_settings(project: Project, node: ast.expr | None, prefix: str) -> list[Setting]:
    values = value_of(project, node)
    if node is None or not isinstance(values, dict):
        return []
    return [Setting(prefix + name, value, project.place_of(node)) for name, value in values.items()]
