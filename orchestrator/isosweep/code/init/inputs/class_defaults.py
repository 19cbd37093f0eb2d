"""Finds the settings that a class has through its signature, for the configs that name classes."""

import ast

from isosweep.code.init.inputs.config_values import join
from isosweep.code.init.settings import Setting
from isosweep.code.init.source.constants import value_of
from isosweep.code.init.source.names import find
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.signatures import fields_of

_OPTIMIZER_RATES = {
    "Adadelta": 1.0,
    "Adagrad": 1e-2,
    "Adam": 1e-3,
    "AdamW": 1e-3,
    "Adamax": 2e-3,
    "NAdam": 2e-3,
    "RAdam": 1e-3,
    "RMSprop": 1e-2,
    "SGD": 1e-3,
}
"""The default rates of torch's optimizers."""


def signature_settings(project: Project, definition: ast.AST | None, section: str) -> list[Setting]:
    """Return the parameters of a class or a function, as settings in that section of a config."""
    return [
        Setting(join(section, field.name), value_of(project, field.default), project.place_of(field.node))
        for field in fields_of(project, definition)
    ]


def optimizer_settings(class_path: str, section: str) -> list[Setting]:
    """Return the rate of one of torch's optimizers, or nothing if the path names another class."""
    module, _, name = class_path.rpartition(".")
    if name in _OPTIMIZER_RATES and (not module or module.startswith("torch.optim")):
        return [Setting(join(section, "lr"), _OPTIMIZER_RATES[name], f"torch's {name}")]
    return []


def find_class(project: Project, class_path: str) -> ast.AST | None:
    """Return the project's class or function with that dotted path. A class may also be given by its name alone."""
    if "." in class_path:
        return next(iter(find(project, class_path)), None)
    return next((node for node in project.nodes(ast.ClassDef) if node.name == class_path), None)
