"""Decides in which way a script takes its settings."""

import ast
import re
from dataclasses import replace

from isosweep.code.init.inputs import config_file
from isosweep.code.init.inputs.flags import CommandLine, flags_interface, leaves_values_to_config, read_command_line
from isosweep.code.init.inputs.hydra import hydra_interface
from isosweep.code.init.inputs.lightning_cli import lightning_cli_interface
from isosweep.code.init.inputs.overriding_flags import settle_overriding_flags
from isosweep.code.init.inputs.wandb_config import wandb_interface
from isosweep.code.init.roles import find_roles
from isosweep.code.init.settings import GIVEN, Interface
from isosweep.code.init.source.names import full_name
from isosweep.code.init.source.project import Project, short_path
from isosweep.errors import InputError

_OTHER_PARSERS = re.compile(
    rb"\b(parse_args|parse_known_args|docopt|getopt|sacred|gin|simple_parsing|draccus|pyrallis|fire|tyro|absl|cyclopts)\b"
)
"""Matches a sign that the script reads its command line, for when none of its options can be found."""


def find_interface(project: Project, arguments: list[str]) -> Interface:
    """Return how the script takes its settings. Raises `InputError` if it takes none."""
    _follow_launcher(project)
    for reader in (hydra_interface, lightning_cli_interface):
        if interface := reader(project, arguments):
            return interface

    line = read_command_line(project, arguments)
    flags = flags_interface(project, line) if line.options else None
    files = list(config_file.config_interfaces(project, line))
    if files and line.takes_file_alone:
        return files[0]
    others = [config_file.dotted_overrides_interface(project, arguments), wandb_interface(project, arguments)]
    are_overrides = leaves_values_to_config(project, line)
    has_values = [file for file in files if are_overrides and any(find_roles(project, file.settings).score)]
    candidates = list(filter(None, [*has_values, flags, *others, *files]))  # Of two equally good, the earlier is taken.
    if not candidates:
        return _unknown_interface(project, arguments)
    best = max(candidates, key=lambda candidate: find_roles(project, candidate.settings).score)
    if best is flags:
        for file in files:
            _take_defaults(project, flags, file)
    elif best in files:
        settle_overriding_flags(project, line, best)
    if not any(find_roles(project, best.settings).score):
        best.doubts += _hidden_settings_doubts(project, line)
    elif best is flags and are_overrides and not files:
        best.doubts += config_file.unread_config_doubts(line)
    return best


def _follow_launcher(project: Project) -> None:
    """Read an installed package too, if the script does nothing but call its function."""
    nodes = list(ast.walk(project.script.tree))
    calls = [node for node in nodes if isinstance(node, ast.Call) and full_name(project, node.func) != "sys.exit"]
    if len(calls) == 1:
        project.add_module(full_name(project, calls[0].func), even_if_installed=True)


def _take_defaults(project: Project, flags: Interface, file: Interface) -> None:
    """Give the flags the defaults that a config file has for them, where the script does so."""
    loads_defaults = any(keyword.arg is None for call in project.calls("set_defaults") for keyword in call.keywords)
    in_file = {setting.name: setting for setting in file.settings}
    file_roles, flag_roles = find_roles(project, file.settings), find_roles(project, flags.settings)
    for of_flags, of_file in ((flag_roles.rates, file_roles.rates), (flag_roles.batches, file_roles.batches)):
        if of_flags and of_file:
            in_file.setdefault(of_flags[0].name, of_file[0])

    for place, flag in enumerate(flags.settings):
        same = next((in_file[name] for name in (flag.name, *flag.aliases) if name in in_file), None)
        if same is None or flag.origin == GIVEN:
            continue
        if loads_defaults or flag.default is None:
            flags.settings[place] = replace(flag, default=same.default, origin=same.origin)
        elif flag in (*flag_roles.rates[:1], *flag_roles.batches[:1]):
            flags.doubts.append(f"{same.origin} sets {same.name} too. Check that the flag {flag.name} wins over it.")


def _hidden_settings_doubts(project: Project, line: CommandLine) -> list[str]:
    """Return where the rate and the batch may be, for a script whose interface has neither."""
    return config_file.unread_config_doubts(line) or _fixed_config_remedy(project)


def _fixed_config_remedy(project: Project) -> list[str]:
    return [
        f"{place} reads {file} by a fixed path, which a sweep cannot change. Take that path from a flag, as with "
        f'`parser.add_argument("--config", default="{file}")`, and run `sweep init` again.'
        for file, place in config_file.fixed_configs(project)[:1]
    ]


def _unknown_interface(project: Project, arguments: list[str]) -> Interface:
    """Return an interface with no settings if the script seems to read its command line, and else raise."""
    if config_file.reads_argv(project) or _OTHER_PARSERS.search(project.text):
        doubt = (
            "The script reads its command line in a way that was not recognised. If it takes a config file, run "
            "`sweep init` again with `-- FILE`. Otherwise check that it takes --name=value, as ${args} writes."
        )
        return Interface("not recognised", [], [*arguments, "${args}"], doubts=[doubt])
    remedies = _fixed_config_remedy(project) or [
        'Give it a flag for each value to search, as with `parser.add_argument("--lr", type=float, default=1e-3)`, '
        "or read those values from `wandb.config`. Then run `sweep init` again."
    ]
    script = short_path(project.script.file)
    raise InputError(f"{script} takes no parameters in any way that can be seen in its source. {remedies[0]}")
