"""Runs `sweep prepare` and `sweep export` in a trial's process, by calling the recipe's hooks."""

import sys
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

from lightning.pytorch import LightningDataModule

from isobatch.recipes import PreparedData
from isosweep import recipes
from isosweep.errors import InputError, SweepError, suggest
from isosweep.sweepfile.command import expanded
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.sweepfile.sections import FUNCTION
from isosweep.trial.messages import Channel, Job, TaskResult
from isosweep.trial.recipe import setup as recipe_setup

_MAX_DATA_COMBINATIONS = 100


def prepare(job: Job, channel: Channel) -> None:
    """Prepare each data set that the sweep can use. A recipe without a `prepare` hook is built once instead."""
    assert job.sweep.recipe is not None
    recipe_setup.prepare_process(job)
    recipe = recipes.load_recipe(job.sweep.recipe)
    if problems := recipe.install_problems():
        raise SweepError(" ".join(problems))
    if recipe.hooks.prepare is None:
        channel.send(_build_once(job))
        return
    data_sets: list[PreparedData] = []
    for params in _data_combinations(job.sweep, recipe.data_params(job.sweep.parameters)):
        config = expanded(job.sweep.recipe_config(params))
        config["max_updates"] = config["max_updates"] or recipe_setup.PROVISIONAL_UPDATES
        recipe.check_config(config)
        prepared = recipe.hooks.prepare(config, job.downloads)
        if prepared not in data_sets:
            data_sets.append(prepared)
    details = [prepared.details for prepared in data_sets]
    summary = "\n".join(prepared.summary for prepared in data_sets)
    channel.send(TaskResult({"corpora": details}, summary))


def export(request: tuple[Path, Path, str], channel: Channel) -> None:
    """Write a checkpoint's weights to a new file. `request` is the checkpoint, that file and the recipe's name."""
    checkpoint, target, name = request
    if name not in recipes.BUILT_IN_RECIPES:
        if not FUNCTION.fullmatch(name):
            known = [*recipes.BUILT_IN_RECIPES, "package.module:function"]
            raise InputError(f"--recipe: {name!r} is not a recipe. {suggest(name, known)}")
        sys.path.insert(0, str(Path.cwd()))
    hook = recipes.load_recipe(name).hooks.export
    if hook is None:
        raise InputError(
            f"The recipe {name} has no export hook. Give its function one: build.hooks = RecipeHooks(export=...)."
        )
    if target.exists():
        raise InputError(f"{target} already exists, and was left as it is. Give the name of a new file.")
    how_to_load = hook(checkpoint, target)
    channel.send(TaskResult({}, f"Wrote {target}. {how_to_load}"))


def _build_once(job: Job) -> TaskResult:
    """Build the recipe and call its data module's `prepare_data`, so that whatever they cache is ready."""
    if job.downloads:
        raise InputError(recipes.CANNOT_DOWNLOAD)
    data = recipe_setup.build(job).train
    if isinstance(data, LightningDataModule):
        data.prepare_data()
    return TaskResult({"corpora": []}, "The recipe was built once, so whatever it caches is ready.")


def _data_combinations(sweep: Sweep, data_params: Sequence[str]) -> list[Params]:
    """Return the sweep's first sample, with each combination of the values that those parameters list."""
    choices = {}
    for name in data_params:
        if values := sweep.parameters[name].choices:
            choices[name] = values
    first_sample = sweep.sample(0)
    combinations = []
    for combination in islice(product(*choices.values()), _MAX_DATA_COMBINATIONS):
        params = first_sample | dict(zip(choices, combination, strict=True))
        combinations.append(sweep.conditions.active(params))
    return combinations
