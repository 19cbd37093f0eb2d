"""Writes a drafted sweep as commented YAML. The user's text stays a value or a comment, whatever it holds."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from isosweep.code.frameworks import Framework
from isosweep.code.init.draft import Draft
from isosweep.code.init.metrics.candidate import Mixing, Timing
from isosweep.code.init.parameters import list_names
from isosweep.sweepfile import command
from isosweep.sweepfile.json_text import as_json
from isosweep.sweepfile.yaml_reader import parse_document

RUN_CAP = 20

_WIDTH = 118
_PLAIN_TEXT = re.compile(r"(?a)-{0,2}[A-Za-z_/][\w./=+-]*")
_TRAINER_COMMENTS = {
    Framework.LIGHTNING: "cuts each batch to fit the machine, and resumes trials",
    Framework.HUGGING_FACE: "cuts each batch to fit the machine, and resumes trials",
    Framework.OWN_LOOP: "cuts the model's calls to fit the machine",
}


def file_text(draft: Draft) -> str:
    """Return the text of the sweep file. Each doubt is a comment that begins with TODO, above the key in question."""
    lines = [
        *_comments([f"A sweep of {draft.script}, from `sweep init`.", *draft.notes]),
        _line("program", draft.program),
        *_todos(draft.command_doubts),
        *([] if draft.command == list(command.DEFAULT) else _command_lines(draft.command)),
        _method_line(draft),
        _line("run_cap", RUN_CAP, "how many trials to start"),
        *([] if draft.seed is None else [_line("seed", draft.seed, "SWEEP_SEED, which `sweep repeat` varies")]),
        *_todos(draft.metric_doubts),
        *_metric_lines(draft),
        *_todos(draft.parameter_doubts),
        "parameters:",
        *("  " + _line(*entry) for entry in draft.parameters),
    ]
    if draft.framework:
        lines.append(_line("training", {"replace_trainer": True}, _TRAINER_COMMENTS[draft.framework]))
    return "\n".join(lines) + "\n"


def _command_lines(items: list[str]) -> list[str]:
    one_line = _line("command", items)
    return [one_line] if len(one_line) <= _WIDTH else ["command:", *(f"  - {_value(item)}" for item in items)]


def _method_line(draft: Draft) -> str:
    if not draft.metrics:
        return _line("method", "random")
    if draft.metrics[0].mixing is Mixing.WANTED_LAST:
        return _line("method", "bayes", "only the last value is sure to be the metric, so each trial runs to its end")
    if draft.can_resume:
        return _line("method", "freeze_thaw", "pauses the trials that fall behind")
    return _line("method", "bayes", "the script is not seen to resume, so each trial runs to its end")


def _metric_lines(draft: Draft) -> Iterator[str]:
    if not draft.metrics:
        yield "# metric: {name: val_loss, goal: minimize}"
        return
    metric, *others = draft.metrics
    yield "metric:"
    yield "  " + _line("name", metric.name, f"from {metric.origin}")
    yield "  " + _line("goal", metric.goal or "minimize")
    if metric.mixing is Mixing.WANTED_LAST:
        yield "  " + _line("summary", "last", "the script gives it for other data too, but for this data last")
    elif metric.timing is Timing.PER_BATCH:
        yield "  " + _line("summary", "last")
    if metric.pattern:
        yield "  " + _line("pattern", metric.pattern, "reads the printed line")
    names = [f"{other.name} (printed at {other.origin})" if other.pattern else other.name for other in others]
    for line in _comments([f"Other candidates: {list_names(names)}."] if names else []):
        yield "  " + line


def _line(key: str, value: Any, comment: str = "") -> str:
    return f"{_value(key)}: {_value(value)}" + (f"  # {_printable(comment)}" if comment else "")


def _todos(doubts: list[str]) -> list[str]:
    return _comments([f"TODO: {doubt}" for doubt in doubts])


def _comments(sentences: list[str]) -> list[str]:
    options: dict[str, Any] = {"width": _WIDTH, "break_on_hyphens": False, "break_long_words": False}
    return [f"# {line}" for sentence in sentences for line in textwrap.wrap(_printable(sentence), **options)]


def _printable(text: str) -> str:
    """Return the text without any character that could end a comment's line."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _value(value: Any) -> str:
    """Return a value in YAML's flow style."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)}: {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, float):
        return as_json(value)
    if not isinstance(value, str) or not value.isprintable():
        return json.dumps(value)
    if _PLAIN_TEXT.fullmatch(value) and parse_document(value, "").values == value:
        return value
    is_easier_in_double_quotes = "\\" not in value and '"' not in value
    return f'"{value}"' if is_easier_in_double_quotes else "'" + value.replace("'", "''") + "'"
