"""`${envvar:NAME}`, which is expanded on the machine that uses the value."""

import os
import re
from collections.abc import Callable
from typing import Any

from isosweep.errors import InputError

_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


def _refuse(name: str) -> str:
    raise InputError(f"The sweep uses ${{envvar:{name}}}, but {name} is not set here. Export it, and start again.")


def expanded(value: Any, unset: Callable[[str], str] = _refuse) -> Any:
    """`unset` gives the text for a variable that is not set, from its name."""
    if isinstance(value, dict):
        return {key: expanded(item, unset) for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, unset) for item in value]
    if not isinstance(value, str):
        return value
    return _VARIABLE.sub(lambda found: os.environ[found[1]] if found[1] in os.environ else unset(found[1]), value)


def unset_in(text: str) -> list[str]:
    return [name for name in dict.fromkeys(_VARIABLE.findall(text)) if name not in os.environ]
