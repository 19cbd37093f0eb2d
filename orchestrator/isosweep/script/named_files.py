"""Tells whether the user has asked for a file, in the program's arguments or environment."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

_OPTION_FOR_INPUT = re.compile(r"resume|restore|init|(?<!down)load|from|start|pretrain|teacher", re.IGNORECASE)
"""A folder under any other option may be the one for outputs, in which a script looks for a run to resume."""
_ITEM = re.compile(r"""[^\s"',\[\]{}]+""")
"""One item of a list or of JSON."""


def is_named_by_user(file: str) -> bool:
    """Return whether some option gives this absolute path, or the end of it, or gives its folder as an input."""
    for option, value in _options():
        if _names(value, file) or (_OPTION_FOR_INPUT.search(option) and _names(value, os.path.dirname(file))):
            return True
    return False


def _options() -> Iterator[tuple[str, str]]:
    """Yield each name with its value, in each way that the command can be read. A file's name may have a `=` too."""
    for value in os.environ.values():
        yield "", value
    for previous, word in zip(["", *sys.argv], sys.argv):
        yield (previous if previous.startswith("-") and "=" not in previous else ""), word
        option, _, value = word.partition("=")
        yield option, value


def _names(value: str, path: str) -> bool:
    if os.path.basename(path) not in value:
        return False
    spellings = [os.path.normpath(os.path.expanduser(text)) for text in (value, *_ITEM.findall(value))]
    return any(path == os.path.abspath(spelling) or path.endswith(os.sep + spelling) for spelling in spellings)
