"""From a job to the user's module, its data and a trainer."""

import logging
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything

import isobatch
from isosweep.errors import InputError
from isosweep.sweepfile.variables import expanded
from isosweep.trial.job import Job

log = logging.getLogger("isosweep")


@dataclass(frozen=True)
class Built:
    config: dict[str, Any]
    module: LightningModule
    train: Any
    """A loader, or a data module that has the validation loader too."""
    validation: Any


def build(job: Job) -> Built:
    prepare_process(job)
    config = expanded(job.sweep.recipe_config(job.params))
    if (scaling := job.sweep.training.lr_scaling).rule != "none":
        rule = _function(scaling.rule, "lr_scaling") if ":" in scaling.rule else scaling.rule
        sampled, notional, reference = config["lr"], config["notional_batch"], scaling.reference_batch or 0
        config["lr"] = isobatch.scale_lr(sampled, notional, reference, rule)
        log.info(
            "lr %.4g at batch %g becomes %.4g at batch %g (%s).",
            sampled,
            reference,
            config["lr"],
            notional,
            scaling.rule,
        )
    recipe = _function(job.sweep.functions[0], "recipe")
    seed_everything(config["seed"], verbose=False)
    match recipe(dict(config)):
        case (LightningModule() as module, LightningDataModule() as data):
            return Built(config, module, data, None)
        case (LightningModule() as module, (train, validation)):
            return Built(config, module, train, validation)
    raise InputError(
        f"The recipe {job.sweep.recipe} must return (module, data): a LightningModule of the `lightning` package, and "
        "a LightningDataModule or a (train, validation) pair of loaders."
    )


def make_trainer(job: Job, built: Built, **arguments: Any) -> isobatch.Trainer:
    training, resources = job.sweep.training, job.resources
    # Under manual optimisation Lightning counts each optimizer's steps, so the reporter ends the run instead.
    max_steps = built.config["max_updates"] if built.module.automatic_optimization else -1
    return isobatch.Trainer(
        max_micro_batch=job.max_micro_batch,
        memory_limit=resources.memory_limit,
        equal_micro_batches=training.equal_micro_batches,
        accelerator="cuda" if resources.gpus else "cpu",
        devices=resources.ranks,
        plugins=[LightningEnvironment()],  # our ranks are already running, whatever Slurm's variables suggest
        precision=training.precision,
        default_root_dir=job.folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"logger": False, "max_steps": max_steps, "max_epochs": -1, **arguments},
    )


def prepare_process(job: Job) -> None:
    sys.path.insert(0, str(Path.cwd()))
    torch.set_num_threads(max(1, job.resources.threads // job.resources.ranks))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job.sweep.training.tf32
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec")


def _function(path: str, key: str) -> Callable[..., Any]:
    module_name, name = path.split(":")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {module_name} in {Path.cwd()}. Start from the folder that has it."
        ) from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {module.__file__} has no function {name}. Check the name after the colon.")
    return function
