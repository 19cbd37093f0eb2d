"""Turns a sweep file and its command-line flags into a valid `Sweep`, or an error with the file, line, key and fix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isosweep.errors import InputError
from isosweep.recipes import BUILT_IN_RECIPES
from isosweep.sweepfile import command
from isosweep.sweepfile.checks import TOP_LEVEL_KEYS, Problem, drop_ignored_keys, explain_error, sweep_warnings
from isosweep.sweepfile.recipe_checks import check_built_in
from isosweep.sweepfile.schema import GUIDED_METHODS, Sweep
from isosweep.sweepfile.sections import Training
from isosweep.sweepfile.size_limits import absurd_limits
from isosweep.sweepfile.yaml_reader import Document, ExponentNumber, Location, parse_document, read_document

_KEYS_REMOVED_BY_FLAG = {"recipe": ("program", "command"), "program": ("recipe",)}


@dataclass(frozen=True)
class Loaded:
    """Holds a valid sweep, and the warnings about its file, each ready to print."""

    sweep: Sweep
    warnings: list[str]
    trial_warnings: list[str]
    """The warnings that are not about the search, and so matter to a single trial too."""


def load(path: Path, assignments: Sequence[str] = (), **overrides: str | int | None) -> Loaded:
    """Read and validate a sweep file. Raises `InputError`, with a line for each problem, if it is not valid.

    `assignments` are the `NAME=VALUE` texts of `--set` flags. `overrides` replace top-level keys, unless they are None,
    and come from the flags of the same names, such as `--run-cap`.
    """
    return load_document(read_document(path), default_name(path), assignments, **overrides)


def default_name(path: Path) -> str:
    """Return the name of a sweep whose file gives none."""
    return f"{path.absolute().parent.name}-{path.stem}".lstrip("-")


def load_document(
    document: Document, unnamed: str, assignments: Sequence[str] = (), **overrides: str | int | None
) -> Loaded:
    """Validate a document that has been read, as `load` does. `unnamed` is the sweep's name if it has none."""
    values = document.values
    if not isinstance(values, dict):
        raise _input_error(document, (), "a sweep file holds keys such as `method:`. `sweep init` writes one.")

    key_warnings = _duplicate_key_warnings(document) + drop_ignored_keys(values, document.anchor_keys)
    if values.get("name") is None:
        values["name"] = unnamed
    if isinstance(values.get("parameters"), dict):
        values["nesting"] = {}
        values["parameters"] = _flatten_groups(document, values["parameters"], (), ("parameters",))

    for key, value in overrides.items():
        if value is not None:
            _apply_override(document, key, value)
    names_in_file = list(values["parameters"]) if isinstance(values.get("parameters"), dict) else []
    for assignment in assignments:
        _apply_assignment(document, assignment)
    if isinstance(values.get("parameters"), dict) and not values.get("recipe"):
        values["floats"] = _written_floats(values["parameters"])

    sweep = _validate(document, key_warnings)
    is_constant = all(parameter.kind == "constant" for parameter in sweep.parameters.values())
    if is_constant and sweep.method in GUIDED_METHODS and not sweep.recipe and not assignments:
        raise _input_error(document, ("method",), "every parameter is a constant. Vary one, or use grid.")

    key_warnings += _added_parameter_warnings(sweep, names_in_file)
    trial_warnings = [document.format_message(*warning) for warning in key_warnings]
    search_warnings = [document.format_message(*warning) for warning in sweep_warnings(sweep)]
    return Loaded(sweep, trial_warnings + search_warnings, trial_warnings)


def parse_setting(assignment: str) -> tuple[str, Any]:
    """Return the name and the value in the `NAME=VALUE` of a `--set` flag. Raises `InputError` for any other form."""
    name, equals, text = assignment.partition("=")
    if not equals or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", name):
        raise InputError(f"--set {assignment}: write NAME=VALUE, as in --set lr=1e-3.")
    return name, _parse_value(text)


def _parse_value(text: str) -> Any:
    """Return a YAML number, boolean, null, list, map or quoted string. Anything else is text, whatever it holds."""
    try:
        value = parse_document(text, "--set").values
    except InputError:
        return text
    if text.startswith(("[", "{", '"', "'")):
        return value
    is_one_word = re.fullmatch(r"[\w.+~-]+", text)
    if is_one_word and not isinstance(value, str | list):
        return value
    return text


def _flatten_groups(
    document: Document, parameters: dict[str, Any], groups: tuple[str, ...], location: Location
) -> dict[str, Any]:
    """Return the parameters by dotted name, with W&B's nested groups undone.

    `groups` are the names of the groups that enclose `parameters`, and `location` is where the file has them. A bare
    value is left for validation, which lists every error at once.
    """
    flat: dict[str, Any] = {}
    for key, spec in parameters.items():
        path = (*groups, str(key))
        spec_location = (*location, str(key))
        is_group = isinstance(spec, dict) and isinstance(spec.get("parameters"), dict)
        if is_group:
            if other_keys := spec.keys() - {"parameters"}:
                message = "a group holds nothing but `parameters`. Move this."
                raise _input_error(document, (*spec_location, min(other_keys, key=str)), message)
            members = _flatten_groups(document, spec["parameters"], path, (*spec_location, "parameters"))
        else:
            name = ".".join(path)
            members = {name: spec}
            if groups:
                document.values["nesting"][name] = list(path)
                _copy_lines(document, spec_location, ("parameters", name))
        if repeated := members.keys() & flat.keys():
            raise _input_error(document, spec_location, f"{min(repeated)} is given twice. Remove one.")
        flat.update(members)
    return flat


def _copy_lines(document: Document, old: Location, new: Location) -> None:
    """Give a value that has moved, and the keys below it, the lines on which they were written."""
    for location, line in list(document.lines.items()):
        if location[: len(old)] == old:
            document.lines[new + location[len(old) :]] = line


def _apply_override(document: Document, key: str, value: str | int) -> None:
    """Replace a top-level key with the value of the flag of the same name."""
    for removed in _KEYS_REMOVED_BY_FLAG.get(key, ()):
        document.values.pop(removed, None)
    document.values[key] = value
    document.flags[(key,)] = f"--{key.replace('_', '-')}"


def _apply_assignment(document: Document, assignment: str) -> None:
    """Apply one `--set` flag, which sets a key under `training` or else pins a parameter."""
    name, value = parse_setting(assignment)
    path = name.split(".")
    parameters = document.values.get("parameters")
    parameters = parameters if isinstance(parameters, dict) else {}
    is_parameter = _is_parameter(name, parameters, document.values.get("command"))
    if is_parameter:
        text = assignment.partition("=")[2]
        path = ["parameters", name]
        value = {"value": text if text in _listed_values(parameters.get(name)) else value}
    elif len(path) == 3 and path[1] == "budget":  # A budget has only one key, so setting either replaces all of it.
        value = {path[2]: value}
        path = path[:2]

    section = document.values
    for key in path[:-1]:
        if not isinstance(section.get(key), dict):
            section[key] = {}
        section = section[key]
    replaced = section.get(path[-1])
    if is_parameter and isinstance(replaced, dict) and "when" in replaced:
        value["when"] = replaced["when"]
    section[path[-1]] = value
    document.flags[tuple(path)] = f"--set {assignment}"


def _is_parameter(name: str, parameters: dict[str, Any], items: Any) -> bool:
    """Return whether `--set` means a parameter by that name. A project's config may have a section `training` too."""
    section, _, rest = name.partition(".")
    if section != "training" or name in parameters:
        return True
    has_config = isinstance(items, list) and bool(command.config_paths(items))
    may_have_section = has_config or any(other.startswith("training.") for other in parameters)
    key = rest.partition(".")[0]
    return may_have_section and bool(key) and not get_close_matches(key, Training.model_fields, cutoff=0.9)


def _listed_values(spec: Any) -> list[Any]:
    """Return the `value` or the `values` of a parameter that has not been validated."""
    if not isinstance(spec, dict):
        return []
    return spec["values"] if isinstance(spec.get("values"), list) else [spec.get("value")]


def _written_floats(parameters: dict[str, Any]) -> dict[str, list[float]]:
    """Return the whole numbers that each parameter has with a point and no exponent, for those that have any."""
    found = {name: sorted(set(_floats_in(_listed_values(spec)))) for name, spec in parameters.items()}
    return {name: floats for name, floats in found.items() if floats}


def _floats_in(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _floats_in(item)
    elif isinstance(value, float) and not isinstance(value, ExponentNumber) and value % 1 == 0:
        yield value


def _validate(document: Document, warnings: list[Problem]) -> Sweep:
    """Return the document as a sweep. An error lists `warnings` too, since a missing key may be a misspelt one."""
    try:
        sweep = Sweep.model_validate(document.values)
    except ValidationError as error:
        problems = [explain_error(details) for details in error.errors()]
    else:
        problems = [(("parameters", name), message) for name, message in check_built_in(sweep)]
        problems += absurd_limits(sweep)
    if problems:
        raise InputError("\n".join(document.format_message(*problem) for problem in problems + warnings))
    return sweep


def _duplicate_key_warnings(document: Document) -> list[Problem]:
    return [
        (location, f"this key is on line {line} too, which is ignored. Remove one.")
        for location, line in document.duplicate_lines.items()
    ]


def _added_parameter_warnings(sweep: Sweep, names_in_file: list[str]) -> list[Problem]:
    """Return warnings about the parameters that `--set` has added.

    Adding one is right if the recipe has a default for it, so only a name that looks like a mistake gets a warning.
    """
    if sweep.recipe in BUILT_IN_RECIPES:  # Validation has checked each name against the recipe's own.
        return []
    warnings: list[Problem] = []
    for name in sorted(sweep.parameters.keys() - {"seed", *names_in_file}):
        similar = get_close_matches(name, names_in_file, n=1, cutoff=0.8)
        if name.partition(".")[0] in TOP_LEVEL_KEYS:
            message = (
                "this adds a parameter, and leaves the file's own key of that name as it is. Change that in the file."
            )
        elif similar:
            message = f"this adds a parameter that the file does not have. Did you mean {similar[0]!r}?"
        else:
            continue
        warnings.append((("parameters", name), message))
    return warnings


def _input_error(document: Document, location: Location, message: str) -> InputError:
    return InputError(document.format_message(location, message))
