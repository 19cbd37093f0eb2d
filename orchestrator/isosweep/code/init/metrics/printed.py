"""Finds the metrics that a script prints, and makes the regular expression that reads each from its line."""

import re
from collections.abc import Iterator, Sequence

from isosweep.code.init.metrics.candidate import Candidate, Channel
from isosweep.code.init.metrics.data import data_of
from isosweep.code.init.metrics.formats import Field, Line, Piece, printed_lines
from isosweep.code.init.metrics.labels import is_unclear, label_of, stage_in_line, variable_of
from isosweep.code.init.metrics.meaning import NEGATIONS, Stage, goal_of, is_loss_term, is_measure
from isosweep.code.init.metrics.timing import timing_of
from isosweep.code.init.source.project import Project
from isosweep.code.init.words import words_of

NUMBER = r"([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))"
"""The group that reads a value. It takes `nan` and `inf`, so that a trial which diverges is seen to."""

_PADDED_SPEC = re.compile(r"[^.]*[1-9 ].*")
_WHOLE_WITH_COMMAS = re.compile(r".*,(d|\.0[fF%]|(\.\d+)?[gG])")
"""Matches a format that can give "1,234", which a trial does not read: in much of the world, that is a fraction."""
_COUNTER = re.compile(r"\w*(epoch|step|iter)\w*|[a-z]|it|ep", re.IGNORECASE)
_STAGE_NAMES = {Stage.VALIDATION: "val", Stage.TEST: "test", Stage.TRAINING: "train", Stage.UNKNOWN: ""}


def printed_metrics(project: Project) -> Iterator[Candidate]:
    """Yield a candidate for each printed value whose label, or else whose variable, names a loss or a score."""
    lines = list(printed_lines(project))
    examples = [_example(line.pieces) for line in lines]
    for line, example in zip(lines, examples, strict=True):
        for place, piece in enumerate(line.pieces):
            if isinstance(piece, Field) and (label := label_of(line.pieces, place)):
                others = [other for other in examples if other != example]
                yield _candidate(project, line, place, piece, label, others)


def _candidate(project: Project, line: Line, place: int, field: Field, label: str, other_lines: list[str]) -> Candidate:
    data = data_of(project, line.call, stage_in_line(line.pieces, place, label), line.label)
    text_before = " ".join(piece for piece in line.pieces[:place] if isinstance(piece, str))
    phrase = next(filter(is_measure, reversed(re.split(r"[:=\]]|\s-+\s", label))), label)
    measure = [word for word in words_of(label) if is_measure(word) or word in ("best", *NEGATIONS)] or words_of(label)

    patterns = _patterns(line, place, field)
    unique = [pattern for pattern in patterns if not any(re.search(pattern, other) for other in other_lines)]
    doubts = [] if unique else ["The pattern also matches another line that the script prints. Make it stricter."]
    if is_unclear(line.pieces, place, label):
        doubts.append("The line has several numbers and labels. Check that the pattern's group is on the right one.")
    if _WHOLE_WITH_COMMAS.fullmatch(field.spec):
        doubts.append("A number such as 1,234 is not read. Print the value with decimals, or without commas.")
    return Candidate(
        "_".join(filter(None, [_STAGE_NAMES[data.stage], *measure])),
        data.stage,
        Channel.PRINTED,
        project.place_of(line.call),
        goal_of(phrase),
        timing=timing_of(project, line.call, f"{variable_of(field)} {label}", text_before),
        mixing=data.mixing,
        is_loss_term=is_loss_term(phrase),
        pattern=unique[0] if unique else patterns[-1],
        pattern_doubts=tuple(doubts),
    )


def _patterns(line: Line, place: int, field: Field) -> list[str]:
    """Return patterns for a field, from the shortest to the strictest."""
    pieces = line.pieces
    padding = " *" if _PADDED_SPEC.fullmatch(field.spec) else ""
    tensor = "" if field.is_numeric else r"(?:tensor\()?"
    value = padding + tensor + _number_pattern(field.spec)
    if not any(isinstance(piece, str) and words_of(piece) for piece in pieces[:place]):
        return [_unlabelled_pattern(line, place, value)]

    whole_start = "".join(map(_piece_pattern, pieces[:place]))
    rest = (".*?" if tensor else "%? *") + "".join(map(_piece_pattern, pieces[place + 1 :])) + r"\s*$"
    start = whole_start.removeprefix(".*?")
    start = rf"\b{start}" if start[0].isalnum() else start
    if line.has_prefix:
        return [start + value, start + value + rest, rf"(?<![a-z] ){start}{value}"]
    return [start + value, f"^{whole_start}{value}", f"^{whole_start}{value}{rest}"]


def _number_pattern(spec: str) -> str:
    """Return the group for a value, with the commas or underscores that its format puts between thousands."""
    separator = re.search(r"[,_](?![<>^=])", spec)
    return NUMBER.replace(r"\d+", rf"\d+(?:{separator[0]}\d\d\d)*", 1) if separator else NUMBER


def _unlabelled_pattern(line: Line, place: int, value: str) -> str:
    """Return the pattern for a field with no words before it. It takes the whole line, whose fields must be numbers."""
    parts = [
        _piece_pattern(piece) if isinstance(piece, str) else r" *(?:[-+.,\de]+|nan|-?inf)" for piece in line.pieces
    ]
    parts[place] = value
    return (r"(?<!\S)" if line.has_prefix else "^") + "".join(parts) + r"\s*$"


def _piece_pattern(piece: Piece) -> str:
    if isinstance(piece, str):
        return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", piece).replace("\t", r"\s+")
    if _PADDED_SPEC.fullmatch(piece.spec):
        return r" *\S+ *" if piece.is_numeric else ".*?"
    return r"\S+" if piece.is_numeric or _COUNTER.fullmatch(variable_of(piece)) else ".*?"


def _example(pieces: Sequence[Piece]) -> str:
    """Return a line as it might be printed."""
    return "".join(piece if isinstance(piece, str) else "1" for piece in pieces)
