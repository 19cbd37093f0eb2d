"""Finds what a name in the source stands for: an import, a class, a function or an assigned expression."""

import ast
from functools import lru_cache

from isosweep.code.init.source.project import Project, Source
from isosweep.code.init.source.syntax import argument, assignment, last_name, parameters_of, statements_in

_MAX_STEPS = 8
"""How many imports, aliases or base classes are followed in a row. It ends any cycle among them."""


def full_name(project: Project, node: ast.AST | None) -> str:
    """Return a dotted name with its import spelt out, as `torch.optim.Adam` for `optim.Adam`, or "" for no name."""
    if isinstance(node, ast.Name):
        return project.source_of(node).imports.get(node.id, node.id)
    if isinstance(node, ast.Attribute) and (owner := full_name(project, node.value)):
        return f"{owner}.{node.attr}"
    return ""


def library_calls(project: Project, package: str, *names: str) -> list[ast.Call]:
    """Return the calls of a package's functions that have those names, however they were imported."""
    found = []
    for call in project.nodes(ast.Call):
        parts = full_name(project, call.func).split(".")
        if parts[0] == package and parts[-1] in names:
            found.append(call)
    return found


@lru_cache(maxsize=2**16)
def definitions(project: Project, node: ast.AST) -> list[ast.AST]:
    """Return the classes, functions and expressions that a name or an attribute may stand for, in order."""
    if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
        return _attribute_definitions(project, node)
    if isinstance(node, ast.Attribute):
        in_classes = [
            member
            for owner in definitions(project, node.value)
            if isinstance(owner, ast.ClassDef)
            for member in _bound_in(owner, node.attr)
        ]
        return in_classes or find(project, full_name(project, node))
    if not isinstance(node, ast.Name):
        return []
    for scope in project.ancestors(node):
        if isinstance(scope, ast.FunctionDef):
            found = _passed_values(project, scope, node.id) + _bound_in(scope, node.id)
            if found or any(parameter.arg == node.id for parameter, _ in parameters_of(scope)):
                return found
    return _in_module(project, project.source_of(node), node.id, _MAX_STEPS)


def find(project: Project, dotted_name: str, steps: int = _MAX_STEPS) -> list[ast.AST]:
    """Return the definitions of `package.module.name`, if that module is one of the project's."""
    module, _, name = dotted_name.rpartition(".")
    source = project.modules.get(module)
    return _in_module(project, source, name, steps) if source else []


def resolved(project: Project, node: ast.AST | None) -> ast.AST | None:
    """Follow a name through its first assignments, and return where that ends. That may be the node itself."""
    for _ in range(_MAX_STEPS):
        found = definitions(project, node) if node else []
        if not found:
            break
        node = found[0]
    return node


def with_bases(project: Project, definition: ast.ClassDef) -> list[ast.ClassDef]:
    """Return a class, and then its base classes as far as they are the project's."""
    classes = [definition]
    for known in classes:
        for base in known.bases:
            parent = resolved(project, base)
            if isinstance(parent, ast.ClassDef) and parent not in classes:
                classes.append(parent)
    return classes


def class_names(project: Project, node: ast.AST) -> list[str]:
    """Return the last name of the class that a node stands for, and those of all its bases that can be seen."""
    definition = resolved(project, node)
    if not isinstance(definition, ast.ClassDef):
        return [full_name(project, definition).rpartition(".")[2]]
    bases = [base for known in with_bases(project, definition) for base in known.bases]
    return [definition.name, *(full_name(project, base).rpartition(".")[2] for base in bases)]


def is_in_unused_function(project: Project, node: ast.AST) -> bool:
    """Return whether the node lies in a function of an imported module that nothing refers to."""
    function = project.enclosing(node, ast.FunctionDef)
    source = project.source_of(node)
    if function is None or source is project.script or function not in source.tree.body or function.decorator_list:
        return False
    return not _is_referred_to(project, function)


@lru_cache(maxsize=2**10)
def _is_referred_to(project: Project, function: ast.FunctionDef) -> bool:
    imports = [pair for source in project.modules.values() for pair in source.imports.items()]
    names = {function.name, *(alias for alias, imported in imports if imported.endswith(f".{function.name}"))}
    references = [
        node for node in (*project.nodes(ast.Name), *project.nodes(ast.Attribute)) if last_name(node) in names
    ]
    return any(function in definitions(project, reference) for reference in references)


def _in_module(project: Project, source: Source, name: str, steps: int) -> list[ast.AST]:
    found = _bound_in(source.tree, name)
    if found or steps == 0:
        return found
    if name in source.imports:
        return find(project, source.imports[name], steps - 1)
    return [node for module in source.star_imports for node in find(project, f"{module}.{name}", steps // 2)]


@lru_cache(maxsize=2**16)
def _bound_in(scope: ast.AST, name: str) -> list[ast.AST]:
    """Return what a scope's own statements bind to the name. A loop's variable gets each item of a written list."""
    found: list[ast.AST] = []
    for statement in statements_in(scope):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name == name:
            found.append(statement)
        elif isinstance(statement, ast.For):
            found += _loop_values(statement, name)
        found += [value for target, value in assignment(statement) if _is_name(target, name)]
    return found


def _loop_values(loop: ast.For, name: str) -> list[ast.expr]:
    """Return the values of a loop's variable, in `for name in [...]` or `for name, other in [(...), (...)]`."""
    items = loop.iter.elts if isinstance(loop.iter, ast.List | ast.Tuple) else []
    if _is_name(loop.target, name):
        return items
    targets = loop.target.elts if isinstance(loop.target, ast.Tuple) else []
    rows = [item.elts for item in items if isinstance(item, ast.List | ast.Tuple)]
    return [value for row in rows for target, value in zip(targets, row, strict=False) if _is_name(target, name)]


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _passed_values(project: Project, function: ast.FunctionDef, name: str) -> list[ast.AST]:
    """Return what the calls of a function, or of any other with its name, give for one parameter."""
    owner = project.enclosing(function, ast.ClassDef)
    called_as = owner.name if owner and function.name == "__init__" else function.name
    for position, (parameter, default) in enumerate(parameters_of(function)):
        if parameter.arg == name:
            passed = [argument(call, name, position) or default for call in project.calls(called_as)] or [default]
            return [value for value in passed if value is not None]
    return []


def _attribute_definitions(project: Project, node: ast.Attribute) -> list[ast.AST]:
    """Return the members of the enclosing class that `self.name` may mean, and what its methods assign to that."""
    owner = project.enclosing(node, ast.ClassDef)
    found: list[ast.AST] = []
    for definition in with_bases(project, owner) if owner else []:
        found += _bound_in(definition, node.attr)
        for statement in ast.walk(definition):
            for target, value in assignment(statement):
                if isinstance(target, ast.Attribute) and target.attr == node.attr and _is_name(target.value, "self"):
                    found.append(value)
    return found
