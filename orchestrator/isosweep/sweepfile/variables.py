"""`${envvar:NAME}`, which is expanded on the machine that uses the value."""

import os
import re
from typing import Any

from isosweep.errors import InputError


def expanded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item) for item in value]
    return re.sub(r"\$\{envvar:(\w+)\}", _variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"The sweep uses {match[0]}, but {match[1]} is not set here. Export it, and start again.")
    return os.environ[match[1]]
