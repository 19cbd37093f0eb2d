"""Warnings about a valid sweep that probably does not do what was meant.

Keys and values that W&B lets pass. They are taken out before validation, most with a warning.

pydantic's errors, reworded to say the fix.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import ErrorDetails

from isosweep.errors import suggest
from isosweep.sweepfile import command
from isosweep.sweepfile.parameters import TAIL, Parameter
from isosweep.sweepfile.sampling import matches
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import EarlyTerminate, Metric
from isosweep.sweepfile.yaml_reader import Location

_RECIPE_ONLY = ("budget", "validations", "precision", "tf32", "lr_scaling")
TOP_KEYS = [key for key in Sweep.model_fields if key != "nesting"]
IDLE = {
    "": ("apiVersion", "kind", "controller", "settings", "$schema"),
    "metric": ("impute", "impute_while_running"),
}
"""W&B's keys that have no meaning here, by section."""
LAUNCH_KEYS = ("job", "image_uri", "scheduler")
_EXAMPLES = {
    "method": "method: bayes",
    "metric.name": "name: val_loss",
    "pruner.name": "name: median",
    "parameters": "parameters: {lr: {min: 1e-4, max: 1e-2}}",
    "early_terminate.type": "type: hyperband",
}


def sweep_warnings(sweep: Sweep) -> Iterator[tuple[Location, str]]:
    if sweep.trial_limit is None and not (sweep.limits.wall_time or sweep.limits.device_hours):
        until = "stopped" if sweep.objective.target is None else "stopped or reaches metric.target"
        yield ("run_cap",), f"with no run_cap, the sweep runs until it is {until}."
    if (rule := sweep.early_terminate) and sweep.recipe and rule.bands[0] >= sweep.training.validations:
        yield ("early_terminate",), "no trial will be pruned: lower min_iter below training.validations."
    if rule and rule.min_iter and rule.max_iter:
        yield ("early_terminate", "min_iter"), f"max_iter wins, so the bands are {rule.bands}. Remove one of the two."
    for key in () if sweep.recipe else _RECIPE_ONLY:
        if key in sweep.training.model_fields_set:
            yield ("training", key), "only a recipe uses this. A program sets up its own training."
    yield from _of_command(sweep)
    for name, parameter in sweep.parameters.items():
        yield from ((("parameters", name), line) for line in _of_range(parameter, sweep.method == "grid"))
        for other, wanted in (parameter.when or {}).items():
            choices = sweep.parameters[other].choices or []
            if len(choices) > 1 and not any(matches(choice, wanted) for choice in choices):
                fix = suggest(wanted, map(str, choices))
                yield ("parameters", name, "when", other), f"{other} is never {wanted!r}, so {name} is unused. {fix}"


def _of_command(sweep: Sweep) -> Iterator[tuple[Location, str]]:
    for index, item in enumerate(sweep.command or ()):
        if (name := command.macro(item)) is not None and name not in command.MACROS:
            yield ("command", index), f"{item} is not a macro, and is left out. {suggest(name, command.MACROS)}"
        elif name is None and (inside := re.search(rf"\$\{{({'|'.join(command.MACROS)})\}}", str(item))):
            yield ("command", index), f"{inside[0]} is passed on as text here. Make it an item of its own."
    if sweep.program and sweep.command and "${program}" not in sweep.command and sweep.program not in sweep.command:
        yield ("program",), "this is unused, since the command has no ${program}."


def _of_range(parameter: Parameter, on_grid: bool) -> Iterator[str]:
    if parameter.choices is not None or on_grid:
        return
    low, high = parameter.min or 0, parameter.max or 0
    if parameter.has_exponents and low >= 0 and (0 < low < 0.1 or high < 1 or (low and high == 1) or high > 25):
        least, most = parameter.extremes
        yield (
            f"the bounds of {parameter.kind} are exponents of e, so this samples {least:.4g} to {most:.4g}. "
            f"For values from {low:g} to {high:g}, use {parameter.kind}_values."
        )
    is_positive = parameter.is_log or low > 0 or (parameter.mu or -math.inf) > 0
    if parameter.is_quantised and is_positive and parameter.number_at(0 if parameter.is_bounded else TAIL) <= 0:
        how_often = "always gives" if parameter.extremes[1] == 0 else "can give"
        yield f"rounding to q, which is {parameter.q or 1:g}, {how_often} 0. Raise the range, or lower q."
    if parameter.distribution is None and isinstance(parameter.min, int) != isinstance(parameter.max, int):
        yield "only one bound is a whole number, so real numbers are drawn. Add `distribution: uniform` to say so."


def drop_ignored_keys(values: dict[str, Any], anchors: Iterable[str]) -> Iterator[tuple[Location, str]]:
    """`anchors` are the top-level keys that hold something for an alias, which is reason enough to be there."""
    for key in [key for key in values if key in LAUNCH_KEYS]:
        del values[key]
        yield (key,), "this is for W&B's own schedulers, and is ignored. Trials run wherever `sweep agent` does."
    yield from _unknown(values, (), TOP_KEYS, [*IDLE[""], *anchors])
    for key, model in (("metric", Metric), ("early_terminate", EarlyTerminate)):
        if isinstance(values.get(key), dict):
            yield from _unknown(values[key], (key,), list(model.model_fields), IDLE.get(key, ()))
    metric = values.get("metric")
    if isinstance(metric, dict) and metric.get("goal", "minimize") not in ("minimize", "maximize"):
        goal = metric.pop("goal")
        meant = next((word for word in ("maximize", "minimize") if str(goal).lower().startswith(word[:3])), goal)
        fix = suggest(meant, ("minimize", "maximize"))
        yield ("metric", "goal"), f"{goal!r} is not a goal, so the metric is minimized, as in W&B. {fix}"


def _unknown(
    section: dict[str, Any], where: Location, known: list[str], idle: Iterable[str]
) -> Iterator[tuple[Location, str]]:
    for key in [key for key in section if key not in known]:
        del section[key]
        if key not in idle:
            yield (*where, key), f"unknown key, which is ignored. {suggest(key, known)}"


def _is_stray(name: str | int, given: object) -> bool:
    return name in TOP_KEYS and not isinstance(given, dict)


def explain_error(error: ErrorDetails) -> tuple[Location, str]:
    location, context, given = error["loc"], error.get("ctx", {}), error["input"]
    match error["type"]:
        case "mistake" if len(location) == 2 and location[0] == "parameters" and _is_stray(location[1], given):
            return location, f"{context['message']} If this is the sweep's own {location[1]}, unindent it."
        case "mistake":
            return (*location, *context["below"]), context["message"]
        case "missing":
            example = _EXAMPLES.get(".".join(map(str, location)))
            return location, f"this key is missing. Add it{f', as in `{example}`' if example else ''}."
        case "literal_error" if (location, given) == (("method",), "custom"):
            return location, "a search of your own, or of several metrics, is not supported. Use bayes, or random."
        case "literal_error":
            allowed = re.findall(r"'(.*?)'", context["expected"])
            return location, f"{given!r} is not allowed. {suggest(given, allowed)}"
        case "list_type" if location == ("command",):
            return location, 'this must be a list with an item per argument, as in [python, train.py, "${args}"].'
        case "value_error":
            return location, f"{context['error']}."
    need = re.sub(r"^\w+ should", "this must", error["msg"]).replace(" after validation", "")
    return location, f"{need}, but it is {repr(given)[:80]}."
