"""Keeps a flag from overriding what a sweep sets in a config file, or says that it may."""

from dataclasses import replace

from isosweep.code.init.inputs.flags import CommandLine
from isosweep.code.init.inputs.options import Option, parse_value
from isosweep.code.init.roles import Roles, find_roles
from isosweep.code.init.settings import GIVEN, Interface, Setting
from isosweep.code.init.source.project import Project
from isosweep.code.init.words import words_of


def settle_overriding_flags(project: Project, line: CommandLine, file: Interface) -> None:
    """Move the values of the user's flags into the file's settings, and add a doubt for each flag that may still win.

    A flag without a default leaves the file's value alone once it is out of the command.
    """
    flags = line.declared_flags
    flag_roles = find_roles(project, [option.as_setting() for option in flags.values()])
    moved: set[int] = set()
    for setting, of_flags in zip(_by_role(find_roles(project, file.settings)), _by_role(flag_roles), strict=True):
        if setting is None:
            continue
        namesake = next((flag for flag in flags.values() if _has_same_name(flag, setting)), None)
        flag = namesake or (flags[of_flags.name] if of_flags else None)
        given = line.given.get(flag.name) if flag else None
        if flag and given and flag is namesake and flag.is_unset:
            file.settings[file.settings.index(setting)] = replace(
                setting, default=parse_value(given.text), origin=GIVEN
            )
            moved |= {given.place} if "=" in line.arguments[given.place] else {given.place - 1, given.place}
            file.notes.append(f"{flag.flag} is left out of the command, since the sweep sets {setting.name}.")
        elif flag and (given or not flag.is_unset):
            file.doubts.append(
                f"{flag.flag} ({flag.origin}) may override {setting.name} of {setting.origin} in every trial. If it "
                "does, give the flag the default None, and keep it out of `command`."
            )
        elif any(word.lstrip("-").partition("=")[0] == setting.name for word in line.arguments):
            file.doubts.append(f"Your arguments set {setting.name} for every trial. Take that out of `command`.")
    file.arguments = [item for place, item in enumerate(file.arguments) if place not in moved]


def _by_role(roles: Roles) -> list[Setting | None]:
    return [next(iter(roles.rates), None), next(iter(roles.batches), None), roles.length, roles.seed]


def _has_same_name(flag: Option, setting: Setting) -> bool:
    names = (words_of(setting.name), words_of(setting.name.rpartition(".")[2]))
    return any(words_of(spelling) in names for spelling in (flag.name, *flag.flags))
