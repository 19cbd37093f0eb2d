"""Makes the interface of a script that reads its settings from `wandb.config`."""

import ast
from collections.abc import Iterator

from isosweep.code.init.inputs.config_file import fixed_configs
from isosweep.code.init.inputs.config_values import read_config
from isosweep.code.init.settings import Interface, Setting
from isosweep.code.init.source.constants import value_of
from isosweep.code.init.source.names import full_name, library_calls, resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.signatures import fields_of
from isosweep.code.init.source.syntax import argument, last_name


def wandb_interface(project: Project, arguments: list[str]) -> Interface | None:
    """Return the interface, or None unless the script reads values from its run's config."""
    inits = library_calls(project, "wandb", "init")
    configs = [node for node in project.nodes(ast.Attribute) if _is_run_config(project, node, inits)]
    if not any(_is_read(project, node) for node in configs):
        return None
    settings = {setting.name: setting for setting in _keys_read(project, configs)}
    for call in inits:
        settings |= {setting.name: setting for setting in _defaults(project, argument(call, "config"))}
    return Interface("wandb.config", list(settings.values()), arguments, prefix=None)


def _is_run_config(project: Project, node: ast.Attribute, inits: list[ast.Call]) -> bool:
    if node.attr != "config":
        return False
    return full_name(project, node) in ("wandb.config", "wandb.run.config") or resolved(project, node.value) in inits


def _is_read(project: Project, config: ast.Attribute) -> bool:
    """Return whether this use of the config takes values from it, and does not only record some."""
    parent = next(project.ancestors(config))
    is_assigned = any(isinstance(getattr(node, "ctx", None), ast.Store) for node in (config, parent))
    return not is_assigned and last_name(parent) not in ("update", "setdefaults")


def _keys_read(project: Project, configs: list[ast.Attribute]) -> Iterator[Setting]:
    """Yield a setting without a default for each `config.name` and `config["name"]`."""
    nodes: list[ast.Attribute | ast.Subscript] = [*project.nodes(ast.Attribute), *project.nodes(ast.Subscript)]
    for node in nodes:
        if last_name(node) and resolved(project, node.value) in configs:
            yield Setting(last_name(node), None, project.place_of(node))


def _defaults(project: Project, node: ast.expr | None) -> list[Setting]:
    """Return the settings in what `wandb.init` gets as its config: a dict, a dataclass or a file's contents."""
    definition = resolved(project, node)
    if definition is None:
        return []
    values = value_of(project, node)
    if isinstance(values, dict):
        return [Setting(name, value, project.place_of(definition)) for name, value in values.items()]
    made = [resolved(project, part) for part in ast.walk(definition) if isinstance(part, ast.Name)]
    made = [resolved(project, part.func) if isinstance(part, ast.Call) else part for part in made]
    fields = [field for part in made if isinstance(part, ast.ClassDef) for field in fields_of(project, part)]
    settings = [Setting(field.name, value_of(project, field.default), project.place_of(field.node)) for field in fields]
    settings = settings or [setting for file, _ in fixed_configs(project) for setting in read_config(file).values()]
    return [setting for setting in settings if "." not in setting.name]  # A parameter replaces only a whole key.
