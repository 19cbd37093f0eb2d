"""Tells on which data a value is measured, from the calls of the function that prints or logs it."""

import ast
import re
from itertools import pairwise
from typing import NamedTuple

from isosweep.code.init.metrics.candidate import Mixing
from isosweep.code.init.metrics.meaning import Stage, stage_of
from isosweep.code.init.source.constants import texts_of
from isosweep.code.init.source.names import definitions
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name, parameters_of
from isosweep.code.init.words import words_of

_DATA_WORD = re.compile(r"\w*loader|dl|ds|set|data(set)?|batches|iter(ator)?|split|mask|idx|[xy]")
_LOADER_WORD = re.compile(r"\w*loader|dl|dataset")
_MAX_DEPTH = 3


class Data(NamedTuple):
    """Says on which data a value is measured. If there are several kinds, `stage` is the one that a sweep wants."""

    stage: Stage
    mixing: Mixing = Mixing.NONE


class _Use(NamedTuple):
    """Describes one pass over some data."""

    node: ast.AST
    stage: Stage
    loader: str = ""
    """The data's name, if that names no stage."""
    is_ordered: bool = True
    """Whether the node's place in the source says when the pass is made."""


def data_of(project: Project, node: ast.AST, stated: Stage, label: str = "") -> Data:
    """Return the data of the value that a call prints or logs.

    `stated` is the stage that its name gives. `label` is the part of its name that the script fills in, and that
    may thus tell the calls of the function apart.
    """
    if stated == Stage.TRAINING:
        return Data(stated)
    if stage_of(label) != Stage.UNKNOWN:
        return Data(stage_of(label))
    function = project.enclosing(node, ast.FunctionDef)
    by_function = stage_of(function.name) if function else Stage.UNKNOWN
    named = by_function if stated == Stage.UNKNOWN else stated
    calls = _calls_with_label(project, function, label) if function else []
    is_guarded = function is not None and _is_guarded(project, node, function, calls)
    if is_guarded and stated != Stage.UNKNOWN:
        return Data(stated)

    uses = _uses_in_loop(project, node) or [use for call in calls for use in _uses_in_call(project, call, by_function)]
    stages = [named if use.stage == Stage.UNKNOWN else use.stage for use in uses]
    if len(set(stages)) > 1 or len({use.loader for use in uses} - {""}) > 1:
        is_last = not is_guarded and _ends_with_wanted(project, uses)
        return Data(min(stages), Mixing.WANTED_LAST if is_last else Mixing.UNORDERED)
    # A function that gets the training data may still validate, unless it is one that only evaluates.
    is_overruled = stated == Stage.UNKNOWN or (by_function.is_evaluation and stages[:1] == [Stage.TRAINING])
    return Data(stages[0] if stages and is_overruled else named)


def _calls_with_label(project: Project, function: ast.FunctionDef, label: str) -> list[ast.Call]:
    """Return the calls of a function that pass the label, or all its calls if none does."""
    calls = project.calls(function.name)
    lengths = [
        max((len(text) for text in _passed_texts(project, call) if text.lower() in label.lower()), default=0)
        for call in (calls if label else [])
    ]
    longest = max(lengths, default=0)
    return [call for call, length in zip(calls, lengths, strict=True) if length == longest] if longest else calls


def _passed(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _passed_texts(project: Project, call: ast.Call) -> list[str]:
    return [text for value in _passed(call) for text in texts_of(project, value)]


def _is_guarded(project: Project, node: ast.AST, function: ast.FunctionDef, calls: list[ast.Call]) -> bool:
    """Return whether an argument in which the calls differ decides if the node is reached."""
    differing = set()
    for position, (parameter, _) in enumerate(parameters_of(function)):
        values = [argument(call, parameter.arg, position) for call in calls]
        if len({value and ast.dump(value) for value in values}) > 1:
            differing.add(parameter.arg)
    branches = [branch for branch in project.ancestors(node) if isinstance(branch, ast.If)]
    branches += [
        branch for branch in function.body if isinstance(branch, ast.If) and isinstance(branch.body[-1], ast.Return)
    ]
    names = {name.id for branch in branches for name in ast.walk(branch.test) if isinstance(name, ast.Name)}
    return not differing.isdisjoint(names)


def _uses_in_loop(project: Project, node: ast.AST) -> list[_Use]:
    """Return the passes of a loop around the node such as `for loader in (train_loader, val_loader)`."""
    for loop in project.ancestors(node):
        if isinstance(loop, ast.For) and isinstance(loop.iter, ast.List | ast.Tuple):
            stages = [min(_stages(project, item), default=Stage.UNKNOWN) for item in loop.iter.elts]
            has_branch = project.enclosing(node, ast.If) in set(ast.walk(loop))
            if len(set(stages)) > 1 and not has_branch:
                return [_Use(loop, stage) for stage in stages]
    return []


def _uses_in_call(project: Project, call: ast.Call, by_function: Stage) -> list[_Use]:
    """Return the passes that a call makes. There are several if one of its arguments takes several values."""
    by_argument = [stages for value in _passed(call) if (stages := _stages(project, value))]
    several = next((stages for stages in by_argument if len(set(stages)) > 1), None)
    if several:
        return _uses_in_loop(project, call) or [_Use(call, stage, is_ordered=False) for stage in several]
    found = {stages[0] for stages in by_argument}
    if len(found) == 1 or (found and by_function.is_evaluation):
        return [_Use(call, min(found))]
    loaders = [name for name in map(last_name, _passed(call)) if any(map(_LOADER_WORD.fullmatch, words_of(name)))]
    return [_Use(call, Stage.UNKNOWN, "" if found else " ".join(loaders))]


def _stages(project: Project, value: ast.AST, depth: int = _MAX_DEPTH) -> list[Stage]:
    """Return the stages of the data that an expression may stand for, or nothing if it seems not to be data."""
    if isinstance(value, ast.Tuple):
        return [stage for item in value.elts for stage in _stages(project, item, depth)][:1]
    is_text = isinstance(value, ast.Constant)
    name = str(value.value) if isinstance(value, ast.Constant) else last_name(value)
    others = [word for word in words_of(name) if stage_of(word) == Stage.UNKNOWN]
    is_data = any(map(_DATA_WORD.fullmatch, others)) or (not others and (is_text or "." not in ast.unparse(value)))
    if is_data and stage_of(name) != Stage.UNKNOWN:
        return [stage_of(name)]
    if depth == 0 or not isinstance(value, ast.Name):
        return []
    found = [known for known in definitions(project, value) if isinstance(known, ast.expr)]
    return [stage for known in found for stage in _stages(project, known, depth - 1)]


def _ends_with_wanted(project: Project, uses: list[_Use]) -> bool:
    """Return whether the passes are made in one order, and the last is on the best data and is never left out."""
    last = uses[-1]
    is_known = all(use.is_ordered and use.stage != Stage.UNKNOWN for use in uses)
    if not is_known or last.stage != min(use.stage for use in uses):
        return False
    scopes = {project.enclosing(use.node, ast.FunctionDef) or project.source_of(use.node).tree for use in uses}
    is_never_left_out = all(_branches(project, last.node) <= _branches(project, use.node) for use in uses)
    return len(scopes) == 1 and is_never_left_out


def _branches(project: Project, node: ast.AST) -> set[tuple[ast.If, bool]]:
    """Return the `if` statements that decide whether a node is reached, each with whether it is in the `else`."""
    path = [node, *project.ancestors(node)]
    return {(outer, inner in outer.orelse) for inner, outer in pairwise(path) if isinstance(outer, ast.If)}
