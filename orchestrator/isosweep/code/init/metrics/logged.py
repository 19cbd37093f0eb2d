"""Finds the metrics that a script passes to Lightning, W&B, TensorBoard or `isosweep.report`."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from isosweep.code.frameworks import Framework
from isosweep.code.init.metrics.candidate import Candidate, Channel
from isosweep.code.init.metrics.data import data_of
from isosweep.code.init.metrics.meaning import goal_of, is_loss_term, stage_of
from isosweep.code.init.metrics.timing import logging_condition, timing_of
from isosweep.code.init.source.constants import texts_of, value_of
from isosweep.code.init.source.names import definitions, full_name, library_calls, resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name, receiver, statements_in

_MAX_DEPTH = 5


def logged_metrics(project: Project, framework: Framework | None) -> Iterator[Candidate]:
    """Yield a candidate for each name that is logged in a way that reaches a sweep."""
    for call in library_calls(project, "isosweep", "report"):
        names = [keyword.arg for keyword in call.keywords if keyword.arg] + dict_keys(project, argument(call, "", 0))
        for name in names or [last_name(argument(call, "", 0)) or "value"]:
            yield _candidate(project, call, name, Channel.REPORTED)
    for call, name in (*_wandb_names(project), *_tensorboard_names(project)):
        yield _candidate(project, call, name, Channel.LOGGED)
    if framework is Framework.LIGHTNING:
        for call, name in _lightning_names(project):
            yield _candidate(project, call, name, Channel.LOGGED)


@lru_cache(maxsize=2**12)
def dict_keys(project: Project, node: ast.AST | None, depth: int = _MAX_DEPTH) -> list[str]:
    """Return the keys that can be seen to be in a dict: where it is written, returned, or given further items."""
    if node is None or depth == 0:
        return []

    def keys_of(*nodes: ast.AST | None) -> list[str]:
        return list(dict.fromkeys(key for inner in nodes for key in dict_keys(project, inner, depth - 1)))

    match node:
        case ast.Dict(keys=keys, values=values):
            unpacked = [value for key, value in zip(keys, values, strict=True) if key is None]
            return [text for key in keys for text in texts_of(project, key)] + keys_of(*unpacked)
        case ast.BinOp(op=ast.BitOr(), left=left, right=right):
            return keys_of(left, right)
        case ast.FunctionDef():
            return keys_of(*(found.value for found in statements_in(node) if isinstance(found, ast.Return)))
        case ast.Call(keywords=keywords) if last_name(node) in ("dict", "OrderedDict"):
            return [keyword.arg for keyword in keywords if keyword.arg]
        case ast.Call() if last_name(node) in ("MetricCollection", "clone"):
            members = keys_of(receiver(node) if last_name(node) == "clone" else argument(node, "metrics", 0))
            return [f"{value_of(project, argument(node, 'prefix')) or ''}{name}" for name in members]
        case ast.Call():
            return keys_of(receiver(node) if last_name(node) == "compute" else node.func)
    added, merged = _additions(project, node) if isinstance(node, ast.Name) else ([], [])
    return keys_of(*definitions(project, node), *merged) + added


def _additions(project: Project, variable: ast.Name) -> tuple[list[str], list[ast.expr]]:
    """Return the keys of `variable[key] = ...` near this use of the variable, and the dicts that it is updated with."""
    keys, merged = [], []
    for node in ast.walk(project.enclosing(variable, ast.FunctionDef) or project.source_of(variable).tree):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=key, ctx=ast.Store()) if name == variable.id:
                keys += texts_of(project, key)
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="update")) if name == variable.id:
                merged += node.args
    return keys, merged


def _candidate(project: Project, call: ast.Call, name: str, channel: Channel) -> Candidate:
    data = data_of(project, call, stage_of(name), _filled_in(project, call, name))
    return Candidate(
        name,
        data.stage,
        channel,
        project.place_of(call),
        goal_of(name),
        timing=timing_of(project, call, name),
        mixing=data.mixing,
        is_loss_term=is_loss_term(name),
        condition=logging_condition(project, call),
    )


def _filled_in(project: Project, call: ast.Call, name: str) -> str:
    """Return the part of a name that is not written out near the call, as "val" of `f"{stage}/loss"`."""
    fixed = set()
    for node in ast.walk(project.enclosing(call, ast.FunctionDef) or call):
        if isinstance(node, ast.keyword) and node.arg == name:
            fixed.add(name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_template = isinstance(next(project.ancestors(node)), ast.JoinedStr | ast.BinOp | ast.Attribute)
            if is_template or node.value == name:
                fixed.update(re.split(r"%s|\{\}", node.value))
    for text in sorted(fixed - {""}, key=len, reverse=True):
        name = name.replace(text, " ")
    return name.strip()


def _wandb_names(project: Project) -> Iterator[tuple[ast.Call, str]]:
    """Yield what goes to `wandb.log`, to a run's `log`, or to the loggers of Accelerate and Lightning."""
    inits = library_calls(project, "wandb", "init")
    for call in project.calls("log", "log_metrics"):
        owner = receiver(call)
        is_wandb = full_name(project, call.func).startswith("wandb.") or resolved(project, owner) in inits
        is_tracker = last_name(owner) in ("run", "wandb", "wandb_run", "experiment", "accelerator", "wandb_logger")
        if is_wandb or is_tracker:
            for name in dict_keys(project, argument(call, "data", 0)):
                yield call, name


def _tensorboard_names(project: Project) -> Iterator[tuple[ast.Call, str]]:
    for call in project.calls("add_scalar"):
        for name in texts_of(project, argument(call, "tag", 0)):
            yield call, name


def _lightning_names(project: Project) -> Iterator[tuple[ast.Call, str]]:
    has_wandb_logger = b"WandbLogger" in project.text
    for call in project.calls("log", "log_dict"):
        if last_name(receiver(call)) not in ("self", "pl_module"):
            continue
        if last_name(call) == "log":
            names = texts_of(project, argument(call, "name", 0))
        else:
            names = dict_keys(project, argument(call, "dictionary", 0))
        # Lightning gives a logger two names for a value that it logs both at each step and for the epoch.
        is_logged_twice = all(value_of(project, argument(call, key)) for key in ("on_step", "on_epoch"))
        for name in names:
            yield call, f"{name}_epoch" if is_logged_twice and has_wandb_logger else name
