"""Lists the built-in recipes, and loads a recipe with its hooks.

The rest of isosweep knows a recipe only through this module. It imports a recipe only when asked to. The controller
asks only for built-in ones, whose packages load without torch; a user's recipe is loaded only in a trial's process.
"""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from isobatch.recipes import Fingerprint, RecipeHooks, parse_config
from isosweep.errors import InputError


@dataclass(frozen=True)
class BuiltInRecipe:
    """Holds what isosweep must know about a built-in recipe before it imports it."""

    function: str
    """The recipe's `build` function, as `module:function`."""
    template: str
    """The name of the recipe's starter sweep file, in this package's templates/ and in the repository's sweeps/."""
    preload: tuple[str, ...]
    """The slow modules that `build` imports, which the fork server loads once for all trials."""
    results_version: int
    """A number that is raised whenever a change to the recipe or the trainer alters the recipe's results."""
    unedited_digest: str
    """The `package_digest` of the recipe's source as we ship it, by which a user's edit is told from an upgrade."""


BUILT_IN_RECIPES = {
    "hubert": BuiltInRecipe(
        function="isobatch.recipes.hubert:build",
        template="hubert.yaml",
        results_version=1,
        unedited_digest="3b91ec47abab413f",
        preload=(
            "isobatch.recipes.hubert.corpus.cache",
            "isobatch.recipes.hubert.data",
            "isobatch.recipes.hubert.module",
        ),
    ),
}
DEFAULT_RECIPE = next(iter(BUILT_IN_RECIPES))
"""The recipe of the commands that read no sweep file: `sweep init` and `sweep export`."""
CANNOT_DOWNLOAD = "--download fetches LibriSpeech for the hubert recipe, and this sweep has another."
"""The error for `sweep prepare --download` with a recipe that has no `prepare` hook."""


@dataclass(frozen=True)
class Recipe:
    """Holds an imported recipe."""

    name: str
    """The recipe's name as a sweep file gives it: a built-in name, or `module:function`."""
    build: Callable[[dict[str, Any]], Any]
    hooks: RecipeHooks

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Raise a `UsageError` if the recipe has a config model that refuses this config."""
        if self.hooks.config_model is not None:
            parse_config(self.hooks.config_model, config, self.name)

    def install_problems(self) -> list[str]:
        """Return a message for each problem that the recipe finds with this machine's libraries."""
        return self.hooks.check_install() if self.hooks.check_install else []

    def data_params(self, names: Iterable[str]) -> list[str]:
        """Return those of the parameters' dotted names that decide the data, in the same order."""
        return [name for name in names if self.hooks.is_data_param(name)]

    def fingerprint(self, data: Any, names: Iterable[str]) -> tuple[Fingerprint, list[str]] | None:
        """Return the fingerprint of what `build` returned to train on, and which of these parameters decide it.

        A recipe without this hook may have wrapped a built-in recipe's data, so the built-in hooks are asked in its
        place. Returns None if no hook knows the data.
        """
        candidates = [self] if self.hooks.data_fingerprint else map(load_recipe, BUILT_IN_RECIPES)
        for recipe in candidates:
            if recipe.hooks.data_fingerprint is None:
                continue
            fingerprint = recipe.hooks.data_fingerprint(data)
            if fingerprint is not None:
                return fingerprint, recipe.data_params(names)
        return None


def load_recipe(name: str) -> Recipe:
    """Import the recipe with this built-in name, or at `module:function`. Raises `InputError` if there is none.

    Only a `RecipeHooks` in the function's `hooks` attribute counts. No function is taken for a hook by its name.
    """
    build = import_function(function_path(name), "recipe")
    hooks = getattr(build, "hooks", None)
    return Recipe(name, build, hooks if isinstance(hooks, RecipeHooks) else RecipeHooks())


def function_path(name: str) -> str:
    """Return a recipe's `module:function`, without importing it."""
    return BUILT_IN_RECIPES[name].function if name in BUILT_IN_RECIPES else name


def import_function(path: str, key: str) -> Callable[..., Any]:
    """Import `module:function`, which a sweep file gave under `key`.

    Raises `InputError` if the module or the function does not exist. An error inside the module passes through.
    """
    module_name, _, function_name = path.partition(":")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        is_this_module_missing = f"{module_name}.".startswith(f"{error.name}.")
        if not is_this_module_missing:
            raise
        raise InputError(
            f"{key}: there is no module {module_name} in {Path.cwd()}. Start from the folder that has it."
        ) from None
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"{key}: {module.__file__} has no function {function_name}. Check the name after the colon.")
    return function


def starter_sweep_file(path: Path) -> str:
    """Return the default recipe's starter sweep file, with its example commands naming `path`."""
    name = BUILT_IN_RECIPES[DEFAULT_RECIPE].template
    template = (Path(__file__).parent / "templates" / name).read_text(encoding="utf-8")
    return template.replace(f"sweeps/{name}", shlex.quote(str(path)))
