"""Takes apart what a script prints, into fixed text and the fields that are filled in."""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from string import Formatter
from typing import NamedTuple

from isosweep.code.init.metrics.meaning import Stage, stage_of
from isosweep.code.init.source.constants import texts_of, value_of
from isosweep.code.init.source.names import definitions
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name, receiver

_PRINT_FUNCTION = re.compile(r"(\w+_)?print(0|_\w+)?|s?echo")
_LOG_FUNCTION = re.compile(r"info|warning|success")
_STREAMS = ("stdout", "stderr", "tqdm", "pbar")
_PERCENT_FIELD = re.compile(r"%(?:\((?P<key>[^)]*)\))?(?P<spec>[-+ #0]*\d*(?:\.\d+)?[a-zA-Z%])")
_NUMERIC_SPEC = re.compile(r".*(\.\d+|[deEfFgG%])")
_MAX_DEPTH = 30
_MAX_VARIANTS = 6


class Field(NamedTuple):
    """Describes a value that is filled into a printed line."""

    expression: ast.AST | None
    spec: str = ""
    """Its format, such as `.4f`."""

    @property
    def is_numeric(self) -> bool:
        """Whether its format is one for numbers only."""
        return bool(_NUMERIC_SPEC.fullmatch(self.spec))


Piece = str | Field


class Line(NamedTuple):
    """Holds one line that a call prints. No two of its pieces in a row are text."""

    call: ast.Call
    pieces: list[Piece]
    has_prefix: bool
    """Whether a logger may write something before it, such as the time."""
    label: str
    """The texts that were filled in for this variant of the line, such as a stage's name."""


def printed_lines(project: Project) -> Iterator[Line]:
    """Yield each line that is printed or logged. A field that holds a label gives a line for each label."""
    for call in project.nodes(ast.Call):
        is_logged = _is_logging(call)
        if is_logged and call.args:
            template = _pieces(project, call.args[0])
            pieces = _fill_percent(template, call.args[1:]) if call.args[1:] else template
        elif _is_printing(call):
            pieces = _joined(project, call)
        else:
            continue
        for variant in islice(product(*(_variants(project, piece) for piece in pieces)), _MAX_VARIANTS):
            labels = [text for text in variant if isinstance(text, str) and text not in pieces]
            for line in _split_lines(variant):
                texts = " ".join(piece for piece in line if isinstance(piece, str))
                label = " ".join(label for label in labels if label in texts)
                yield Line(call, line, is_logged or last_name(call) != "print", label)


def _is_logging(call: ast.Call) -> bool:
    is_own_helper = isinstance(call.func, ast.Name) and call.func.id == "log"
    return is_own_helper or (bool(_LOG_FUNCTION.fullmatch(last_name(call))) and last_name(receiver(call)) != "warnings")


def _is_printing(call: ast.Call) -> bool:
    if last_name(call) == "write":
        return last_name(receiver(call)) in _STREAMS
    file = argument(call, "file")
    return bool(_PRINT_FUNCTION.fullmatch(last_name(call))) and (file is None or last_name(file) in _STREAMS)


def _joined(project: Project, call: ast.Call) -> list[Piece]:
    separator = value_of(project, argument(call, "sep"))
    pieces: list[Piece] = []
    for node in call.args:
        pieces += [separator if isinstance(separator, str) else " ", *_pieces(project, node)]
    return pieces[1:]


def _pieces(project: Project, node: ast.AST, depth: int = _MAX_DEPTH) -> list[Piece]:
    """Return the pieces of an expression's text. One that is not made from a format is a single field."""

    def pieces_of(*nodes: ast.AST) -> list[Piece]:
        return [piece for inner in nodes for piece in _pieces(project, inner, depth - 1)]

    match node if depth else None:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.JoinedStr(values=parts):
            return pieces_of(*parts)
        case ast.FormattedValue(value=value, format_spec=spec):
            return [Field(value, str(value_of(project, spec) or ""))]
        case ast.BinOp(op=ast.Add(), left=left, right=right) if _has_text(pieces := pieces_of(left, right)):
            return pieces
        case ast.BinOp(op=ast.Mod(), left=left, right=right) if _has_text(pieces := pieces_of(left)):
            return _fill_percent(pieces, right.elts if isinstance(right, ast.Tuple) else [right])
        case ast.Call(func=ast.Attribute(value=template, attr="format")) as call:
            return _fill_braces(pieces_of(template), call)
        case ast.Call(args=[ast.Dict() as items]) if last_name(node) == "dumps":
            return _dict_pieces(project, items, quote='"')
        case ast.Dict() as items:
            return _dict_pieces(project, items, quote="'")
        case ast.Name() if len(found := definitions(project, node)) == 1 and _has_text(pieces := pieces_of(*found)):
            return pieces
    return [Field(node)]


def _has_text(pieces: list[Piece]) -> bool:
    return any(isinstance(piece, str) for piece in pieces)


def _fill_percent(template: list[Piece], values: Sequence[ast.expr]) -> list[Piece]:
    """Return a template with a field in place of each `%d`, `%.4f` and so on."""
    remaining = iter(values)
    pieces: list[Piece] = []
    for piece in template:
        if isinstance(piece, Field):
            pieces.append(piece)
            continue
        end = 0
        for match in _PERCENT_FIELD.finditer(piece):
            value = "%" if match["spec"] == "%" else Field(next(remaining, None), match["spec"])
            pieces += [piece[end : match.start()], value]
            end = match.end()
        pieces.append(piece[end:])
    return pieces


def _fill_braces(template: list[Piece], call: ast.Call) -> list[Piece]:
    """Return a template with a field in place of each `{}`, as `str.format` reads it."""
    remaining = iter(call.args)
    pieces: list[Piece] = []
    for piece in template:
        try:
            parts = list(Formatter().parse(piece)) if isinstance(piece, str) else []
        except ValueError:
            return [Field(call)]
        pieces += [piece] if isinstance(piece, Field) else []
        for text, name, spec, _ in parts:
            pieces.append(text)
            if name is not None:
                key = re.split(r"[.\[]", name)[0]
                value = argument(call, key, int(key) if key.isdecimal() else None) if key else next(remaining, None)
                pieces.append(Field(value, spec or ""))
    return pieces


def _dict_pieces(project: Project, items: ast.Dict, quote: str) -> list[Piece]:
    pieces: list[Piece] = []
    for key, value in zip(items.keys, items.values, strict=True):
        name = value_of(project, key)
        pieces += [", ", f"{quote}{name}{quote}: ", Field(value)] if isinstance(name, str) else [", ", Field(None)]
    return ["{", *pieces[1:], "}"]


def _variants(project: Project, piece: Piece) -> Sequence[Piece]:
    """Return the texts of a field that names a stage, or that tells the calls of an evaluating function apart."""
    if isinstance(piece, str) or piece.expression is None or piece.spec not in ("", "s"):
        return [piece]
    texts = texts_of(project, piece.expression)
    function = project.enclosing(piece.expression, ast.FunctionDef)
    is_label = function is not None and stage_of(function.name).is_evaluation and len(texts) > 1
    return texts if is_label or any(stage_of(text) != Stage.UNKNOWN for text in texts) else [piece]


def _split_lines(pieces: Sequence[Piece]) -> list[list[Piece]]:
    lines: list[list[Piece]] = [[]]
    for piece in pieces:
        if isinstance(piece, Field):
            lines[-1].append(piece)
            continue
        first, *later = re.split(r"[\r\n]", piece)
        previous = lines[-1][-1] if lines[-1] else None
        if isinstance(previous, str):
            lines[-1][-1] = previous + first
        elif first:
            lines[-1].append(first)
        lines += [[text] if text else [] for text in later]
    return [line for line in lines if line]
