"""Finds the options that a library makes of a function's parameters or a dataclass's fields."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from isosweep.code.imports import read_source
from isosweep.code.init.inputs.declared_options import command_name
from isosweep.code.init.inputs.options import Option
from isosweep.code.init.source.constants import texts_of, value_of, values_of
from isosweep.code.init.source.names import class_names, library_calls, resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.signatures import Field, fields_of
from isosweep.code.init.source.syntax import argument, assignment, last_name

_TRAINING_ARGUMENTS = {
    "learning_rate": 5e-5,
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "max_steps": -1,
    "seed": 42,
    "output_dir": None,
}
"""The defaults of Hugging Face's `TrainingArguments`."""
_TRL_CONFIGS = ("SFTConfig", "DPOConfig", "KTOConfig", "ORPOConfig", "CPOConfig", "RewardConfig")
"""TRL's subclasses of `TrainingArguments`, whose default rates differ by class and by version."""


def fire_options(project: Project) -> list[Option]:
    """Return the options of what is given to `fire.Fire` or to jsonargparse's `auto_cli`."""
    calls = library_calls(project, "fire", "Fire") + library_calls(project, "jsonargparse", "CLI", "auto_cli")
    options = []
    for call in calls[:1]:
        for subcommand, definition in _fire_commands(project, call):
            fields = fields_of(project, definition)
            options += [replace(_field_option(project, field), subcommand=subcommand) for field in fields]
    return options


def tyro_options(project: Project) -> list[Option]:
    """Return the options of the function or dataclass that is given to `tyro.cli`."""
    definitions = [resolved(project, argument(call, "f", 0)) for call in library_calls(project, "tyro", "cli")]
    fields = [field for definition in definitions for field in fields_of(project, definition)]
    return [_field_option(project, field, separator="-") for field in fields]


def typer_options(project: Project) -> list[Option]:
    """Return the options of the function that `typer.run` gets, or of a `Typer`'s commands."""
    commands: list[tuple[str | None, ast.AST | None]] = []
    if library_calls(project, "typer", "Typer"):
        functions = project.nodes(ast.FunctionDef)
        decorated = [(decorator, function) for function in functions for decorator in function.decorator_list]
        commands = [(command_name(project, *pair), pair[1]) for pair in decorated if last_name(pair[0]) == "command"]
        if len(commands) == 1 and not any(last_name(decorator) == "callback" for decorator, _ in decorated):
            commands = [(None, commands[0][1])]
    for call in library_calls(project, "typer", "run"):
        commands.append((None, resolved(project, argument(call, "function", 0))))
    return [
        replace(_typer_option(project, field), subcommand=subcommand)
        for subcommand, function in commands
        for field in fields_of(project, function)
        if last_name(field.annotation) != "Context"
    ]


def hugging_face_options(project: Project) -> list[Option]:
    """Return the options of the dataclasses that `HfArgumentParser` gets, with the main ones of `TrainingArguments`."""
    options: dict[str, Option] = {}
    for call in project.calls("HfArgumentParser", "TrlParser"):
        given = resolved(project, argument(call, "dataclass_types", 0))
        for node in given.elts if isinstance(given, ast.Tuple | ast.List) else filter(None, [given]):
            for option in _inherited_options(class_names(project, node)):
                options[option.name] = option
            for field in fields_of(project, resolved(project, node)):
                options[field.name] = _field_option(project, field)
    return list(options.values())


def global_options(project: Project, arguments: list[str]) -> list[Option]:
    """Return the script's global constants, if it runs a file with `exec` that sets them from the command line.

    A Python file among the arguments is taken to assign other defaults.
    """
    texts = [node.value for call in project.calls("exec") for node in ast.walk(call) if isinstance(node, ast.Constant)]
    files = [project.script.file.parent / text for text in texts if isinstance(text, str) and text.endswith(".py")]
    if not any(b"argv" in read_source(file) and b"globals()" in read_source(file) for file in files):
        return []
    options = {option.name: option for option in _constants_in(project.script.file)}
    for word in arguments:
        if word.endswith(".py"):
            options |= {option.name: option for option in _constants_in(Path(word))}
    return list(options.values())


def _field_option(project: Project, field: Field, separator: str = "_") -> Option:
    flag = "--" + field.name.replace("_", separator)
    default = value_of(project, field.default)
    option = Option(field.name, (flag,), default, project.place_of(field.node), is_required=field.default is None)
    return replace(option, has_computed_default=not values_of(project, field.default))


def _fire_commands(project: Project, call: ast.Call) -> list[tuple[str | None, ast.AST | None]]:
    """Return each function or class that Fire can call, with the subcommand that selects it."""
    component = resolved(project, argument(call, "component", 0))
    if isinstance(component, ast.Dict):
        pairs = zip(component.keys, component.values, strict=True)
        return [(str(value_of(project, key)), resolved(project, value)) for key, value in pairs]
    if isinstance(component, ast.FunctionDef):
        return [(None, component)]
    owner = component if isinstance(component, ast.ClassDef) else project.source_of(call).tree
    functions = [node for node in owner.body if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")]
    return [(None, owner), *((function.name, function) for function in functions)]


def _typer_option(project: Project, field: Field) -> Option:
    """Return the option for a parameter, which `typer.Option` or `typer.Argument` may describe in either place."""
    option = _field_option(project, field, separator="-")
    nodes = [field.default, *(ast.walk(field.annotation) if field.annotation else ())]
    calls = [node for node in nodes if isinstance(node, ast.Call) and last_name(node) in ("Option", "Argument")]
    if last_name(field.annotation) == "bool":
        option = replace(option, value_count=0)
    if not calls:
        return replace(option, flags=()) if option.is_required else option
    call = calls[0]
    if call is field.default:
        node = argument(call, "default", 0)
        default = value_of(project, node)
        is_required = node is None or default is ...
        option = replace(option, default=None if is_required else default, is_required=is_required)
    flags = tuple(text for node in call.args for text in texts_of(project, node) if text.startswith("-"))
    return replace(option, flags=() if last_name(call) == "Argument" else flags or option.flags)


def _inherited_options(names: list[str]) -> Iterator[Option]:
    is_from_trl = any(name in _TRL_CONFIGS for name in names)
    if is_from_trl or any(name.endswith("TrainingArguments") for name in names):
        for name, default in _TRAINING_ARGUMENTS.items():
            is_known = not (is_from_trl and name == "learning_rate")
            yield Option(name, (f"--{name}",), default if is_known else None, "TrainingArguments")


def _constants_in(file: Path) -> Iterator[Option]:
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(read_source(file)).body:
            if any(last_name(node) == "exec" for node in ast.walk(statement)):
                return
            for target, value in assignment(statement):
                if isinstance(target, ast.Name) and isinstance(value, ast.Constant):
                    yield Option(target.id, (f"--{target.id}",), value.value, f"{file}:{statement.lineno}")
