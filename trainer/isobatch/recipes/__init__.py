"""Holds the built-in recipes, and defines the hooks that any recipe may have.

A recipe is a function `build(config) -> (module, data)`. It opts in to hooks with `build.hooks = RecipeHooks(...)`.
This module imports no torch, so that a sweep file can be checked without it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from isobatch.errors import UsageError

__all__ = ["Fingerprint", "PreparedData", "RecipeHooks"]

Config = TypeVar("Config", bound=BaseModel)


@dataclass(frozen=True)
class PreparedData:
    """Describes one data set that a `prepare` hook has made ready."""

    details: dict[str, Any]
    """The data set's facts as plain values, which `sweep prepare --json` lists under `corpora`."""
    summary: str
    """The text that `sweep prepare` prints."""


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the data that a trial is about to train on."""

    digest: str
    """A text of 1 to 256 characters, which is the same for every copy of the same data."""
    advice: str = "Give both the same data."
    """The sentence that tells a user what to do when two machines' digests differ."""


def _is_under_data(name: str) -> bool:
    return name.startswith("data.")


@dataclass(frozen=True, kw_only=True)
class RecipeHooks:
    """Holds the optional functions through which a recipe serves the `sweep` commands.

    A hook reports a user's mistake by raising `isobatch.UsageError`, which is shown without a traceback.
    """

    config_model: type[BaseModel] | None = None
    """A pydantic model that the config must satisfy before `build` or `prepare` is called."""
    is_data_param: Callable[[str], bool] = _is_under_data
    """Says whether the parameter with this dotted name decides the data. By default, those under `data` do."""
    prepare: Callable[[Mapping[str, Any], Sequence[str]], PreparedData] | None = None
    """Makes one config's data ready, for `sweep prepare`. Its second argument has the values of `--download`."""
    data_fingerprint: Callable[[Any], Fingerprint | None] | None = None
    """Identifies the data module or training loader that `build` returned. None means that it is not compared."""
    export: Callable[[Path, Path], str] | None = None
    """Writes a checkpoint's weights to a new file, for `sweep export`, and returns a sentence on how to load them."""
    check_install: Callable[[], list[str]] | None = None
    """Returns a message for each problem with this machine's libraries that would make the recipe fail."""


def parse_config(model: type[Config], config: Mapping[str, Any], recipe: str) -> Config:
    """Validate a recipe's config against its model. Raises a `UsageError` that names each bad parameter."""
    try:
        return model.model_validate(config)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(map(str, problem["loc"]))
            problems.append(f"{name}: {problem['msg']}")
        raise UsageError(f"The {recipe} recipe cannot use its parameters. {'; '.join(problems)}.") from None
