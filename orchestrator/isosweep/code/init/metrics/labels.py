"""Finds the words of a printed line that say which metric each of its fields is."""

import ast
import re
from collections.abc import Sequence

from isosweep.code.init.metrics.formats import Field, Piece
from isosweep.code.init.metrics.meaning import Stage, is_measure, stage_of
from isosweep.code.init.source.syntax import last_name
from isosweep.code.init.words import words_of

_NOT_LAST_IN_A_LABEL = frozenset({"epoch", "step", "iter", "iteration", "from", "for", "by", "function", "fn", "type"})
"""A field after one of these words is not the metric, as in "best loss at epoch 3"."""
_BETWEEN_VALUES = re.compile(r"%?[\s/,|]+")
_LIST_SEPARATOR = re.compile(r"\s*[/,|&]\s*|\s+(?:and|vs\.?)\s+")
_ARROW = re.compile(r"%?\s*(-+>|=>|→)\s*")
_STAGE_AFTER = re.compile(r"%?\s*(\(\w+\)|on (the )?\w+)")


def label_of(pieces: Sequence[Piece], place: int) -> str | None:
    """Return the words that say which metric a field is, or None if it is no metric."""
    if label := _label_from_list(pieces, place):
        return label
    before, after = text_at(pieces, place - 1), text_at(pieces, place + 1)
    if before.endswith("/") or after == "/":  # A count, as in "Accuracy: 91/100 (91%)".
        return None
    if _ARROW.fullmatch(after) and place + 2 < len(pieces):  # The old value, as in "loss: 0.5 --> 0.4".
        return None
    if _ARROW.fullmatch(before):
        before = text_at(pieces, place - 3)
    elif before.strip() == "(" and text_at(pieces, place - 3) == "/":
        before = text_at(pieces, place - 5)
    elif place > 1:
        before = before.removeprefix(_stage_after(before))
    label = _own_label(re.split(r"[,;|\t]", before)[-1], pieces[place])
    return label and label + _stage_after(after)


def stage_in_line(pieces: Sequence[Piece], place: int, label: str) -> Stage:
    """Return the stage that a field's label, its variable or the heading of its line names."""
    stated = stage_of(label, variable_of(pieces[place]))
    if stated != Stage.UNKNOWN:
        return stated
    texts = [piece for piece in pieces[:place] if isinstance(piece, str) and stage_of(piece) != Stage.UNKNOWN]
    if not texts:
        return Stage.UNKNOWN
    # In "val acc: 0.9 | loss: 0.1", "val" belongs to the accuracy. In "Test set: loss 0.1, acc 0.9", it is a heading.
    phrase = next(part for part in reversed(re.split(r"[:,;|\t\]-]", texts[-1])) if stage_of(part) != Stage.UNKNOWN)
    return Stage.UNKNOWN if stage_of(phrase).is_evaluation and is_measure(phrase) else stage_of(phrase)


def is_unclear(pieces: Sequence[Piece], place: int, label: str) -> bool:
    """Return whether the label may be that of another number in the line."""
    phrase = label.rstrip(":= ").rpartition(":")[2]
    stages = {stage_of(word) for word in words_of(phrase)} - {Stage.UNKNOWN}
    has_second_value = bool(_BETWEEN_VALUES.fullmatch(text_at(pieces, place + 1))) and place + 2 < len(pieces)
    are_labels_after = is_measure(text_at(pieces, len(pieces) - 1)) and not re.search(r"[:=]", label)
    return are_labels_after or (len(stages) > 1 and has_second_value)


def text_at(pieces: Sequence[Piece], place: int) -> str:
    """Return a piece if it is text, and else ""."""
    piece = pieces[place] if 0 <= place < len(pieces) else ""
    return piece if isinstance(piece, str) else ""


def variable_of(piece: Piece) -> str:
    """Return the names in a field's expression, as "val_loss item" for `val_loss.item()`."""
    if isinstance(piece, str) or piece.expression is None:
        return ""
    names = [last_name(node) for node in ast.walk(piece.expression) if not isinstance(node, ast.Call)]
    return " ".join(name for name in reversed(names) if name and name not in ("len", "str", "round", "float"))


def _own_label(label: str, piece: Piece) -> str | None:
    """Return the text before a field, with the field's variable if that is needed to name a metric."""
    variable = variable_of(piece)
    words = words_of(label)
    if words and words[-1] in _NOT_LAST_IN_A_LABEL:
        return None
    if not is_measure(label):
        is_unlabelled = not words or stage_of(words[-1]) != Stage.UNKNOWN
        return f"{label} {variable}" if is_unlabelled and is_measure(variable) and not _is_failure(variable) else None
    if isinstance(piece, Field) and piece.is_numeric:
        return label
    is_named_last = is_measure(words[-1]) or words[-1] == "is" or stage_of(" ".join(words[-2:])) != Stage.UNKNOWN
    return label if (is_named_last or is_measure(variable)) and not _is_failure(label) else None


def _label_from_list(pieces: Sequence[Piece], place: int) -> str | None:
    """Return a field's label where one text names several values in turn, as in "Train/Val loss: 0.1 / 0.9"."""
    first = last = place
    while first > 1 and _BETWEEN_VALUES.fullmatch(text_at(pieces, first - 1)):
        first -= 2
    while last + 2 < len(pieces) and _BETWEEN_VALUES.fullmatch(text_at(pieces, last + 1)):
        last += 2
    count = (last - first) // 2 + 1
    items = _LIST_SEPARATOR.split(text_at(pieces, first - 1))[-count:]
    if count == 1 or len(items) < count:
        return None
    item = items[(place - first) // 2]
    measures = [word for word in words_of(" ".join(items)) if is_measure(word)]
    if all(stage_of(other) != Stage.UNKNOWN for other in items) and measures:
        return item if is_measure(item) else f"{item} {measures[-1]}"
    if all(map(is_measure, items)):
        stages = [word for word in words_of(items[0]) if stage_of(word) != Stage.UNKNOWN]
        return " ".join([*stages[-1:], item])
    return None


def _stage_after(text: str) -> str:
    """Return the start of a text if it gives the stage of the value before it, as "(val)" does, and else ""."""
    match = _STAGE_AFTER.match(text)
    is_next_label = match is not None and is_measure(text[match.end() :].strip().partition(" ")[0])
    return match[0] if match and stage_of(match[0]) != Stage.UNKNOWN and not is_next_label else ""


def _is_failure(text: str) -> bool:
    """Return whether an "error" in a text seems to be an exception, since no stage is named with it."""
    return not {"err", "error"}.isdisjoint(words_of(text)) and stage_of(text) == Stage.UNKNOWN
