"""Writes JSON that a YAML parser reads with the same meaning, since many scripts load either with one."""

import json
import re
from typing import Any

_STRING_OR_BARE_EXPONENT = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\d.])(\d+)(e[-+]\d+)')


def as_json(value: Any, indent: int | None = None) -> str:
    """Return the value as JSON, with 1e-05 written as 1.0e-05. PyYAML takes a number without a point for text."""
    text = json.dumps(value, indent=indent)
    return _STRING_OR_BARE_EXPONENT.sub(lambda match: f"{match[1]}.0{match[2]}" if match[1] else match[0], text)
