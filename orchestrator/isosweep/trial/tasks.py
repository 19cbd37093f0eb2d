"""Runs a recipe without training it: for `sweep prepare`, `export`, `probe` and `verify`, and an agent's self-test."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path

from lightning.pytorch import LightningDataModule

import isobatch
from isobatch.recipes import PreparedData
from isobatch.units import format_bytes
from isosweep import recipes
from isosweep.errors import InputError, SweepError, suggest
from isosweep.sweepfile.command import expanded
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.sweepfile.sections import FUNCTION
from isosweep.trial.messages import Channel, Job, TaskResult
from isosweep.trial.recipe.callbacks import NEVER, SessionLogger
from isosweep.trial.recipe.setup import PROVISIONAL_UPDATES, build, make_trainer, prepare_process

_MAX_DATA_COMBINATIONS = 100


def prepare(job: Job, channel: Channel) -> None:
    """Prepare each data set that the sweep can use. A recipe without a `prepare` hook is built once instead."""
    assert job.sweep.recipe is not None
    prepare_process(job)
    recipe = recipes.load_recipe(job.sweep.recipe)
    if problems := recipe.install_problems():
        raise SweepError(" ".join(problems))
    if recipe.hooks.prepare is None:
        channel.send(_build_once(job))
        return
    data_sets: list[PreparedData] = []
    for params in _data_combinations(job.sweep, recipe.data_params(job.sweep.parameters)):
        config = expanded(job.sweep.recipe_config(params))
        config["max_updates"] = config["max_updates"] or PROVISIONAL_UPDATES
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


def probe(job: Job, channel: Channel) -> None:
    """Measure the largest micro-batch that fits, and send the plan with what takes the memory."""
    built = build(job)
    trainer = make_trainer(job, built)
    plan = trainer.probe(built.module, built.train)
    measured = trainer.probe_result
    fields: dict[str, object] = {
        "max_micro_batch": plan.max_micro_batch,
        "micro_batch": plan.micro_batch,
        "accumulation_steps": plan.accumulation_steps,
        "mode": plan.mode,
    }
    if measured is None:
        fields.update(passes=0, activation_checkpointing=False, memory=None)
        reason = "max_micro_batch is set" if job.max_micro_batch else "this step is tried on the whole batch first"
        channel.send(TaskResult(fields, f"{plan}\nNothing was measured, because {reason}."))
        return
    memory = asdict(measured.memory)
    fields.update(passes=measured.passes, activation_checkpointing=bool(measured.recomputes), memory=memory)
    largest = f"{plan.max_micro_batch:g} {plan.unit}".strip()
    how = f"in {measured.passes} passes"
    if measured.recomputes:
        how += ", with activation checkpointing"
    lines = [str(plan), f"A micro-batch of up to {largest} fits, found {how}."]
    lines += [f"  {name:<12}{format_bytes(size):>12}" for name, size in memory.items()]
    channel.send(TaskResult(fields, "\n".join(lines)))


def verify(job: Job, channel: Channel) -> None:
    """Compare the first update at two splits. Raises `SweepError` if there are not two to compare."""
    built = build(job)
    result = make_trainer(job, built).verify(built.module, built.train)
    if result is None:
        raise SweepError(
            "There are no two splits to compare: the plan runs one example at a time, or the gradient is not finite. "
            "Raise the batch, --memory-limit or --max-micro-batch."
        )
    channel.send(TaskResult(asdict(result), str(result), result.split_invariant))


def self_test(job: Job, channel: Channel) -> None:
    """Make one update, after a short validation if the job asks for one, to show that this machine can."""
    built = build(job)
    trainer = make_trainer(
        job,
        built,
        callbacks=[isobatch.ExactResume(built.config["seed"])],
        logger=SessionLogger(session=None),
        max_steps=1,
        num_sanity_val_steps=2 if job.action == "self-test with validation" else 0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    trainer.fit(built.module, built.train, built.validation)
    if trainer.is_global_zero:
        channel.send(TaskResult({}, "It made an update."))


def _build_once(job: Job) -> TaskResult:
    """Build the recipe and call its data module's `prepare_data`, so that whatever they cache is ready."""
    if job.downloads:
        raise InputError(recipes.CANNOT_DOWNLOAD)
    data = build(job).train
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
