"""A program's command line, with W&B's macros.

`${envvar:NAME}`, which is expanded on the machine that uses the value.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isosweep.errors import InputError

_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")
DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
ENV = "/usr/bin/env"

_FORMS: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={value}"],
    "args_no_hyphens": lambda name, value: [f"{name}={value}"],
    "args_no_boolean_flags": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
    "args_no_equals": lambda name, value: [f"--{name}", str(value)],
    "args_append_hydra": lambda name, value: [f"+{name}={value}"],
    "args_override_hydra": lambda name, value: [f"++{name}={value}"],
    "args_dict": lambda name, value: [name],
}
MACROS = ("env", "interpreter", "program", *_FORMS, "args_json", "args_json_file")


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


def macro(item: object) -> str | None:
    """Its name, if the whole item has a macro's form."""
    found = re.fullmatch(r"(?s)\$\{(?!envvar:)(.*)\}", str(item))
    return found[1] if found else None


def command_line(items: Sequence[Any], program: str | None, config: Mapping[str, Any], json_file: str) -> list[str]:
    """Each item stays one argument, and no value is searched for macros. As in W&B, an unknown macro is left out."""
    macros = {
        "env": [ENV],
        "interpreter": ["python"],
        "program": [expanded(program or "", unset=str)],
        "args_json": [json.dumps(config)],
        "args_json_file": [json_file],
        **{name: [word for pair in config.items() for word in form(*pair)] for name, form in _FORMS.items()},
    }
    words: list[str] = []
    for item in items:
        name = macro(item)
        words += [expanded(str(item), unset=str)] if name is None else macros.get(name, [])
    return words
