"""Checking a built-in recipe's parameters before any trial starts. A user's recipe is never imported here."""

from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from isobatch.recipes.hubert.config import HubertConfig
from isosweep.errors import suggest
from isosweep.sweepfile.checks import explain_error
from isosweep.sweepfile.schema import Sweep

_CONFIGS: dict[str, type[BaseModel]] = {"hubert": HubertConfig}


def check_built_in(sweep: Sweep) -> list[tuple[str, str]]:
    """(parameter, problem) for each name that the recipe does not know, and each value that it would refuse."""
    if (model := _CONFIGS.get(sweep.recipe or "")) is None:
        return []
    known = [name for name in _names(model) if name != "max_updates"]
    if unknown := [name for name in sweep.parameters if name not in known]:
        return [(name, f"the {sweep.recipe} recipe has no such parameter. {suggest(name, known)}") for name in unknown]
    first = sweep.sample(0)
    unknowable = {name for name, value in first.items() if "${envvar:" in str(value)}
    problems: dict[str, str] = {}
    for name in first.keys() - unknowable:
        parameter = sweep.parameters[name]
        for value in parameter.choices or parameter.extremes:
            try:
                model.model_validate(sweep.recipe_config({**first, name: value}))
            except ValidationError as error:
                for location, message in map(explain_error, error.errors()):
                    problems.setdefault(".".join(map(str, location)), message)
    return sorted((name, message) for name, message in problems.items() if name not in unknowable)


def _names(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name
