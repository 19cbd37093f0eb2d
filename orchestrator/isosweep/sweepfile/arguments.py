"""Writes a parameter's value for a command line, in the syntax that the script's parser reads."""

import re
from enum import Enum, auto
from typing import Any

from isosweep.sweepfile.json_text import as_json

_PLAIN_WORD = re.compile(r"(?a)(?!\.[\d_])[A-Za-z_/.][\w/.+-]*")
_TYPED_WORDS = {"null", "true", "false", "inf", "nan", ".inf", ".nan", "yes", "no", "on", "off"}
"""The plain words that Hydra, or the YAML parser of `OmegaConf.from_cli`, would not take for text."""


class Parser(Enum):
    """Names the library that reads a program's arguments."""

    HYDRA = auto()
    JSONARGPARSE = auto()
    """LightningCLI's parser, which reads JSON, but text without quotes."""
    OTHER = auto()
    """Any other. It gets values as `str` gives them, and a group as one argument, as in W&B."""


def syntax_for(macro: str, parser: Parser) -> Parser:
    """Return the parser in whose syntax that macro writes values, for a program that has this one."""
    if macro.endswith("_hydra"):
        return Parser.HYDRA
    if macro == "args_no_hyphens":
        return parser
    return parser if parser is Parser.JSONARGPARSE and macro != "args_dict" else Parser.OTHER


def format_value(value: Any, syntax: Parser) -> str:
    """Return the text from which that parser gets the value."""
    if syntax is Parser.HYDRA:
        return _for_hydra(value)
    if syntax is Parser.JSONARGPARSE and (value is None or isinstance(value, list | dict)):
        return as_json(value)
    return str(value)


def _for_hydra(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_for_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_for_hydra, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if _PLAIN_WORD.fullmatch(value) and value.lower() not in _TYPED_WORDS:
        return value
    quote = '"' if "'" in value else "'"
    # Hydra reads a backslash as an escape only where a run of them comes before a quote.
    escaped = re.sub(rf"(\\*)({quote}|\Z)", lambda match: 2 * match[1] + ("\\" + quote if match[2] else ""), value)
    return f"{quote}{escaped}{quote}"
