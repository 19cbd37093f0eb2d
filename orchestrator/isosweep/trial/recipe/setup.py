"""Builds a job's recipe into a module and its data, and makes the trainer for them."""

import gc
import logging
import math
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

import isobatch
from isosweep import recipes
from isosweep.errors import InputError
from isosweep.sweepfile.command import expanded
from isosweep.trial.messages import Job
from isosweep.trial.recipe import placed_ranks
from isosweep.trial.recipe.trainer import LoaderMeasured, RecipeTrainer, StopAtLoader

log = logging.getLogger("isosweep")

PROVISIONAL_UPDATES = 1000
"""The `max_updates` of a recipe whose budget is in epochs, until its loader has been measured."""


@dataclass(frozen=True)
class BuiltRecipe:
    """Holds a recipe, the config that it was called with, and what it returned."""

    recipe: recipes.Recipe
    config: dict[str, Any]
    module: LightningModule
    train: Any
    """The training loader, or a data module that has the validation loader too."""
    validation: Any


def build_for_training(job: Job) -> BuiltRecipe:
    """Build the recipe with its true `max_updates`. Under a budget in epochs, it is built twice to find that out."""
    assert job.sweep.training.budget is not None
    if job.sweep.training.budget.key != "epochs":
        return build(job)
    batches = _batches_per_epoch(job, build(job))
    gc.collect()  # A module and its trainer refer to each other, and the first module's memory is needed.
    if not 0 < batches < math.inf:
        problem = "has no length" if batches else "is empty"
        raise InputError(
            f"The budget is in epochs, but the training loader {problem}. Check the data, or give the budget in "
            "updates or units."
        )
    return build(job, round(job.sweep.training.budget.rungs[-1] * batches))


def build(job: Job, max_updates: int = PROVISIONAL_UPDATES) -> BuiltRecipe:
    """Prepare this process, seed it, and call the job's recipe. Raises `InputError` if that returns the wrong thing.

    `max_updates` is used only under a budget in epochs.
    """
    assert job.sweep.recipe is not None, "a program is not built"
    prepare_process(job)
    config = expanded(job.sweep.recipe_config(job.params))
    config["max_updates"] = config["max_updates"] or max_updates
    if job.sweep.training.lr_scaling.rule != "none":
        config["lr"] = _scaled_lr(job, config["lr"], config["notional_batch"])
    recipe = recipes.load_recipe(job.sweep.recipe)
    recipe.check_config(config)
    seed_everything(config["seed"], verbose=False)
    match recipe.build(dict(config)):
        case (LightningModule() as module, LightningDataModule() as data):
            return BuiltRecipe(recipe, config, module, data, None)
        case (LightningModule() as module, (train, validation)):
            return BuiltRecipe(recipe, config, module, train, validation)
    name = getattr(recipe.build, "__name__", "function") if job.sweep.runs_pickled_function else recipe.name
    raise InputError(
        f"The recipe {name} must return (module, data): a LightningModule of the `lightning` package, and "
        "a LightningDataModule or a (train, validation) pair of loaders. In place of `pytorch_lightning`, import "
        "`lightning.pytorch`."
    )


def make_trainer(job: Job, built: BuiltRecipe, **arguments: Any) -> RecipeTrainer:
    """Return a trainer with the job's devices, limits, budget and objective.

    It gets `arguments` too, and over those the sweep's `training.trainer`, apart from its callbacks.
    """
    training = job.sweep.training
    resources = job.resources
    # Under manual optimisation Lightning counts each optimizer's steps, so `ValidationSchedule` ends the run instead.
    max_steps = built.config["max_updates"] if built.module.automatic_optimization else -1
    defaults: dict[str, Any] = {
        "logger": False,
        "max_steps": max_steps,
        "enable_checkpointing": any(isinstance(item, Checkpoint) for item in arguments.get("callbacks", ())),
        "enable_progress_bar": any(isinstance(item, ProgressBar) for item in arguments.get("callbacks", ())),
        "enable_model_summary": False,
    }
    from_file = training.trainer.model_dump(exclude={"callbacks"}, exclude_none=True) if training.trainer else {}
    if job.placement is None:
        # The ranks are already running, whatever Slurm's variables suggest.
        defaults |= {"devices": resources.ranks, "plugins": [LightningEnvironment()]}
    else:
        defaults |= placed_ranks.trainer_arguments(job)
    trainer = RecipeTrainer(
        built.config["max_updates"],
        max_micro_batch=job.max_micro_batch,
        memory_limit=resources.memory_limit,
        equal_micro_batches=training.equal_micro_batches,
        accelerator="cuda" if resources.gpus else "cpu",
        precision=training.precision,
        default_root_dir=job.folder,
        **(defaults | job.split_options | arguments | from_file),
    )
    trainer.check_logged_value(job.sweep.objective.logged_name)
    return trainer


def prepare_process(job: Job) -> None:
    """Let the working folder be imported from, set torch's threads and TF32, and hide Lightning's tips."""
    sys.path.insert(0, str(Path.cwd()))
    torch.set_num_threads(max(1, job.resources.threads // job.resources.ranks))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job.sweep.training.tf32
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec")


def _batches_per_epoch(job: Job, built: BuiltRecipe) -> float:
    """Return the training loader's length. A trainer finds it, since a data module's hooks may ask for one."""
    trainer = make_trainer(job, built, callbacks=[StopAtLoader()])
    with suppress(LoaderMeasured):
        trainer.fit(built.module, built.train)
    return trainer.num_training_batches


def _scaled_lr(job: Job, lr: float, notional_batch: float) -> float:
    """Return the rate that the sweep's `lr_scaling` gives at this batch, and say so in the log."""
    scaling = job.sweep.training.lr_scaling
    rule = recipes.import_function(scaling.rule, "lr_scaling") if ":" in scaling.rule else scaling.rule
    reference_batch = scaling.reference_batch or 0
    scaled = isobatch.scale_lr(lr, notional_batch, reference_batch, rule)
    log.info(
        "lr %.4g at batch %g becomes %.4g at batch %g (%s).", lr, reference_batch, scaled, notional_batch, scaling.rule
    )
    return scaled
