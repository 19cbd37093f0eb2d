"""Loads the page's templates, in which every value is escaped unless it is marked as safe."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from isosweep.analysis.formatting import format_number

_CODE = re.compile(r"`((?:sweep|method:|training:) [^`]*)`")
"""Matches a command or a key that one of our sentences quotes. Other backticks are part of a user's name."""


def read_asset(name: str) -> str:
    """Return the text of a file that lies in this package."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def load_template(name: str) -> jinja2.Template:
    """Return the template of that file name."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"format_value": _format_value, "split_code": _split_code}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(read_asset(name))


def _format_value(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str | float):
        return format_number(value)
    return json.dumps(value, ensure_ascii=False)


def _split_code(sentence: str) -> list[tuple[str, bool]]:
    """Split a sentence into pieces, and return each with whether it is code."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_CODE.split(sentence))]
