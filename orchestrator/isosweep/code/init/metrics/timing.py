"""Tells from the loops and branches around a call when it prints or logs its value."""

import ast
import re

from isosweep.code.init.metrics.candidate import Timing
from isosweep.code.init.metrics.meaning import Stage, stage_of
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import last_name, statements_in
from isosweep.code.init.words import words_of

_LOGGING_SWITCH = re.compile(r"wandb|writer|tensorboard|\btb|_tb\b|track", re.IGNORECASE)
_BATCH_LOOP = re.compile(r"loader|batches|\bdl\b|_dl\b|_iter\b", re.IGNORECASE)
_BEFORE_TRAINING = re.compile(r"initial|untrained|baseline|before|resum\w+|restor\w+|loaded|loading|previous|prev|old")
_ON_IMPROVEMENT = re.compile(r"(de|in)creased|improved?|saving|saved|stopping")


def timing_of(project: Project, call: ast.Call, label: str, text: str = "") -> Timing:
    """Return when a call gives a value. `label` is the value's name, and `text` all the words that lead up to it."""
    if _is_per_batch(project, call, stage_of(label)):
        return Timing.PER_BATCH
    if any(map(_BEFORE_TRAINING.fullmatch, words_of(label))) or _precedes_training(project, call):
        return Timing.BEFORE_TRAINING
    words = words_of(text)
    if any(map(_BEFORE_TRAINING.fullmatch, words)) and not _is_in_loop(project, call):
        return Timing.BEFORE_TRAINING
    return Timing.ON_IMPROVEMENT if any(map(_ON_IMPROVEMENT.fullmatch, words)) else Timing.REGULAR


def logging_condition(project: Project, node: ast.AST) -> str | None:
    """Return the test of an `if` around the node that seems to switch a logger on, or None if there is none."""
    tests = [ast.unparse(ancestor.test) for ancestor in project.ancestors(node) if isinstance(ancestor, ast.If)]
    return next((test for test in tests if _LOGGING_SWITCH.search(test)), None)


def _is_per_batch(project: Project, node: ast.AST, stated: Stage) -> bool:
    """Return whether the node lies in a loop over batches. A validation amid the training batches does not count."""
    loops = [loop for loop in project.ancestors(node) if isinstance(loop, ast.For) and _is_over_batches(loop)]
    if not stated.is_evaluation:
        return bool(loops)
    function = project.enclosing(node, ast.FunctionDef)
    return any(
        stage_of(ast.unparse(loop.iter), function.name if function else "").is_evaluation and not _trains(loop)
        for loop in loops
    )


def _is_over_batches(loop: ast.For) -> bool:
    is_over_loaders = isinstance(loop.iter, ast.List | ast.Tuple) or "loader" in ast.unparse(loop.target)
    return bool(_BATCH_LOOP.search(ast.unparse(loop.iter))) and not is_over_loaders


def _trains(statement: ast.AST) -> bool:
    names = [last_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(name == "backward" or words_of(name)[:1] == ["train"] for name in names)


def _is_in_loop(project: Project, node: ast.AST) -> bool:
    """Return whether the node, or a call of the function around it, lies in a loop."""
    function = project.enclosing(node, ast.FunctionDef)
    nodes = [node, *(project.calls(function.name) if function else [])]
    return any(isinstance(outer, ast.For | ast.While) for inner in nodes for outer in project.ancestors(inner))


def _precedes_training(project: Project, call: ast.Call) -> bool:
    """Return whether the call is made once, and the loop that trains follows it."""
    if _is_in_loop(project, call):
        return False
    scope = project.enclosing(call, ast.FunctionDef) or project.source_of(call).tree
    loops = [
        loop
        for loop in statements_in(scope)
        if isinstance(loop, ast.For | ast.While)
        and (_trains(loop) or (isinstance(loop, ast.For) and "epoch" in ast.unparse(loop.target)))
    ]
    return bool(loops) and all(call.lineno < loop.lineno for loop in loops)
