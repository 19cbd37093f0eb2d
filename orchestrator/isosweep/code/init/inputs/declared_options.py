"""Finds the options that a script declares one by one, with argparse, absl or click."""

import ast
from dataclasses import replace
from typing import Any

from isosweep.code.init.inputs.options import Option, parse_value
from isosweep.code.init.source.constants import texts_of, value_of, values_of
from isosweep.code.init.source.names import definitions, is_in_unused_function, library_calls, resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name, receiver

_ACTIONS_WITH_A_VALUE = (None, "store", "append", "extend")
_ABSL_FUNCTIONS = ("DEFINE_float", "DEFINE_integer", "DEFINE_string", "DEFINE_enum")


def argparse_options(project: Project) -> list[Option]:
    """Return the options of every `add_argument`, with any default that `set_defaults` gives them."""
    later_defaults = {keyword.arg: keyword.value for call in project.calls("set_defaults") for keyword in call.keywords}
    options = []
    for call in project.calls("add_argument"):
        option = _declared_option(project, call, [texts_of(project, name) for name in call.args])
        if option is None or is_in_unused_function(project, call):
            continue
        if node := later_defaults.get(option.name):
            option = replace(option, default=value_of(project, node), origin=project.place_of(node))
        options.append(replace(option, subcommand=_subparser_name(project, receiver(call))))
    return options


def absl_options(project: Project) -> list[Option]:
    """Return the options of absl's `DEFINE_` functions."""
    options = []
    for call in library_calls(project, "absl", *_ABSL_FUNCTIONS):
        default = value_of(project, argument(call, "default", 1))
        for name in texts_of(project, argument(call, "name", 0)):
            options.append(Option(name, (f"--{name}",), default, project.place_of(call)))
    return options


def click_options(project: Project) -> list[Option]:
    """Return the options and arguments that decorate click's commands."""
    options = []
    for call in library_calls(project, "click", "option", "argument"):
        names = [texts_of(project, name) for name in call.args]
        option = _declared_option(project, call, names)
        if option is None:
            continue
        variable = next((texts[0] for texts in names if texts and texts[0].isidentifier()), option.name)
        is_switch = argument(call, "is_flag") is not None or "/" in "".join(option.flags)
        function = project.enclosing(call, ast.FunctionDef)
        option = replace(
            option,
            name=variable,
            is_required=option.is_required and argument(call, "default") is None,
            value_count=0 if is_switch else option.value_count,
            subcommand=_click_subcommand(project, function) if function else None,
        )
        options.append(option)
    return options


def command_name(project: Project, decorator: ast.expr, function: ast.FunctionDef) -> str:
    """Return the name that click or typer gives to the command which that decorator makes of a function."""
    name = value_of(project, argument(decorator, "name", 0)) if isinstance(decorator, ast.Call) else None
    return str(name or function.name.lower().replace("_", "-"))


def _declared_option(project: Project, call: ast.Call, names: list[list[str]]) -> Option | None:
    """Return the option that a call such as `add_argument` declares, or None if its name is not known."""

    def keyword(name: str) -> Any:
        return value_of(project, argument(call, name))

    spellings = [texts[0] for texts in names if texts]
    if not spellings:
        return None
    flags = tuple(spelling for spelling in spellings if spelling.startswith("-"))
    main_spelling = min(spellings, key=lambda spelling: not spelling.startswith("--"))
    is_optional_positional = keyword("nargs") in ("?", "*", -1) or last_name(argument(call, "nargs")) == "REMAINDER"
    default, choices = keyword("default"), keyword("choices")
    if isinstance(default, list) and len(default) == 1:
        default = default[0]
    return Option(
        name=str(keyword("dest") or main_spelling.lstrip("-").replace("-", "_")),
        flags=flags,
        default=parse_value(default) if isinstance(default, str) else default,
        origin=project.place_of(call),
        is_required=bool(keyword("required")) if flags or argument(call, "required") else not is_optional_positional,
        value_count=_value_count(project, call),
        help=str(keyword("help") or ""),
        choices=tuple(choices) if isinstance(choices, list) else (),
        has_computed_default=argument(call, "default") is not None
        and not values_of(project, argument(call, "default")),
    )


def _value_count(project: Project, call: ast.Call) -> int | None:
    action = argument(call, "action")
    if last_name(action) == "BooleanOptionalAction" or value_of(project, action) not in _ACTIONS_WITH_A_VALUE:
        return 0
    count = value_of(project, argument(call, "nargs"))
    if count in ("+", "*"):
        return None
    return count if isinstance(count, int) and count > 0 else 1


def _subparser_name(project: Project, parser: ast.expr | None) -> str | None:
    """Return the name of the one subcommand that a parser, or a group of its arguments, belongs to."""
    if parser is None:
        return None
    made_by = [node for node in definitions(project, parser) if isinstance(node, ast.Call)]
    above = [node for node in made_by if node.lineno <= parser.lineno]
    call = above[-1] if above else resolved(project, parser)
    if not isinstance(call, ast.Call):
        return None
    if last_name(call) == "add_parser":
        names = texts_of(project, argument(call, "name", 0))
        is_shared = not made_by and len(definitions(project, parser)) > 1
        return names[0] if len(names) == 1 and not is_shared else None
    owner = receiver(call)
    is_group = last_name(call).endswith("_group") and last_name(owner) != last_name(parser)
    return _subparser_name(project, owner) if is_group else None


def _click_subcommand(project: Project, function: ast.FunctionDef) -> str | None:
    has_group = bool(library_calls(project, "click", "group", "Group"))
    for decorator in function.decorator_list:
        if has_group and last_name(decorator) == "command":
            return command_name(project, decorator, function)
    return None
