"""Makes the interface of a script that has command-line options, whichever library reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from isosweep.code.init.inputs import declared_options, signature_options
from isosweep.code.init.inputs.options import Given, Option, given_values, with_given_defaults
from isosweep.code.init.roles import find_roles
from isosweep.code.init.settings import Interface
from isosweep.code.init.source.project import Project


@dataclass(frozen=True)
class CommandLine:
    """Holds the options of the command that trains, and the arguments that it runs with."""

    library: str
    options: list[Option]
    """The options, whose defaults the arguments have replaced."""
    declared: list[Option]
    """The same options with the script's own defaults."""
    arguments: list[str]
    given: dict[str, Given]
    subcommand: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def flags(self) -> dict[str, Option]:
        """The flags that take a value, by the names of their settings."""
        return {option.as_setting().name: option for option in self.options if option.flags and option.value_count != 0}

    @property
    def declared_flags(self) -> dict[str, Option]:
        """The same flags with the script's own defaults."""
        return {
            option.as_setting().name: option for option in self.declared if option.flags and option.value_count != 0
        }

    @property
    def takes_file_alone(self) -> bool:
        """Whether a config file stands for all the options, as the only argument of Hugging Face's scripts does."""
        return self.library == "HfArgumentParser" and bool(self.options) and len(self.arguments) == 1

    @property
    def required(self) -> dict[str, str]:
        """The options that still need a value, each with an example of how to give one."""
        missing = [option for option in self.options if option.is_required]
        flags = {option.as_setting().name: f"{option.flag}=VALUE" for option in missing if option.flags}
        return {option.name: option.name.upper() for option in missing if not option.flags} | flags


def read_command_line(project: Project, arguments: list[str]) -> CommandLine:
    """Return the script's options. If it uses several libraries, the one with the rate or the batch counts."""
    by_library = {
        "HfArgumentParser": signature_options.hugging_face_options(project),
        "argparse": declared_options.argparse_options(project),
        "click": declared_options.click_options(project),
        "typer": signature_options.typer_options(project),
        "a function's signature": signature_options.fire_options(project),
        "tyro": signature_options.tyro_options(project),
        "absl": declared_options.absl_options(project),
        "global variables": signature_options.global_options(project, arguments),
    }
    library = max(by_library, key=lambda name: (_score(project, by_library[name]), bool(by_library[name])))
    subcommand = _choose_subcommand(project, by_library[library], arguments)
    options = [option for option in by_library[library] if option.subcommand in (None, subcommand)]
    notes: tuple[str, ...] = ()
    if subcommand and subcommand not in arguments:
        arguments = [subcommand, *arguments]
        notes = (f"The subcommand {subcommand} is taken to be the one that trains.",)
    given = given_values(options, arguments)
    return CommandLine(library, with_given_defaults(options, given), options, arguments, given, subcommand, notes)


def flags_interface(project: Project, line: CommandLine) -> Interface:
    """Return the interface in which each parameter is a flag."""
    flags = line.flags
    settings = [option.as_setting() for option in flags.values()]
    chosen = [flags[setting.name] for setting in find_roles(project, settings).chosen]
    macro, prefix = "${args}", "--"
    if any(not option.flag.startswith("--") for option in chosen):  # The names must then hold their own hyphens.
        settings = [replace(option.as_setting(), name=option.flag) for option in flags.values()]
        macro, prefix = "${args_no_hyphens}", ""

    place = [*line.arguments, "--"].index("--")  # No flag is read after a bare --.
    if line.subcommand and chosen and chosen[0].subcommand is None:  # A parser's own flags precede its subcommand.
        place = line.arguments.index(line.subcommand)
    arguments = [*line.arguments[:place], macro, *line.arguments[place:]]
    doubts = _positional_doubts(project, line)
    if line.library == "HfArgumentParser" and b".do_train" in project.text and "do_train" not in line.given:
        doubts.append("The script trains only with --do_train. Add that to `command`, with --eval_strategy=epoch.")
    config = {name: given.text for name, given in line.given.items()}
    return Interface(
        f"flags, through {line.library}", settings, arguments, prefix, line.required, [*line.notes], doubts, config
    )


def leaves_values_to_config(project: Project, line: CommandLine) -> bool:
    """Return whether no flag gives the rate or the batch a default, so that those must come from elsewhere."""
    flags = line.declared_flags
    roles = find_roles(project, [flag.as_setting() for flag in flags.values()])
    return all(flags[setting.name].is_unset for setting in (*roles.rates[:1], *roles.batches[:1]))


def values_after(flags: Sequence[str], arguments: Sequence[str]) -> list[Given]:
    """Return each value that the arguments give to one of those flags, in order."""
    found = []
    for place, (previous, word) in enumerate(pairwise(["", *arguments])):
        flag, equals, attached = word.partition("=")
        if previous in flags:
            found.append(Given(word, place))
        elif equals and flag in flags:
            found.append(Given(attached, place))
    return found


def _score(project: Project, options: list[Option]) -> tuple[bool, bool]:
    return find_roles(project, [option.as_setting() for option in options if option.flags]).score


def _choose_subcommand(project: Project, options: list[Option], arguments: list[str]) -> str | None:
    """Return the subcommand that the arguments name, or else the one that seems to train."""
    names = list(dict.fromkeys(option.subcommand for option in options if option.subcommand))
    if named := [word for word in arguments if word in names]:
        return named[0]

    def rank(name: str) -> tuple[bool, tuple[bool, bool]]:
        return name in ("train", "fit"), _score(project, [option for option in options if option.subcommand == name])

    return max(names, key=rank, default=None)


def _positional_doubts(project: Project, line: CommandLine) -> list[str]:
    settings = [replace(option, flags=(option.name,)).as_setting() for option in line.options if not option.flags]
    roles = find_roles(project, settings)
    return [
        f"The argument {setting.name} ({setting.origin}) has no flag, so a sweep cannot set it. Give it one."
        for setting in (*roles.rates[:1], *roles.batches[:1])
    ]
