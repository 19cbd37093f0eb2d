"""Checks that a sweep file gives its recipe the parameters and the budget that a trial needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from isosweep.recipes import BUILT_IN_RECIPES
from isosweep.sweepfile.fields import is_number, validation_error
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.sections import Training


def check_recipe_settings(recipe: str, parameters: Mapping[str, Parameter], training: Training, is_grid: bool) -> None:
    """Raise a `validation_error` at the first key with which the recipe could not train."""
    for name in parameters:
        enclosing = next((other for other in parameters if name.startswith(f"{other}.")), None)
        if enclosing:
            message = f"{enclosing} is a parameter too, so it cannot also hold {name}. Keep one."
            raise validation_error(message, "parameters", name)
        if name == "max_updates":
            message = "this comes from the budget. Set training.budget.updates instead."
            raise validation_error(message, "parameters", name)
    if training.budget is None:
        fix = "Add `training: {budget: {updates: 1000}}`, or pass --set training.budget.updates=1000."
        raise validation_error(f"a recipe needs this, to know how long to train. {fix}", "training", "budget")
    if training.budget.epochs is not None and recipe in BUILT_IN_RECIPES:
        message = f"the {recipe} recipe draws its batches without epochs. Give units or updates."
        raise validation_error(message, "training", "budget")
    if training.budget.units is not None:
        _check_always_positive(parameters, is_grid, "notional_batch", needed_by="a budget in units")
    if training.lr_scaling.rule != "none":
        _check_always_positive(parameters, is_grid, "notional_batch", needed_by="lr_scaling")
        _check_always_positive(parameters, is_grid, "lr", needed_by="lr_scaling")


def _check_always_positive(parameters: Mapping[str, Parameter], is_grid: bool, name: str, needed_by: str) -> None:
    """Check that every trial has the parameter `name`, as a finite number above 0."""
    parameter = parameters.get(name)
    if parameter is None or parameter.when:
        message = f"{needed_by} needs a parameter named {name}, with no `when`. Add it."
        raise validation_error(message, "parameters", name)
    values: Sequence[Any] | None = parameter.choices
    if not values:
        values = parameter.grid() if is_grid else parameter.extremes
    for value in values or ():
        if not is_number(value) or not 0 < value < math.inf:
            message = f"this must be a number above 0, but it can be {value!r}."
            if parameter.is_quantised:
                message += " min rounds to 0 at this q: raise min or lower q."
            raise validation_error(message, "parameters", name)
