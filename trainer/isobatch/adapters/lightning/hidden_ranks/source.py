"""Reads a script's source, to see what it does with the rank, world size or gathered tensor that it has asked for."""

import ast
import linecache
import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType

_WORLD_SIZE = r"world|replicas|\bws\b|n(um)?_?(gpus|devices|processes|procs|shards)"
_WORLD_SIZE_TEST = re.compile(rf"({_WORLD_SIZE})\w*(\(\))? (==|!=|>=?|<=?) [12]\b")
_RANK_AXIS_REMOVAL = re.compile(
    r"flatten\(((start_dim=)?0, (end_dim=)?|end_dim=)1\)"
    r"|\.shape\[2:\]"
    r"|all_gather\(.*\)\.(sum|mean|unbind)\((dim=)?0\)"
    r"|cat\((list|tuple)\([\w.]*all_gather\("
)

_parents: dict[ast.AST, ast.AST] = {}
"""The parent of each node in the files that have been parsed."""


class RankUse(Enum):
    """Says what a script reads its rank for."""

    GUARD = auto()
    """The script leaves a job to one rank, as in `if rank == 0`."""
    SHARE = auto()
    """The script finds its share, as in `rows[rank::world_size]`, `seed + rank` or `Sampler(data, size, rank)`."""
    UNKNOWN = auto()


def node_of(frame: FrameType) -> ast.AST | None:
    """Return the call or attribute that the frame is evaluating, or None if its source cannot be had."""
    return _find_node(frame.f_code, frame.f_lasti, frame.f_code.co_filename)


def is_returned(node: ast.AST | None) -> bool:
    """Return whether the script does nothing with the node's value but return it."""
    return node is not None and isinstance(_parents[_passed_on(node)], ast.Return)


def removes_rank_axis(node: ast.AST | None) -> bool:
    """Return whether the node's function merges or reduces a first axis, as code that follows `all_gather` does."""
    return bool(_RANK_AXIS_REMOVAL.search(_function_text(node)))


@cache
def rank_use(node: ast.AST | None) -> RankUse:
    """Return what the script does with the rank that the node reads."""
    uses = set() if node is None else set(map(_use_of, _readers(_passed_on(node))))
    uses.discard(RankUse.UNKNOWN)
    return uses.pop() if len(uses) == 1 else RankUse.UNKNOWN


@cache
def guards_barrier(node: ast.AST | None) -> bool:
    """Return whether the node reads a world size that only decides if a barrier or a broadcast is needed."""
    if node is None or not re.search(_WORLD_SIZE, ast.unparse(node)):
        return False
    readers = list(_readers(_passed_on(node)))
    return bool(readers) and all(map(_decides_only_on_barrier, readers))


@cache
def tests_world_size(node: ast.AST | None) -> bool:
    """Return whether the node's function asks if there are several devices, other than to guard a barrier."""
    nodes = () if node is None else ast.walk(_enclosing(node, ast.FunctionDef))
    tests = [each for each in nodes if isinstance(each, ast.Compare) and _WORLD_SIZE_TEST.search(ast.unparse(each))]
    return not all(_decides_only_on_barrier(test.left) for test in tests)


def _decides_only_on_barrier(node: ast.AST) -> bool:
    """Return whether an `if` compares the node with a constant, to run or skip a barrier or broadcast and no gather."""
    statement = _enclosing(node, ast.If)
    if not isinstance(statement, ast.If) or node not in ast.walk(statement.test) or _use_of(node) is not RankUse.GUARD:
        return False
    leaves_early = isinstance(statement.body[0], ast.Return)
    text = _function_text(statement) if leaves_early else ast.unparse(statement)
    return bool(re.search("barrier|broadcast", text)) and not re.search("gather|reduce", text)


def _readers(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node, or if it is assigned to a variable or an attribute, each place that reads that."""
    target = _target_of(node)
    if target is None:
        yield node
        return
    scope = _enclosing(node, ast.FunctionDef if isinstance(target, ast.Name) else ast.ClassDef)
    for other in ast.walk(scope):
        is_read = isinstance(other, ast.Name | ast.Attribute) and isinstance(other.ctx, ast.Load)
        if is_read and ast.unparse(other) == ast.unparse(target):
            yield other


def _target_of(node: ast.AST) -> ast.AST | None:
    """Return what the node is assigned to, also in `rank, size = ...`."""
    parent = _parents[node]
    if isinstance(parent, ast.Assign):
        return parent.targets[0]
    if isinstance(parent, ast.AnnAssign):
        return parent.target
    if isinstance(parent, ast.Tuple) and isinstance(targets := _target_of(parent), ast.Tuple):
        pairs = zip(parent.elts, targets.elts, strict=False)
        return next((target for value, target in pairs if value is node), None)
    return None


def _use_of(node: ast.AST) -> RankUse:
    match _parents[node]:
        case ast.If() | ast.UnaryOp(op=ast.Not()):
            return RankUse.GUARD
        case ast.Compare(left=left, comparators=[right]):
            other = right if left is node else left
            if isinstance(other, ast.Constant | ast.Tuple | ast.List | ast.Set):
                return RankUse.GUARD
            return RankUse.SHARE if isinstance(other, ast.BinOp) else RankUse.UNKNOWN
        case ast.BinOp(op=ast.Mod()):  # It formats a text, or finds the rank within a machine.
            return RankUse.UNKNOWN
        case ast.BinOp() | ast.Slice() | ast.Subscript():
            return RankUse.SHARE
        case ast.keyword() as keyword:
            return _use_of(keyword)
        case ast.Call(args=args, keywords=keywords):
            others = [ast.unparse(each) for each in (*args, *keywords) if each is not node]
            return RankUse.SHARE if re.search(_WORLD_SIZE, " ".join(others)) else RankUse.UNKNOWN
    return RankUse.UNKNOWN


def _passed_on(node: ast.AST) -> ast.AST:
    """Return the outermost expression that has the node's value, as `int(node) if is_ready else 0` does."""
    match parent := _parents[node]:
        case ast.IfExp(test=test) if test is not node:
            return _passed_on(parent)
        case ast.Call(func=ast.Name(id="int")):
            return _passed_on(parent)
    return node


@cache
def _function_text(node: ast.AST | None) -> str:
    return "" if node is None else ast.unparse(_enclosing(node, ast.FunctionDef))


def _enclosing(node: ast.AST, kind: type) -> ast.AST:
    """Return the innermost node of that kind around this one, or else the whole file."""
    while node in _parents and not isinstance(node, kind):
        node = _parents[node]
    return node


@cache
def _find_node(code: CodeType, instruction: int, file: str) -> ast.AST | None:
    """Return the call or attribute that an instruction evaluates, or None if the source cannot be had.

    `file` is a part of the cache's key, since code objects from different files may be equal.
    """
    _, last_line, _, last_column = list(code.co_positions())[instruction // 2]
    return _nodes_by_end(file).get((last_line, last_column))


@cache
def _nodes_by_end(file: str) -> dict[tuple[int | None, int | None], ast.AST]:
    """Return the file's calls and attributes, by the line and column at which each ends."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has been edited since it was loaded.
        return {}
    nodes = list(ast.walk(tree))
    _parents.update((child, node) for node in nodes for child in ast.iter_child_nodes(node))
    return {
        (node.end_lineno, node.end_col_offset): node for node in nodes if isinstance(node, ast.Call | ast.Attribute)
    }
