"""Train, rehearse, probe or verify one configuration.

From a job to the user's module, its data and a trainer.
"""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything

import isobatch
from isobatch.recipes.hubert.corpus.audio import Corpus
from isobatch.resume import ExactResume
from isobatch.stats import StatsMonitor
from isobatch.units import format_bytes
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import DataFingerprint, Outcome
from isosweep.sweepfile.command import expanded
from isosweep.tracking.history import History
from isosweep.tracking.wandb_exporter import Run
from isosweep.trial import program_runner
from isosweep.trial.keeper import Interrupted, Keeper
from isosweep.trial.main import AgentUnusableError, failure
from isosweep.trial.messages import Channel, Job, StopRequest, TaskResult, TrialEnded
from isosweep.trial.reporter import NEVER, Reporter, RunLogger

log = logging.getLogger("isosweep")
_LOGGED_POINTS = 200
_RELEASED = Outcome(state="released")


@dataclass(frozen=True)
class BuiltRecipe:
    config: dict[str, Any]
    module: LightningModule
    train: Any
    """A loader, or a data module that has the validation loader too."""
    validation: Any


def build(job: Job) -> BuiltRecipe:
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
            return BuiltRecipe(config, module, data, None)
        case (LightningModule() as module, (train, validation)):
            return BuiltRecipe(config, module, train, validation)
    raise InputError(
        f"The recipe {job.sweep.recipe} must return (module, data): a LightningModule of the `lightning` package, and "
        "a LightningDataModule or a (train, validation) pair of loaders."
    )


def make_trainer(job: Job, built: BuiltRecipe, **arguments: Any) -> isobatch.Trainer:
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


def run(job: Job, channel: Channel) -> None:
    if job.sweep.recipe is None:
        program_runner.run(job, channel)
    elif job.action == "train":
        _train(job, channel)
    elif job.action in ("probe", "verify"):
        channel.send(_probe(job) if job.action == "probe" else _verify(job))
    else:
        _rehearse(job, channel)


def _train(job: Job, channel: Channel) -> None:
    is_first, wandb_run = os.environ.get("LOCAL_RANK", "0") == "0", None
    if job.tracking and is_first:
        history = History(job.checkpoints, job.tracking.attempt)
        wandb_run = Run(job.sweep, job.number, job.params, job.tracking, job.folder, history)
    reporter = Reporter(job.sweep, job.sweep.recipe_config(job.params)["max_updates"], channel, wandb_run)
    try:
        _fit(job, reporter, channel)
        ending = TrialEnded(reporter.outcome())
    except Interrupted as interrupted:
        ending = TrialEnded(reporter.outcome(pruned=True) if interrupted.order is StopRequest.PRUNE else _RELEASED)
    except (Exception, SystemExit) as error:  # loader workers die of the signal that pre-empts a whole job
        ending = TrialEnded(_RELEASED) if channel.order() is StopRequest.PREEMPT else failure(error, reporter.updates)
    if ending.outcome is _RELEASED and wandb_run is not None:
        wandb_run.finish(None)  # before the next attempt can open the same run
    if is_first or ending.outcome.state == "failed":
        accepted = channel.ask(ending)
        if wandb_run is not None:
            wandb_run.finish(accepted, ending.outcome.cause)


def _fit(job: Job, reporter: Reporter, channel: Channel) -> None:
    built = build(job)
    max_updates, rate = built.config["max_updates"], built.config.get("lr")
    reporter.applied_lr = rate if isinstance(rate, int | float) and math.isfinite(rate) else None
    if reporter.run is not None:
        if isinstance(corpus := getattr(built.train, "corpus", None), Corpus):
            _attest(corpus, channel)
            reporter.run.configure({"labels_fingerprint": corpus.fingerprint})
        reporter.run.configure({"agent": job.agent, "max_updates": max_updates, "applied_lr": rate})
    resumable = ExactResume(built.config["seed"], job.resume_from, job.resources.loader_workers)
    logger = RunLogger(reporter)
    keeper = Keeper(resumable, reporter, channel, job.checkpoints, job.sweep.training.checkpoint_every)
    logger.trainer = trainer = make_trainer(
        job,
        built,
        callbacks=[resumable, keeper, StatsMonitor(reporter.log_vitals, reporter.tell_plan), reporter],
        logger=logger,
        log_every_n_steps=min(50, max_updates // _LOGGED_POINTS + 1),
        num_sanity_val_steps=0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    trainer.fit(built.module, built.train, built.validation)


def _attest(corpus: Corpus, channel: Channel) -> None:
    if reason := channel.ask(DataFingerprint(fingerprint=corpus.fingerprint)).reason:
        raise AgentUnusableError(
            f"{reason} Give both the same audio, and replace {corpus.folder} with the folder that `sweep prepare` "
            "names there. If the data was meant to change, launch with --new."
        )


def _rehearse(job: Job, channel: Channel) -> None:
    built = build(job)
    trainer = make_trainer(
        job,
        built,
        callbacks=[ExactResume(built.config["seed"])],
        logger=RunLogger(Reporter(job.sweep, 1, channel, None)),
        max_steps=1,
        num_sanity_val_steps=2 if job.action == "rehearse with validation" else 0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    trainer.fit(built.module, built.train, built.validation)
    if trainer.is_global_zero:
        channel.send(TaskResult({}, "It made an update."))


def _probe(job: Job) -> TaskResult:
    built = build(job)
    trainer = make_trainer(job, built)
    plan, fit = trainer.probe(built.module, built.train), trainer._measurements
    fields = {
        "max_micro_batch": plan.max_micro_batch,
        "micro_batch": plan.micro_batch,
        "accumulation_steps": plan.accumulation_steps,
        "passes": fit.passes if fit else 0,
        "activation_checkpointing": bool(fit and fit.recomputes),
        "memory": asdict(fit.memory) if fit else None,
    }
    if fit is None:
        return TaskResult(fields, f"{plan}\nNothing was measured, because max_micro_batch is set.")
    largest = f"{plan.max_micro_batch:g} {plan.unit}".strip()
    how = f"in {fit.passes} passes{', with activation checkpointing' if fit.recomputes else ''}"
    table = (f"  {name:<12}{format_bytes(size):>12}" for name, size in asdict(fit.memory).items())
    return TaskResult(fields, "\n".join([str(plan), f"A micro-batch of up to {largest} fits, found {how}.", *table]))


def _verify(job: Job) -> TaskResult:
    built = build(job)
    verdict = make_trainer(job, built).verify(built.module, built.train)
    if verdict is None:
        raise SweepError(
            "There are no two splits to compare: the plan runs one example at a time, or the gradient is not finite. "
            "Raise the batch, --memory-limit or --max-micro-batch."
        )
    return TaskResult(asdict(verdict), str(verdict), verdict.split_invariant)
