"""From a path and flags to a valid sweep, or to an error with file, line, key and fix."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isosweep.errors import InputError
from isosweep.sweepfile.checks import TOP_KEYS, drop_ignored_keys, explain_error, sweep_warnings
from isosweep.sweepfile.recipe_checks import check_built_in
from isosweep.sweepfile.schema import BUILT_IN_RECIPES, GUIDED, Sweep
from isosweep.sweepfile.yaml_reader import Document, Location, parse, read_document

_REPLACES = {"recipe": ("program", "command"), "program": ("recipe",)}


@dataclass(frozen=True)
class Loaded:
    sweep: Sweep
    warnings: list[str]
    trial_warnings: list[str]
    """Those of `warnings` that are not about the search, and so matter to a single trial too."""


def load(path: Path, settings: Sequence[str] = (), **keys: str | int | None) -> Loaded:
    """`keys` replace the file's, and come from the flags of the same names."""
    document = read_document(path)
    values = document.values
    if not isinstance(values, dict):
        raise InputError(document.problem((), "a sweep file holds keys such as `method:`. `sweep init` writes one."))
    twice = [
        (key, f"this key is on line {n} too, which is ignored. Remove one.") for key, n in document.repeated.items()
    ]
    doubts = [*twice, *drop_ignored_keys(values, document.anchors)]
    if values.get("name") is None:
        values["name"] = f"{path.absolute().parent.name}-{path.stem}".lstrip("-")
    if isinstance(values.get("parameters"), dict):
        values["nesting"] = {}
        values["parameters"] = _flattened(document, values["parameters"], (), ("parameters",))
    _replace_keys(document, {key: value for key, value in keys.items() if value is not None})
    written = list(values["parameters"]) if isinstance(values.get("parameters"), dict) else []
    for setting in settings:
        _apply(document, setting)
    sweep = _validated(document, doubts)
    if sweep.method in GUIDED and not (sweep.recipe or settings) and {"constant"} == _kinds(sweep):
        raise InputError(document.problem(("method",), "every parameter is a constant. Vary one, or use grid."))
    unknown = [] if sweep.recipe in BUILT_IN_RECIPES else sorted(sweep.parameters.keys() - {"seed", *written})
    doubts += [(("parameters", key), hint) for key in unknown if (hint := _misnamed(key, written))]
    lines = [document.problem(*warning) for warning in (*doubts, *sweep_warnings(sweep))]
    return Loaded(sweep, lines, lines[: len(doubts)])


def _kinds(sweep: Sweep) -> set[str]:
    return {parameter.kind for parameter in sweep.parameters.values()}


def _replace_keys(document: Document, keys: dict[str, str | int]) -> None:
    for key in keys:
        for other in _REPLACES.get(key, ()):
            document.values.pop(other, None)
        document.flags[(key,)] = f"--{key.replace('_', '-')}"
    document.values.update(keys)


def _validated(document: Document, doubts: list[tuple[Location, str]]) -> Sweep:
    """An error comes with the warnings so far, since a key that is missing may be one that was misspelt."""
    try:
        sweep = Sweep.model_validate(document.values)
    except ValidationError as error:
        problems = [explain_error(item) for item in error.errors()]
    else:
        problems = [(("parameters", key), message) for key, message in check_built_in(sweep)]
    if problems:
        raise InputError("\n".join(document.problem(*problem) for problem in (*problems, *doubts)))
    return sweep


def _misnamed(name: str, written: list[str]) -> str | None:
    """`--set` may add a parameter that the recipe has a default for, so only a likely mistake is pointed out."""
    if name.partition(".")[0] in TOP_KEYS:
        return "this adds a parameter, and leaves the file's own key of that name as it is. Change that in the file."
    near = get_close_matches(name, written, n=1, cutoff=0.8)
    return f"this adds a parameter that the file does not have. Did you mean {near[0]!r}?" if near else None


def _flattened(
    document: Document, parameters: dict[str, Any], groups: tuple[str, ...], written: Location
) -> dict[str, Any]:
    """W&B's nested groups as dotted names. A bare value is left for validation, which lists every mistake."""
    flat: dict[str, Any] = {}
    for key, spec in parameters.items():
        name, here = ".".join((*groups, str(key))), (*written, str(key))
        if isinstance(spec, dict) and isinstance(spec.get("parameters"), dict):
            for other in spec.keys() - {"parameters"}:
                raise InputError(document.problem((*here, other), "a group holds nothing but `parameters`. Move this."))
            found = _flattened(document, spec["parameters"], (*groups, str(key)), (*here, "parameters"))
        else:
            found = {name: spec}
            if groups:
                document.values["nesting"][name] = [*groups, str(key)]
                moved = {at[len(here) :]: line for at, line in document.lines.items() if at[: len(here)] == here}
                document.lines.update({("parameters", name, *rest): line for rest, line in moved.items()})
        for repeated in found.keys() & flat.keys():
            raise InputError(document.problem(here, f"{repeated} is given twice. Remove one."))
        flat.update(found)
    return flat


def parse_setting(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", name):
        raise InputError(f"--set {setting}: write NAME=VALUE, as in --set lr=1e-3.")
    return name, _value(text)


def _apply(document: Document, setting: str) -> None:
    name, value = parse_setting(setting)
    path = name.split(".")
    if path[0] != "training":
        path, value = ["parameters", name], {"value": value}
    elif path[1:2] == ["budget"] and len(path) == 3:  # the budget has one key, so setting either replaces it
        path, value = path[:2], {path[2]: value}
    section = document.values
    for key in path[:-1]:
        if not isinstance(section.get(key), dict):
            section[key] = {}
        section = section[key]
    if path[0] == "parameters" and isinstance(section.get(name), dict) and "when" in section[name]:
        value["when"] = section[name]["when"]
    section[path[-1]], document.flags[tuple(path)] = value, f"--set {setting}"


def _value(text: str) -> Any:
    """A YAML number, boolean, null, list, map or quoted string. Anything else is text, whatever it holds."""
    try:
        value = parse(text, "--set").values
    except InputError:
        return text
    is_plain = re.fullmatch(r"[\w.+~-]+", text) and not isinstance(value, str | list)
    return value if is_plain or text.startswith(("[", "{", '"', "'")) else text
