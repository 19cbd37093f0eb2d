"""Expands the macros in a program's command line, and the variables in any value.

Environment variables are expanded on the machine that uses the value, so they may differ between agents.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isosweep.errors import InputError
from isosweep.sweepfile.arguments import Parser, format_value, syntax_for
from isosweep.sweepfile.json_text import as_json

DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
"""The command of a sweep file that has none."""
ENV = "/usr/bin/env"
"""What `${env}` expands to."""

FUNCTION_MODULE = "isosweep_function"
"""The shipped module through which a trial runs the function that `isosweep.launch` was given."""

_ENVVAR = re.compile(r"\$\{envvar:(\w+)\}")
_VARIABLE = re.compile(
    r"\$\{(?:envvar:(?P<envvar>\w+)|(?P<trial>trial|trial_dir)|config:(?P<config>(?:\$\{envvar:\w+\}|[^{}])+))\}"
)
"""Matches what may also stand inside an item."""
_WHOLE_NUMBERS = ("${trial}", "${envvar:SWEEP_SEED}")
"""The variables that give a number, and not text, where one is a parameter's whole value."""
_MACRO = re.compile(r"(?s)\$\{(?!envvar:)(.*)\}")

_ARGUMENT_FORMATS: dict[str, Callable[[str, str], list[str]]] = {
    "args": lambda name, text: [f"--{name}={text}"],
    "args_no_hyphens": lambda name, text: [f"{name}={text}"],
    "args_no_boolean_flags": lambda name, text: [f"--{name}={text}"],
    "args_no_equals": lambda name, text: [f"--{name}", text],
    "args_append_hydra": lambda name, text: [f"+{name}={text}"],
    "args_override_hydra": lambda name, text: [f"++{name}={text}"],
    "args_dict": lambda name, text: [name],
}
"""For each macro that lists the parameters, the arguments that one parameter becomes."""
PARAMETER_MACROS = (*_ARGUMENT_FORMATS, "args_json", "args_json_file")
MACROS = ("env", "interpreter", "program", *PARAMETER_MACROS)
"""The macros that must be an item of their own."""
VARIABLES = ("trial", "trial_dir", "config:FILE", "envvar:NAME")


@dataclass(frozen=True)
class TrialValues:
    """Holds what the macros stand for in one trial of a program. The defaults do for a look at the command."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """The parameters, with groups nested."""
    members: Mapping[str, Any] = field(default_factory=dict)
    """The parameters by dotted name."""
    json_file: str = ""
    config_copies: Mapping[str, str] = field(default_factory=dict)
    """The path of each config's copy, by the path that `${config:...}` has."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The texts for `trial` and `trial_dir`."""
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    parser: Parser = Parser.OTHER


def command_line(items: Sequence[Any], program: str | None, trial: TrialValues) -> list[str]:
    """Return the arguments that start a trial, from the items of a sweep's `command`.

    An item that is not a macro stays one argument. As in W&B, an unknown macro is left out, and an environment
    variable that is not set expands to its own name.
    """

    def expand_item(text: str) -> str:
        return _expand_text(text, trial, unset=str)

    fixed = {
        "env": [ENV],
        "interpreter": ["python"],
        "program": [expand_item(program or "")],
        "args_json": [as_json(trial.config)],
        "args_json_file": [trial.json_file],
    }
    arguments: list[str] = []
    for item in items:
        macro = macro_name(item)
        if macro is None:
            arguments.append(expand_item(str(item)))
        elif macro in _ARGUMENT_FORMATS:
            arguments += _parameter_arguments(macro, trial)
        else:
            arguments += fixed.get(macro, [])
    return arguments


def _parameter_arguments(macro: str, trial: TrialValues) -> list[str]:
    syntax = syntax_for(macro, trial.parser)
    arguments = []
    for name, value in (trial.config if syntax is Parser.OTHER else trial.members).items():
        if macro == "args_no_boolean_flags" and isinstance(value, bool):
            arguments += [f"--{name}"] if value else []
        else:
            arguments += _ARGUMENT_FORMATS[macro](name, format_value(value, syntax))
    return arguments


def python_executable(arguments: Sequence[str]) -> str | None:
    """Return the word with which a command line starts Python, or None if it starts something else."""
    executable = next((word for word in arguments if word != ENV), "")
    return executable if Path(executable).name.startswith("python") else None


def macro_name(item: object) -> str | None:
    """Return NAME if the whole item has the form `${NAME}` and is no variable, whether or not there is such a macro."""
    match = _MACRO.fullmatch(str(item))
    return match[1] if match and not _VARIABLE.search(str(item)) else None


def config_paths(items: Sequence[Any]) -> list[str]:
    """Return the path in each `${config:...}` of a command, as it is written, and each once."""
    matches = (match for item in items for match in _VARIABLE.finditer(str(item)))
    return list(dict.fromkeys(match["config"] for match in matches if match["config"]))


def config_file(written: str) -> Path:
    """Return the file that a path in `${config:...}` means here. Raises `InputError` if a variable is not set."""
    return Path(expanded(written.strip())).expanduser()


def _raise_unset(name: str) -> str:
    raise InputError(f"The sweep uses ${{envvar:{name}}}, but {name} is not set here. Export it, and start again.")


def expanded(value: Any, trial: TrialValues | None = None) -> Any:
    """Return `value` with each `${envvar:NAME}` replaced, and in a program's trial also `${trial}` and `${trial_dir}`.

    It looks inside lists and dicts too. Raises `InputError` if an environment variable is not set.
    """
    if isinstance(value, dict):
        return {key: expanded(item, trial) for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, trial) for item in value]
    if not isinstance(value, str):
        return value
    text = _expand_text(value, trial or TrialValues(), _raise_unset)
    return int(text) if trial is not None and value in _WHOLE_NUMBERS else text


def _expand_text(text: str, trial: TrialValues, unset: Callable[[str], str]) -> str:
    """Replace the variables that `trial` knows. `unset` gives the text for an environment variable that is not set."""

    def look_up(match: re.Match[str]) -> str:
        if name := match["envvar"]:
            return trial.environment[name] if name in trial.environment else unset(name)
        if match["trial"]:
            return trial.variables.get(match["trial"], match[0])
        return trial.config_copies.get(match["config"], match[0])

    return _VARIABLE.sub(look_up, text)


def unset_in(text: str, environment: Mapping[str, str]) -> list[str]:
    """Return the environment variables that `text` uses and that are not set, each once."""
    names = dict.fromkeys(_ENVVAR.findall(text))
    return [name for name in names if name not in environment]
