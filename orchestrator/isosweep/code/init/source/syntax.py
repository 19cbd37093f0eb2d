"""Reads single nodes of a syntax tree, with no knowledge of the code around them."""

import ast
from collections.abc import Iterator


def last_name(node: ast.AST | None) -> str:
    """Return `lr` for each of `lr`, `args.lr`, `config["lr"]` and `args.lr()`, and "" for a node without a name."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Call(func=function):
            return last_name(function)
    return ""


def receiver(call: ast.Call) -> ast.expr | None:
    """Return the object whose method is called, or None for a call of a bare name."""
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """Return what a call passes under that keyword, or else in that position."""
    for keyword in call.keywords:
        if keyword.arg == name:
            return keyword.value
    return call.args[position] if position is not None and position < len(call.args) else None


def parameters_of(function: ast.FunctionDef) -> list[tuple[ast.arg, ast.expr | None]]:
    """Return a function's named parameters with their defaults, without `self` or `cls`."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [None] * (len(positional) - len(signature.defaults)) + signature.defaults
    pairs = zip([*positional, *signature.kwonlyargs], [*defaults, *signature.kw_defaults], strict=True)
    return [(parameter, default) for parameter, default in pairs if parameter.arg not in ("self", "cls")]


def statements_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements of a module, class or function, with those in its branches but not in its definitions."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.expr):
            continue
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from statements_in(child)


def assignment(statement: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Return each target of an assignment with its value. Any other statement has none."""
    match statement:
        case ast.Assign(targets=targets, value=value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return [(target, value)]
        case ast.withitem(optional_vars=ast.expr() as target, context_expr=value):
            return [(target, value)]
    return []


def is_main_guard(statement: ast.AST) -> bool:
    """Return whether the statement is `if __name__ == "__main__":`."""
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
