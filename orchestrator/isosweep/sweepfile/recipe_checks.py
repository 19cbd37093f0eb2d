"""Checks a built-in recipe's parameters before any trial starts.

The controller runs this too, so a user's recipe is never imported here. A trial checks its config instead.
"""

from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from isosweep import recipes
from isosweep.errors import suggest
from isosweep.sweepfile.checks import explain_error
from isosweep.sweepfile.schema import Sweep


def check_built_in(sweep: Sweep) -> list[tuple[str, str]]:
    """Return (parameter, problem) for each name that the recipe does not know, or else each value that it refuses."""
    if sweep.recipe is None or sweep.recipe not in recipes.BUILT_IN_RECIPES:
        return []
    model = recipes.load_recipe(sweep.recipe).hooks.config_model
    if model is None:
        return []
    return _unknown_names(sweep, model) or _refused_values(sweep, model)


def _unknown_names(sweep: Sweep, model: type[BaseModel]) -> list[tuple[str, str]]:
    known = [name for name in _dotted_names(model) if name != "max_updates"]  # The sweep's budget sets that one.
    problems = []
    for name in sweep.parameters:
        if name not in known:
            problems.append((name, f"the {sweep.recipe} recipe has no such parameter. {suggest(name, known)}"))
    return problems


def _refused_values(sweep: Sweep, model: type[BaseModel]) -> list[tuple[str, str]]:
    """Try each parameter's listed values, or the ends of its range, in the sweep's first sample."""
    first_sample = sweep.sample(0)
    # Only an agent knows the values of its environment variables.
    from_environment = {name for name, value in first_sample.items() if "${envvar:" in str(value)}
    problems: dict[str, str] = {}
    for name in first_sample.keys() - from_environment:
        parameter = sweep.parameters[name]
        for value in parameter.choices or parameter.extremes:
            try:
                model.model_validate(sweep.recipe_config({**first_sample, name: value}))
            except ValidationError as error:
                for location, message in map(explain_error, error.errors()):
                    problems.setdefault(".".join(map(str, location)), message)
    return sorted((name, message) for name, message in problems.items() if name not in from_environment)


def _dotted_names(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the names of the model's fields, with those of a nested model as `section.field`."""
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _dotted_names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name
