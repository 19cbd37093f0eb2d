"""Refuses a pickled function that would take a secret, or a copy of the launcher's environment, to the agents."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from tokenize import TokenError
from types import FunctionType
from typing import Any

from isosweep.code.scanner import IGNORE_COMMENT, scan
from isosweep.code.secret_values import SecretValues
from isosweep.errors import InputError

_MIN_VARIABLES_IN_A_COPY = 4
_REMEDY = "Read what you need from os.environ inside the function, and set it on each agent."


@dataclass
class PickleContents:
    """Holds a pickle, with the functions and the texts that went into it."""

    content: bytes = b""
    functions: list[FunctionType] = field(default_factory=list)
    """The functions whose code is in the pickle."""
    lines: list[str] = field(default_factory=list)
    """Each string, and each string that has a name again with that name, since the scanner needs a key's name."""
    _noted_ids: set[int] = field(default_factory=set)

    def note(self, value: object) -> None:
        """Keep the texts of an object that is being pickled."""
        if not isinstance(value, str | dict | partial) or id(value) in self._noted_ids:
            return
        self._noted_ids.add(id(value))  # The pickler keeps the object alive, so no other gets its id.
        if isinstance(value, str):
            self.lines.append(value)
        elif isinstance(value, dict):
            self._note_named(dict.items(value))
        elif isinstance(value.func, FunctionType):
            self._note_named(zip(inspect.signature(value.func).parameters, value.args, strict=False))

    def note_function(self, function: FunctionType) -> None:
        """Keep a function whose code is being pickled, with the names that the pickle does not put beside values."""
        self.functions.append(function)
        self._note_named(_enclosed_and_defaults(function))

    def _note_named(self, values: Iterable[tuple[object, object]]) -> None:
        self.lines += [f'{name} = "{text}"' for name, text in values if isinstance(name, str) and isinstance(text, str)]


def refuse_secrets(pickled: PickleContents, secrets: SecretValues, dump: Callable[[Any], PickleContents]) -> None:
    """Raise `InputError` if the pickle holds a secret. `dump` pickles one variable, to find out which is at fault."""
    problem = _find_problem(pickled, secrets)
    if problem is None:
        return
    holder = "something that it uses"
    for name, value in _variables_of(pickled.functions):
        if isinstance(value, FunctionType):
            continue
        with suppress(InputError):  # A global that only shares its name with an attribute may have no pickle.
            if own_problem := _find_problem(dump({name: value}), secrets):
                holder, problem = f"its variable `{name}`", own_problem
                break
    raise InputError(f"The function cannot be sent to the agents, since {holder} {problem}")


def _find_problem(pickled: PickleContents, secrets: SecretValues) -> str | None:
    """Return the end of a sentence that says what is wrong with the pickle and what to do, or None."""
    if _holds_environment(pickled.content):
        return f"holds a copy of this process's environment. {_REMEDY}"
    if found := secrets.find(pickled.content):
        return f"holds {found[0].name}. {_REMEDY}"
    text = "\n".join([*pickled.lines, ""])
    if secret := secrets.find_in_text(text):
        return f"holds {secret.name}. {_REMEDY}"

    advice = f"{_REMEDY} If it is no secret, write it inside the function, with the comment `{IGNORE_COMMENT}`."
    sources = []
    for function in pickled.functions:
        with suppress(OSError, SyntaxError, TokenError):  # The source may be gone, or have been edited since.
            lines, first_line = inspect.getsourcelines(function.__code__)
            sources.append("".join(lines))
            for key in scan("function.py", sources[-1].encode(errors="replace")):
                place = f"line {first_line + key.line - 1} of {function.__code__.co_filename}"
                return f"seems to hold {key.kind}, on {place}. {advice}"
    for key in scan("function.py", "\n".join([text, *sources]).encode(errors="replace")):
        is_marked = any(key.value in source and IGNORE_COMMENT in source for source in sources)
        if not is_marked:
            return f"seems to hold {key.kind}. {advice}"
    return None


def _holds_environment(content: bytes) -> bool:
    """Return whether most variables are there with their values, be it as a dict, as a list or as text."""
    count = sum(name in content and value in content for name, value in os.environb.items())
    return count >= _MIN_VARIABLES_IN_A_COPY and count > len(os.environb) / 2


def _variables_of(functions: list[FunctionType]) -> Iterator[tuple[str, Any]]:
    """Yield the globals, the enclosed variables and the default arguments that the functions use, by name."""
    for function in reversed(functions):
        with suppress(ValueError):  # An enclosed variable has no value yet.
            yield from inspect.getclosurevars(function).globals.items()
        yield from _enclosed_and_defaults(function)


def _enclosed_and_defaults(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the function's enclosed variables and default arguments, by name."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    positional_names = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional_names), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
