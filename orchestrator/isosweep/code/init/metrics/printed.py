"""Finds the metrics that a script prints, and makes the regular expression that reads each from its line."""

import ast
import re
from collections.abc import Iterator, Sequence

from isosweep.code.init.metrics.candidate import (
    Candidate,
    Channel,
    Stage,
    function_name,
    goal_of,
    is_in_batch_loop,
    stage_of,
)
from isosweep.code.init.metrics.formats import Field, Line, Piece, printed_lines
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import last_name
from isosweep.code.init.words import words_of

NUMBER = r"([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))"
"""The group that reads a value. It takes `nan` and `inf`, so that a trial which diverges is seen to."""

_NUMERIC_SPEC = re.compile(r".*(\.\d+|[deEfFgG%])")
_PADDED_SPEC = re.compile(r"[^.]*[1-9 ].*")
_COUNTER = re.compile(r"\w*(epoch|step|iter)\w*|[a-z]|it|ep", re.IGNORECASE)
_NOT_LAST_IN_A_LABEL = frozenset({"epoch", "step", "iter", "iteration", "from", "for", "by", "function", "fn", "type"})
"""A field after one of these words is not the metric, as in "best loss at epoch 3"."""
_STAGE_NAMES = {Stage.VALIDATION: "val", Stage.TEST: "test", Stage.TRAINING: "train", Stage.UNKNOWN: ""}


def printed_metrics(project: Project) -> Iterator[Candidate]:
    """Yield a candidate for each printed value whose label, or else whose variable, names a loss or a score."""
    lines = list(printed_lines(project))
    examples = [_example(line.pieces) for line in lines]
    for line, example in zip(lines, examples, strict=True):
        for place, piece in enumerate(line.pieces):
            if isinstance(piece, Field) and (label := _label(line.pieces, place)):
                others = [other for other in examples if other != example]
                yield _candidate(project, line, place, label, others)


def _candidate(project: Project, line: Line, place: int, label: str, other_lines: list[str]) -> Candidate:
    text_before = " ".join(piece for piece in line.pieces[:place] if isinstance(piece, str))
    stated_stage = stage_of(label, _variable(line.pieces[place]), text_before)
    stage = stage_of(function_name(project, line.call)) if stated_stage == Stage.UNKNOWN else stated_stage
    is_about_evaluation = stage_of(label, _variable(line.pieces[place])) in (Stage.VALIDATION, Stage.TEST)
    measure = [word for word in words_of(label) if goal_of(word) or word == "best"] or words_of(label)

    patterns = _patterns(line, place)
    unique = [pattern for pattern in patterns if not any(re.search(pattern, other) for other in other_lines)]
    return Candidate(
        "_".join(filter(None, [_STAGE_NAMES[stage], *measure])),
        stage,
        Channel.PRINTED,
        project.place_of(line.call),
        goal_of(label),
        is_per_batch=is_in_batch_loop(project, line.call) and not is_about_evaluation,
        pattern=unique[0] if unique else patterns[-1],
        is_ambiguous=not unique,
    )


def _label(pieces: Sequence[Piece], place: int) -> str | None:
    """Return the words that say which metric a field is, or None if it is no metric."""
    before = _text_at(pieces, place - 1)
    if before.endswith("/") or _text_at(pieces, place + 1) == "/":  # A count, as in "Accuracy: 91/100 (91%)".
        return None
    if before.strip() == "(" and _text_at(pieces, place - 3) == "/":
        before = _text_at(pieces, place - 5)
    label = re.split(r"[,;|\t]", before)[-1]
    variable = _variable(pieces[place])
    words = words_of(label)
    if words and words[-1] in _NOT_LAST_IN_A_LABEL:
        return None
    if not goal_of(label):
        is_unlabelled = not words or stage_of(words[-1]) != Stage.UNKNOWN
        return f"{label} {variable}" if is_unlabelled and goal_of(variable) and not _is_failure(variable) else None
    if _NUMERIC_SPEC.fullmatch(_spec(pieces[place])):
        return label
    is_named_last = goal_of(words[-1]) or words[-1] == "is" or stage_of(" ".join(words[-2:])) != Stage.UNKNOWN
    return label if (is_named_last or goal_of(variable)) and not _is_failure(label) else None


def _is_failure(text: str) -> bool:
    """Return whether an "error" in a text seems to be an exception, since no stage is named with it."""
    return not {"err", "error"}.isdisjoint(words_of(text)) and stage_of(text) == Stage.UNKNOWN


def _spec(piece: Piece) -> str:
    return piece.spec if isinstance(piece, Field) else ""


def _text_at(pieces: Sequence[Piece], place: int) -> str:
    piece = pieces[place] if 0 <= place < len(pieces) else ""
    return piece if isinstance(piece, str) else ""


def _variable(piece: Piece) -> str:
    """Return the names in a field's expression, as "val_loss item" for `val_loss.item()`."""
    if isinstance(piece, str) or piece.expression is None:
        return ""
    names = [last_name(node) for node in ast.walk(piece.expression) if not isinstance(node, ast.Call)]
    return " ".join(name for name in reversed(names) if name and name not in ("len", "str", "round", "float"))


def _patterns(line: Line, place: int) -> list[str]:
    """Return patterns for a field, from the shortest to the strictest."""
    pieces = line.pieces
    spec = _spec(pieces[place])
    padding = " *" if _PADDED_SPEC.fullmatch(spec) else ""
    tensor = "" if _NUMERIC_SPEC.fullmatch(spec) else r"(?:tensor\()?"
    value = padding + tensor + NUMBER
    if not any(isinstance(piece, str) and words_of(piece) for piece in pieces[:place]):
        return [_unlabelled_pattern(line, place, value)]

    whole_start = "".join(map(_piece_pattern, pieces[:place]))
    rest = (".*?" if tensor else "%? *") + "".join(map(_piece_pattern, pieces[place + 1 :])) + r"\s*$"
    start = whole_start.removeprefix(".*?")
    start = rf"\b{start}" if start[0].isalnum() else start
    if line.has_prefix:
        return [start + value, start + value + rest, rf"(?<![a-z] ){start}{value}"]
    return [start + value, f"^{whole_start}{value}", f"^{whole_start}{value}{rest}"]


def _unlabelled_pattern(line: Line, place: int, value: str) -> str:
    """Return the pattern for a field with no words before it. It takes the whole line, whose fields must be numbers."""
    parts = [_piece_pattern(piece) if isinstance(piece, str) else r" *(?:[-+.\de]+|nan|-?inf)" for piece in line.pieces]
    parts[place] = value
    return (r"(?<!\S)" if line.has_prefix else "^") + "".join(parts) + r"\s*$"


def _piece_pattern(piece: Piece) -> str:
    if isinstance(piece, str):
        return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", piece).replace("\t", r"\s+")
    if _PADDED_SPEC.fullmatch(piece.spec):
        return r" *\S+ *" if _NUMERIC_SPEC.fullmatch(piece.spec) else ".*?"
    return r"\S+" if _NUMERIC_SPEC.fullmatch(piece.spec) or _COUNTER.fullmatch(_variable(piece)) else ".*?"


def _example(pieces: Sequence[Piece]) -> str:
    """Return a line as it might be printed."""
    return "".join(piece if isinstance(piece, str) else "1" for piece in pieces)
