"""Warnings about a valid sweep that probably does not do what was meant."""

import math
import re
from collections.abc import Iterator

from isosweep.errors import suggest
from isosweep.sweepfile import command
from isosweep.sweepfile.cells import matches
from isosweep.sweepfile.document import Location
from isosweep.sweepfile.parameters import TAIL, Parameter
from isosweep.sweepfile.schema import Sweep

_RECIPE_ONLY = ("budget", "validations", "precision", "tf32", "lr_scaling")


def advice(sweep: Sweep) -> Iterator[tuple[Location, str]]:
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
