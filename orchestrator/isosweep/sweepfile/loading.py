"""From a path and `--set` flags to a valid sweep, or to an error with file, line, key and fix."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isosweep.errors import InputError
from isosweep.sweepfile.document import Document, Location, parse, read_document
from isosweep.sweepfile.messages import explain
from isosweep.sweepfile.recipes import check_built_in
from isosweep.sweepfile.schema import BUILT_IN_RECIPES, Sweep


@dataclass(frozen=True)
class Loaded:
    sweep: Sweep
    warnings: list[str]
    flag_warnings: list[str]
    """Those of `warnings` that are about `--set`, and so matter to a single trial too."""


def load(path: Path, settings: Sequence[str] = (), name: str | None = None, run_cap: int | None = None) -> Loaded:
    document = read_document(path)
    values = document.values
    if not isinstance(values, dict):
        raise InputError(document.problem((), "a sweep file holds keys such as `method:`. `sweep init` writes one."))
    if values.get("name") is None:
        values["name"] = f"{path.absolute().parent.name}-{path.stem}".lstrip("-")
    if isinstance(values.get("parameters"), dict):
        values["parameters"] = _flattened(document, values["parameters"], "", ("parameters",))
    for key, value in {"name": name, "run_cap": run_cap}.items():
        if value is not None:
            values[key], document.flags[(key,)] = value, f"--{key.replace('_', '-')}"
    written = list(values["parameters"]) if isinstance(values.get("parameters"), dict) else []
    for setting in settings:
        _apply(document, setting)
    try:
        sweep = Sweep.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(document.problem(*explain(item)) for item in error.errors())) from None
    if problems := check_built_in(sweep):
        raise InputError("\n".join(document.problem(("parameters", key), message) for key, message in problems))
    unknown = [] if sweep.recipe in BUILT_IN_RECIPES else sorted(sweep.parameters.keys() - {"seed", *written})
    of_flags = [document.problem(("parameters", key), hint) for key in unknown if (hint := _misnamed(key, written))]
    return Loaded(sweep, [*of_flags, *(document.problem(*warning) for warning in _warnings(sweep))], of_flags)


def _misnamed(name: str, written: list[str]) -> str | None:
    """`--set` may add a parameter that the recipe has a default for, so only a likely mistake is pointed out."""
    if name.partition(".")[0] in Sweep.model_fields:
        return "this adds a parameter, and leaves the file's own key of that name as it is. Change that in the file."
    near = get_close_matches(name, written, n=1, cutoff=0.8)
    return f"this adds a parameter that the file does not have. Did you mean {near[0]!r}?" if near else None


def _flattened(document: Document, parameters: dict[Any, Any], prefix: str, written: Location) -> dict[str, Any]:
    """W&B's nested groups as dotted names."""
    flat: dict[str, Any] = {}
    for key, spec in parameters.items():
        name, here = f"{prefix}{key}", (*written, str(key))
        if isinstance(spec, dict) and list(spec) == ["parameters"] and isinstance(spec["parameters"], dict):
            found = _flattened(document, spec["parameters"], f"{name}.", (*here, "parameters"))
        elif isinstance(spec, dict):
            found = {name: spec}
            moved = {where[len(here) :]: line for where, line in document.lines.items() if where[: len(here)] == here}
            document.lines.update({("parameters", name, *rest): line for rest, line in moved.items()})
        else:
            form = "values" if isinstance(spec, list) else "value"
            raise InputError(
                document.problem(here, f"a parameter needs a key for its value. Write {{{form}: {spec}}}.")
            )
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
    section[path[-1]], document.flags[tuple(path)] = value, f"--set {setting}"


def _value(text: str) -> Any:
    """A YAML number, boolean, null, list, map or quoted string. Anything else is text, whatever it holds."""
    try:
        value = parse(text, "--set").values
    except InputError:
        return text
    is_plain = re.fullmatch(r"[\w.+~-]+", text) and not isinstance(value, str | list)
    return value if is_plain or text.startswith(("[", "{", '"', "'")) else text


def _warnings(sweep: Sweep) -> list[tuple[Location, str]]:
    found: list[tuple[Location, str]] = []
    if sweep.trial_limit is None and not (sweep.limits.wall_time or sweep.limits.device_hours):
        found.append((("run_cap",), "with no run_cap, the sweep runs until it is stopped."))
    if sweep.early_terminate and sweep.early_terminate.bands[0] >= sweep.training.validations:
        found.append((("early_terminate",), "no trial will be pruned: lower min_iter below training.validations."))
    for name, parameter in sweep.parameters.items():
        if parameter.is_quantised and (parameter.min or 0) > 0 and parameter.extremes[0] == 0:
            found.append((("parameters", name), "rounding to q can give 0. Raise min or lower q."))
    return found
