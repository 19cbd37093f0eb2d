"""Describes the settings that a script has, and how a sweep gives them to it."""

from dataclasses import dataclass, field
from typing import Any

from isosweep.code.frameworks import Framework

GIVEN = "your arguments"
"""The origin of a default that the arguments of `sweep init` have set."""


@dataclass(frozen=True)
class Setting:
    """Describes one value that a sweep can set."""

    name: str
    """The name of the parameter that sets it."""
    default: Any
    """Its value without a sweep, or None if it has none or that is not known."""
    origin: str
    """Where the default was found, as in `train.py:12`."""
    aliases: tuple[str, ...] = ()
    """Other names that say what it means, such as those of the settings that take their value from it."""
    help: str = ""
    choices: tuple[Any, ...] = ()


@dataclass
class Interface:
    """Says how a script takes its settings."""

    description: str
    """The way in a few words, as in "Hydra, from conf/config.yaml"."""
    settings: list[Setting]
    arguments: list[str]
    """The items of `command` that follow the program."""
    prefix: str | None = "--"
    """What goes before `name=value` in an argument, or None if the settings are not arguments."""
    required: dict[str, str] = field(default_factory=dict)
    """The settings that have no value yet, each with an example of how to give one."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was decided for the user."""
    doubts: list[str] = field(default_factory=list)
    """Sentences on what the user must check or fill in."""
    config: dict[str, Any] = field(default_factory=dict)
    """All known values by dotted name, which may name a metric."""
    framework: Framework | None = None
    """What trains, if the settings show that."""
