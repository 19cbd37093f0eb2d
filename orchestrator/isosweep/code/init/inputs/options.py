"""Describes a script's command-line options, and finds which of them the user's arguments set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from isosweep.code.init.settings import GIVEN, Setting


@dataclass(frozen=True)
class Option:
    """Describes one flag or positional argument."""

    name: str
    """The name under which the script reads the value."""
    flags: tuple[str, ...]
    """Its spellings, with their hyphens. A positional argument has none."""
    default: Any
    origin: str
    is_required: bool = False
    value_count: int | None = 1
    """How many words follow the flag, or None for any number."""
    help: str = ""
    choices: tuple[Any, ...] = ()
    subcommand: str | None = None
    has_computed_default: bool = False
    """Whether it has a default that could not be worked out."""

    @property
    def is_unset(self) -> bool:
        """Whether the script gets None for it."""
        return self.default is None and not self.is_required and not self.has_computed_default

    @property
    def flag(self) -> str:
        """The first spelling with two hyphens, or else the first of all."""
        return min(self.flags, key=lambda flag: not flag.startswith("--"))

    def as_setting(self) -> Setting:
        """Return the setting that a flag stands for, named as the flag is spelt."""
        aliases = (self.name, *self.flags)
        return Setting(self.flag.lstrip("-"), self.default, self.origin, aliases, self.help, self.choices)


class Given(NamedTuple):
    """Holds a value from the user's arguments, and the place of the word that ends in it."""

    text: str
    place: int


def given_values(options: Sequence[Option], arguments: Sequence[str]) -> dict[str, Given]:
    """Return the values in the arguments by the names of their options. A flag without a value gets "true"."""
    by_flag = {_comparable(flag): option for option in options for flag in option.flags}
    positionals = [option for option in options if not option.flags]
    subcommands = {option.subcommand for option in options}
    given: dict[str, Given] = {}
    place = 0
    while place < len(arguments):
        word = arguments[place]
        flag, equals, attached = word.partition("=")
        option = by_flag.get(_comparable(flag))
        count = 0
        if not is_flag(word):
            if positionals and word not in subcommands:
                given[positionals.pop(0).name] = Given(word, place)
        elif equals:
            given[option.name if option else flag.lstrip("-")] = Given(attached, place)
        else:
            count = _count_values(arguments[place + 1 :], option.value_count if option else 1)
            value = Given(arguments[place + 1], place + 1) if count else Given("true", place)
            given[option.name if option else flag.lstrip("-")] = value
        place += 1 + count
    return given


def with_given_defaults(options: Sequence[Option], given: dict[str, Given]) -> list[Option]:
    """Return the options, with the given values as their defaults."""
    return [
        replace(option, default=parse_value(given[option.name].text), origin=GIVEN, is_required=False)
        if option.name in given
        else option
        for option in options
    ]


def parse_value(text: str) -> Any:
    """Return the number, boolean or null that an argument spells, or else its text."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "null": None, "none": None}.get(text.lower(), text)


def is_flag(word: str) -> bool:
    """Return whether a word is a flag, and not a value such as -1."""
    return re.match(r"--?[^\d.]", word) is not None


def _comparable(flag: str) -> str:
    """Return a flag without the difference between hyphens and underscores, which several parsers ignore."""
    return flag.replace("_", "-")


def _count_values(words: Sequence[str], most: int | None) -> int:
    count = next((place for place, word in enumerate(words) if is_flag(word)), len(words))
    return count if most is None else min(count, most)
