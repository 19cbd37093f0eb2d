"""Works out the values that an expression can have, where they follow from constants in the source."""

import ast
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from typing import Any

from isosweep.code.init.source.names import definitions
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import last_name, receiver

_MAX_DEPTH = 8
_MAX_VALUES = 12
_MAX_EXPONENT = 64


def _multiply(left: float, right: float) -> float:
    return left * right if isinstance(left, int) and isinstance(right, int) else float(left) * float(right)


def _divide(left: Any, right: Any) -> Any:
    """Divide numbers, or join paths, which are held as text."""
    return os.path.join(left, right) if isinstance(left, str) else left / right  # noqa: PTH118


def _power(base: float, exponent: float) -> float:
    if abs(exponent) > _MAX_EXPONENT or abs(base) > 2**_MAX_EXPONENT:
        raise OverflowError
    return base**exponent  # type: ignore[no-any-return]


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "Path": os.path.join,
    "join": os.path.join,
    "dirname": os.path.dirname,
    "abspath": str,
    "realpath": str,
}
_TEXT_METHODS: dict[str, Callable[..., Any]] = {
    "resolve": str,
    "absolute": str,
    "lower": str.lower,
    "upper": str.upper,
    "capitalize": str.capitalize,
    "title": str.title,
    "format": lambda text, *values: text.replace("{}", "%s") % values,
}


def value_of(project: Project, node: ast.AST | None) -> Any:
    """Return the first value that an expression can have, or None if that is not known."""
    return next(iter(values_of(project, node)), None)


def texts_of(project: Project, node: ast.AST | None) -> list[str]:
    """Return the strings that an expression can be, each once."""
    return list(dict.fromkeys(value for value in values_of(project, node) if isinstance(value, str)))


@lru_cache(maxsize=2**16)
def values_of(project: Project, node: ast.AST | None, depth: int = _MAX_DEPTH) -> list[Any]:
    """Return the known values of an expression. In a list or a dict, an item that is not known is None."""
    if node is None or depth == 0:
        return []

    def apply(function: Callable[..., Any], operands: Sequence[ast.AST]) -> list[Any]:
        return _results(function, [values_of(project, operand, depth - 1) for operand in operands])

    def first(item: ast.AST | None) -> Any:
        return next(iter(values_of(project, item, depth - 1)), None)

    match node:
        case ast.Constant(value=value):
            return [value]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [[first(item) for item in items]]
        case ast.Dict(keys=keys, values=values):
            return [{str(first(key)): first(value) for key, value in zip(keys, values, strict=True) if key}]
        case ast.Call(args=[], keywords=keywords) if last_name(node) in ("dict", "SimpleNamespace", "Namespace"):
            return [{keyword.arg: first(keyword.value) for keyword in keywords if keyword.arg}]
        case ast.JoinedStr(values=parts):
            return apply(lambda *texts: "".join(map(str, texts)), parts)
        case ast.FormattedValue(value=value):
            return [known for known in values_of(project, value, depth) if known is not None]
        case ast.IfExp(body=body, orelse=other):
            return values_of(project, body, depth - 1) + values_of(project, other, depth - 1)
        case ast.BinOp(left=ast.Constant(value=str()) as left, op=ast.Mod(), right=right):
            operands = right.elts if isinstance(right, ast.Tuple) else [right]
            return apply(lambda text, *values: text % values, [left, *operands])
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return apply(_OPERATORS[type(sign)], [left, right])
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return apply(operator.neg, [operand])
        case ast.Subscript(value=container, slice=key):
            return apply(operator.getitem, [container, key])
        case ast.Call(func=ast.Attribute(value=text, attr=method), args=arguments) if method in _TEXT_METHODS:
            return apply(_TEXT_METHODS[method], [text, *arguments])
        case ast.Call(args=arguments) if last_name(node) in _FUNCTIONS and not _is_method_of_text(node):
            return apply(_FUNCTIONS[last_name(node)], arguments)
        case ast.Call(args=[_, default]) if last_name(node) == "getenv" or last_name(receiver(node)) == "environ":
            return values_of(project, default, depth - 1)
        case ast.Attribute(value=path, attr="parent"):
            return apply(os.path.dirname, [path])
        case ast.Name(id="__file__"):
            return [str(project.source_of(node).file.absolute())]
    found = definitions(project, node)[:_MAX_VALUES]
    return [value for definition in found for value in values_of(project, definition, depth - 1)][:_MAX_VALUES]


def _is_method_of_text(call: ast.Call) -> bool:
    return isinstance(receiver(call), ast.Constant)


def _results(function: Callable[..., Any], choices: list[list[Any]]) -> list[Any]:
    """Return the function's result for each combination of its operands' values, where it has one."""
    results = []
    for operands in islice(product(*choices), _MAX_VALUES):
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            results.append(function(*operands))
    return results
