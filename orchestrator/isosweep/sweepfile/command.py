"""Expands W&B's macros in a program's command line, and `${envvar:NAME}` in any value.

Environment variables are expanded on the machine that uses the value, so they may differ between agents.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from isosweep.errors import InputError

DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
"""The command of a sweep file that has none."""
ENV = "/usr/bin/env"
"""What `${env}` expands to."""

FUNCTION_MODULE = "isosweep_function"
"""The shipped module through which a trial runs the function that `isosweep.launch` was given."""

_ENVVAR = re.compile(r"\$\{envvar:(\w+)\}")
_MACRO = re.compile(r"(?s)\$\{(?!envvar:)(.*)\}")


def _format_as_flag(name: str, value: Any) -> list[str]:
    """Return `--name` for true, nothing for false, and `--name=value` for any other value."""
    if not isinstance(value, bool):
        return [f"--{name}={value}"]
    return [f"--{name}"] if value else []


_ARGUMENT_FORMATS: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={value}"],
    "args_no_hyphens": lambda name, value: [f"{name}={value}"],
    "args_no_boolean_flags": _format_as_flag,
    "args_no_equals": lambda name, value: [f"--{name}", str(value)],
    "args_append_hydra": lambda name, value: [f"+{name}={value}"],
    "args_override_hydra": lambda name, value: [f"++{name}={value}"],
    "args_dict": lambda name, value: [name],
}
"""For each macro that lists the parameters, the arguments that one parameter becomes."""
MACROS = ("env", "interpreter", "program", *_ARGUMENT_FORMATS, "args_json", "args_json_file")


def command_line(items: Sequence[Any], program: str | None, config: Mapping[str, Any], json_file: str) -> list[str]:
    """Return the arguments that start a trial, from the items of a sweep's `command` and the trial's `config`.

    An item that is not a macro stays one argument, and no parameter's value is searched for macros. As in W&B, an
    unknown macro is left out, and an environment variable that is not set expands to its own name.
    """
    expansions = {
        "env": [ENV],
        "interpreter": ["python"],
        "program": [expanded(program or "", unset=str)],
        "args_json": [json.dumps(config)],
        "args_json_file": [json_file],
    }
    for macro, format_parameter in _ARGUMENT_FORMATS.items():
        expansions[macro] = []
        for name, value in config.items():
            expansions[macro] += format_parameter(name, value)

    arguments: list[str] = []
    for item in items:
        item_macro = macro_name(item)
        if item_macro is None:
            arguments.append(expanded(str(item), unset=str))
        else:
            arguments += expansions.get(item_macro, [])
    return arguments


def python_executable(arguments: Sequence[str]) -> str | None:
    """Return the word with which a command line starts Python, or None if it starts something else."""
    executable = next((word for word in arguments if word != ENV), "")
    return executable if Path(executable).name.startswith("python") else None


def macro_name(item: object) -> str | None:
    """Return NAME if the whole item has the form `${NAME}`, whether or not there is such a macro."""
    match = _MACRO.fullmatch(str(item))
    return match[1] if match else None


def _raise_unset(name: str) -> str:
    raise InputError(f"The sweep uses ${{envvar:{name}}}, but {name} is not set here. Export it, and start again.")


def expanded(value: Any, unset: Callable[[str], str] = _raise_unset) -> Any:
    """Return `value` with each `${envvar:NAME}` replaced, also inside lists and dicts.

    `unset` is called with the name of a variable that is not set, and returns the text to use. By default it raises
    `InputError`.
    """
    if isinstance(value, dict):
        return {key: expanded(item, unset) for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, unset) for item in value]
    if not isinstance(value, str):
        return value

    def look_up(match: re.Match[str]) -> str:
        name = match[1]
        return os.environ[name] if name in os.environ else unset(name)

    return _ENVVAR.sub(look_up, value)


def unset_in(text: str) -> list[str]:
    """Return the environment variables that `text` uses and that are not set, each once."""
    names = dict.fromkeys(_ENVVAR.findall(text))
    return [name for name in names if name not in os.environ]
