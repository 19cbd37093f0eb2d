"""Words the errors and warnings about a sweep file, so that each says how to fix it.

The loader calls `drop_ignored_keys` before validation, `explain_error` if validation fails, and `sweep_warnings` if it
succeeds. The rules that make a file invalid are beside the models, in `schema`, `sections` and `parameters`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import ErrorDetails

from isosweep.errors import suggest
from isosweep.sweepfile import command
from isosweep.sweepfile.fields import CUSTOM_ERROR_TYPE
from isosweep.sweepfile.parameters import TAIL_QUANTILE, Parameter
from isosweep.sweepfile.sampling import matches_condition
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import EarlyTerminate, Limits, Metric, Training
from isosweep.sweepfile.yaml_reader import Location

Problem = tuple[Location, str]
"""The key that an error or a warning is about, and its message."""

TOP_LEVEL_KEYS = [key for key in Sweep.model_fields if key not in ("nesting", "floats")]
IGNORED_TOP_LEVEL_KEYS = ("apiVersion", "kind", "controller", "settings", "$schema")
"""W&B's top-level keys that mean nothing here, and get no warning."""
IGNORED_METRIC_KEYS = ("impute", "impute_while_running")
"""W&B's keys under `metric` that mean nothing here, and get no warning."""
WANDB_LAUNCH_KEYS = ("job", "image_uri", "scheduler")
"""The top-level keys of W&B Launch, which are ignored with a warning."""

_RECIPE_ONLY_KEYS = ("budget", "validations", "precision", "tf32", "lr_scaling", "trainer")
_EMBEDDED_MACRO = re.compile(rf"\$\{{({'|'.join(command.MACROS)})\}}")
_EXAMPLE_BY_MISSING_KEY = {
    "method": "method: bayes",
    "metric.name": "name: val_loss",
    "pruner.name": "name: median",
    "parameters": "parameters: {lr: {min: 1e-4, max: 1e-2}}",
    "early_terminate.type": "type: hyperband",
}
_SCORES = {"acc", "accuracy", "auc", "auroc", "bleu", "f1", "iou", "map", "precision", "recall", "reward", "rouge"}
"""The words in a metric's name that suggest that more is better."""


def drop_ignored_keys(values: dict[str, Any], anchor_keys: Iterable[str]) -> list[Problem]:
    """Remove from `values` what W&B lets pass and validation would refuse, and return the warnings about it.

    `anchor_keys` are top-level keys that define a YAML anchor. That is reason enough to be there, so they get no
    warning.
    """
    warnings: list[Problem] = []
    for key in list(values):
        if key in WANDB_LAUNCH_KEYS:
            del values[key]
            message = "this is for W&B's own schedulers, and is ignored. Trials run wherever `sweep agent` does."
            warnings.append(((key,), message))
    warnings += _drop_unknown_keys(values, (), TOP_LEVEL_KEYS, silent=[*IGNORED_TOP_LEVEL_KEYS, *anchor_keys])

    metric = values.get("metric")
    if isinstance(metric, dict):
        warnings += _drop_unknown_keys(metric, ("metric",), list(Metric.model_fields), silent=IGNORED_METRIC_KEYS)
    early_terminate = values.get("early_terminate")
    if isinstance(early_terminate, dict):
        warnings += _drop_unknown_keys(early_terminate, ("early_terminate",), list(EarlyTerminate.model_fields))
    if isinstance(metric, dict):
        warnings += _warn_of_missing_goal(metric) + _drop_unknown_goal(metric)
    return warnings


def _drop_unknown_keys(
    section: dict[str, Any], location: Location, known: list[str], silent: Iterable[str] = ()
) -> list[Problem]:
    """Remove the keys that are not `known`, and return a warning for each that is not among `silent`."""
    warnings: list[Problem] = []
    for key in list(section):
        if key in known:
            continue
        del section[key]
        if key not in silent:
            warnings.append(((*location, key), f"unknown key, which is ignored. {_fix_for_key(key, known)}"))
    return warnings


def _fix_for_key(key: str, known: list[str]) -> str:
    """Name the section in which an unknown key belongs, or else a known key that is spelt like it."""
    for name, section in (("limits", Limits), ("training", Training)):
        if key in section.model_fields:
            return f"Put it under `{name}`."
    return suggest(key, known)


def _warn_of_missing_goal(metric: dict[str, Any]) -> list[Problem]:
    name = str(metric.get("name"))
    words = set(re.findall("f1|[a-z]+", name.lower()))
    if "goal" in metric or "loss" in words or _SCORES.isdisjoint(words):
        return []
    return [
        (("metric",), f"it has no goal, so {name} is minimized, as in W&B. If more is better, add `goal: maximize`.")
    ]


def _drop_unknown_goal(metric: dict[str, Any]) -> list[Problem]:
    goals = ("minimize", "maximize")
    if metric.get("goal", "minimize") in goals:
        return []
    written = metric.pop("goal")
    goal_by_prefix = {"min": "minimize", "max": "maximize"}
    meant = goal_by_prefix.get(str(written).lower()[:3], written)
    message = f"{written!r} is not a goal, so the metric is minimized, as in W&B. {suggest(meant, goals)}"
    return [(("metric", "goal"), message)]


def explain_error(error: ErrorDetails) -> Problem:
    """Return the key that one of pydantic's errors is about, and a message that says the fix."""
    location = error["loc"]
    context = error.get("ctx", {})
    given = error["input"]
    error_type = error["type"]

    if error_type == CUSTOM_ERROR_TYPE:
        if _is_top_level_key_under_parameters(location, given):
            return location, f"{context['message']} If this is the sweep's own {location[1]}, unindent it."
        return (*location, *context["below"]), context["message"]
    if error_type == "missing":
        example = _EXAMPLE_BY_MISSING_KEY.get(".".join(map(str, location)))
        fix = f"Add it, as in `{example}`." if example else "Add it."
        return location, f"this key is missing. {fix}"
    if error_type == "literal_error":
        if location == ("method",) and given == "custom":
            return location, "a search of your own, or of several metrics, is not supported. Use bayes, or random."
        allowed = re.findall(r"'(.*?)'", context["expected"])
        return location, f"{given!r} is not allowed. {suggest(given, allowed)}"
    if error_type == "list_type" and location == ("command",):
        return location, 'this must be a list with an item per argument, as in [python, train.py, "${args}"].'
    if error_type == "string_type" and isinstance(given, bool):
        return location, "this must be text, but YAML reads words such as on, off, yes and no as booleans. Add quotes."
    if error_type == "value_error":
        return location, f"{context['error']}."
    requirement = re.sub(r"^\w+ should", "this must", error["msg"]).replace(" after validation", "")
    return location, f"{requirement}, but it is {repr(given)[:80]}."


def _is_top_level_key_under_parameters(location: Location, given: object) -> bool:
    """Return whether a parameter looks like a top-level key, such as `run_cap: 5`, that is indented by accident."""
    is_parameter = len(location) == 2 and location[0] == "parameters"
    return is_parameter and location[1] in TOP_LEVEL_KEYS and not isinstance(given, dict)


def sweep_warnings(sweep: Sweep) -> Iterator[Problem]:
    """Yield warnings about a valid sweep that probably does not do what its author meant."""
    limits = sweep.limits
    if sweep.trial_limit is None and not (limits.wall_time or limits.device_hours or limits.full_trials):
        until = "stopped" if sweep.objective.target is None else "stopped or reaches metric.target"
        yield ("run_cap",), f"with no run_cap or limits.full_trials, the sweep runs until it is {until}."
    yield from _early_terminate_warnings(sweep)
    if not sweep.pauses_trials and "paused_trials" in limits.model_fields_set:
        yield ("limits", "paused_trials"), "only method: freeze_thaw pauses trials, and not on a ladder of budgets."
    yield from _unused_training_warnings(sweep)
    yield from _command_warnings(sweep)
    for name, parameter in sweep.parameters.items():
        if parameter.choices is None and sweep.method != "grid":
            for message in _range_warnings(parameter):
                yield ("parameters", name), message
        yield from _condition_warnings(sweep, name)
        whole_numbers = [value for value in parameter.values or () if type(value) is int]
        if twins := [value for value in whole_numbers if value in sweep.floats.get(name, ())]:
            yield ("parameters", name), f"{twins[0]} and {twins[0]}.0 count as one value. Keep the one that is meant."


def _unused_training_warnings(sweep: Sweep) -> Iterator[Problem]:
    training = sweep.training
    if sweep.recipe:
        if training.replace_trainer:
            yield ("training", "replace_trainer"), "only a program uses this. A recipe always has our trainer."
        return
    for key in _RECIPE_ONLY_KEYS:
        is_applied = key == "tf32" and training.replace_trainer
        if key in training.model_fields_set and not is_applied:
            yield ("training", key), "only a recipe uses this. A program sets up its own training."


def _early_terminate_warnings(sweep: Sweep) -> Iterator[Problem]:
    rule = sweep.early_terminate
    if rule is None:
        return
    if sweep.has_known_length and rule.bands[0] >= sweep.training.validations:
        yield ("early_terminate",), "no trial will be pruned: lower min_iter below training.validations."
    if rule.min_iter and rule.max_iter:
        yield ("early_terminate", "min_iter"), f"max_iter wins, so the bands are {rule.bands}. Remove one of the two."


def _command_warnings(sweep: Sweep) -> Iterator[Problem]:
    if not sweep.command:
        return
    for index, item in enumerate(sweep.command):
        macro = command.macro_name(item)
        if macro is None:
            embedded = _EMBEDDED_MACRO.search(str(item))
            if embedded:
                yield ("command", index), f"{embedded[0]} is passed on as text here. Make it an item of its own."
        elif macro not in command.MACROS:
            fix = suggest(macro, [*command.MACROS, *command.VARIABLES])
            yield ("command", index), f"{item} is not a macro, and is left out. {fix}"
    if sweep.program and "${program}" not in sweep.command and sweep.program not in sweep.command:
        yield ("program",), "this is unused, since the command has no ${program}."


def _range_warnings(parameter: Parameter) -> Iterator[str]:
    low = parameter.min or 0
    high = parameter.max or 0
    if parameter.bounds_are_exponents and _bounds_look_like_values(low, high):
        least, greatest = parameter.extremes
        yield (
            f"the bounds of {parameter.kind} are exponents of e, so this samples {least:.4g} to {greatest:.4g}. "
            f"For values from {low:g} to {high:g}, use {parameter.kind}_values."
        )

    is_meant_to_be_positive = parameter.is_log or low > 0 or (parameter.mu or 0) > 0
    if parameter.is_quantised and is_meant_to_be_positive:
        lowest_quantile = 0 if parameter.is_bounded else TAIL_QUANTILE
        if parameter.number_at(lowest_quantile) <= 0:
            how_often = "always gives" if parameter.extremes[1] == 0 else "can give"
            yield f"rounding to q, which is {parameter.q or 1:g}, {how_often} 0. Raise the range, or lower q."

    if parameter.distribution is None and isinstance(parameter.min, int) != isinstance(parameter.max, int):
        yield "only one bound is a whole number, so real numbers are drawn. Add `distribution: uniform` to say so."


def _bounds_look_like_values(low: float, high: float) -> bool:
    """Return whether bounds that count as exponents were probably meant as values, such as 1e-5 to 0.1 or 32 to 256."""
    if low < 0:
        return False
    looks_like_a_rate = 0 < low < 0.1 or high < 1 or (low > 0 and high == 1)
    looks_like_a_size = high > 25
    return looks_like_a_rate or looks_like_a_size


def _condition_warnings(sweep: Sweep, name: str) -> Iterator[Problem]:
    when = sweep.parameters[name].when or {}
    for parent, wanted in when.items():
        choices = sweep.parameters[parent].choices or []
        if len(choices) > 1 and not any(matches_condition(choice, wanted) for choice in choices):
            fix = suggest(wanted, map(str, choices))
            yield ("parameters", name, "when", parent), f"{parent} is never {wanted!r}, so {name} is unused. {fix}"
