"""Lists the parameters of a function, a class or a dataclass, with their defaults."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from isosweep.code.init.source.names import resolved, with_bases
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name, parameters_of

_MAX_NESTING = 5


class Field(NamedTuple):
    """Describes a parameter or a dataclass's field. One inside a nested dataclass has a dotted name."""

    name: str
    node: ast.AST
    annotation: ast.expr | None
    default: ast.expr | None
    """The default's expression, or None if a value must be given."""


def fields_of(project: Project, definition: ast.AST | None, depth: int = _MAX_NESTING) -> list[Field]:
    """Return what a function or a class is called with. A parameter that is a dataclass gives its own fields."""
    fields = []
    for field in _direct_fields(project, definition):
        default = resolved(project, field.default)
        made = default.func if isinstance(default, ast.Call) else field.default
        classes = [resolved(project, node) for node in (made, field.annotation)]
        nested = next((found for found in classes if _is_dataclass(found)), None)
        if nested is None or depth == 0:
            fields.append(field)
            continue
        for member in fields_of(project, nested, depth - 1):
            given = argument(default, member.name) if isinstance(default, ast.Call) else None
            fields.append(member._replace(name=f"{field.name}.{member.name}", default=given or member.default))
    return fields


def _is_dataclass(definition: ast.AST | None) -> bool:
    return isinstance(definition, ast.ClassDef) and "dataclass" in map(last_name, definition.decorator_list)


def _direct_fields(project: Project, definition: ast.AST | None) -> list[Field]:
    if isinstance(definition, ast.FunctionDef):
        return [Field(node.arg, node, node.annotation, default) for node, default in parameters_of(definition)]
    if not isinstance(definition, ast.ClassDef):
        return []
    by_name: dict[str, Field] = {}
    for known in with_bases(project, definition):
        initializer = next((node for node in known.body if _is_initializer(node)), None)
        for field in _direct_fields(project, initializer) if initializer else _declared_fields(known):
            by_name.setdefault(field.name, field)
        if isinstance(initializer, ast.FunctionDef) and initializer.args.kwarg is None:
            break  # It passes nothing on to its bases.
    return list(by_name.values())


def _is_initializer(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name == "__init__"


def _declared_fields(definition: ast.ClassDef) -> Iterator[Field]:
    for node in definition.body if _is_dataclass(definition) else []:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield Field(node.target.id, node, node.annotation, _declared_default(node.value))


def _declared_default(value: ast.expr | None) -> ast.expr | None:
    """Return the default that `field(...)` gives, or the value itself if it is no such call."""
    if not isinstance(value, ast.Call) or last_name(value) != "field":
        return value
    default = argument(value, "default") or argument(value, "default_factory")
    return default.body if isinstance(default, ast.Lambda) else default
