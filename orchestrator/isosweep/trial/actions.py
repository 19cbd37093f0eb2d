"""Train, rehearse, probe or verify one configuration."""

import math
import os
from dataclasses import asdict

from isobatch.recipes.hubert.corpus.tables import Corpus
from isobatch.resume.callback import Resumable
from isobatch.units import format_bytes
from isobatch.vitals import Vitals
from isosweep.errors import SweepError
from isosweep.protocol.agents import Labels, Outcome
from isosweep.tracking.history import History
from isosweep.tracking.run import Run
from isosweep.trial.channel import Channel, Ending, Order
from isosweep.trial.entry import UnfitAgent, failure
from isosweep.trial.job import Finding, Job
from isosweep.trial.keeper import Interrupted, Keeper
from isosweep.trial.program import runner
from isosweep.trial.reporter import NEVER, Reporter, RunLogger
from isosweep.trial.setup import build, make_trainer

_LOGGED_POINTS = 200
_RELEASED = Outcome(state="released")


def run(job: Job, channel: Channel) -> None:
    if job.sweep.recipe is None:
        runner.run(job, channel)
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
        ending = Ending(reporter.outcome())
    except Interrupted as interrupted:
        ending = Ending(reporter.outcome(pruned=True) if interrupted.order is Order.PRUNE else _RELEASED)
    except (Exception, SystemExit) as error:  # loader workers die of the signal that pre-empts a whole job
        ending = Ending(_RELEASED) if channel.order() is Order.PREEMPT else failure(error, reporter.updates)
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
    resumable = Resumable(built.config["seed"], job.resume_from, job.resources.loader_workers)
    logger = RunLogger(reporter)
    keeper = Keeper(resumable, reporter, channel, job.checkpoints, job.sweep.training.checkpoint_every)
    logger.trainer = trainer = make_trainer(
        job,
        built,
        callbacks=[resumable, keeper, Vitals(reporter.log_vitals, reporter.tell_plan), reporter],
        logger=logger,
        log_every_n_steps=min(50, max_updates // _LOGGED_POINTS + 1),
        num_sanity_val_steps=0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    trainer.fit(built.module, built.train, built.validation)


def _attest(corpus: Corpus, channel: Channel) -> None:
    if reason := channel.ask(Labels(fingerprint=corpus.fingerprint)).reason:
        raise UnfitAgent(
            f"{reason} Give both the same audio, and replace {corpus.folder} with the folder that `sweep prepare` "
            "names there. If the data was meant to change, launch with --new."
        )


def _rehearse(job: Job, channel: Channel) -> None:
    built = build(job)
    trainer = make_trainer(
        job,
        built,
        callbacks=[Resumable(built.config["seed"])],
        logger=RunLogger(Reporter(job.sweep, 1, channel, None)),
        max_steps=1,
        num_sanity_val_steps=2 if job.action == "rehearse with validation" else 0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    trainer.fit(built.module, built.train, built.validation)
    if trainer.is_global_zero:
        channel.send(Finding({}, "It made an update."))


def _probe(job: Job) -> Finding:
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
        return Finding(fields, f"{plan}\nNothing was measured, because max_micro_batch is set.")
    largest = f"{plan.max_micro_batch:g} {plan.unit}".strip()
    how = f"in {fit.passes} passes{', with activation checkpointing' if fit.recomputes else ''}"
    table = (f"  {name:<12}{format_bytes(size):>12}" for name, size in asdict(fit.memory).items())
    return Finding(fields, "\n".join([str(plan), f"A micro-batch of up to {largest} fits, found {how}.", *table]))


def _verify(job: Job) -> Finding:
    built = build(job)
    verdict = make_trainer(job, built).verify(built.module, built.train)
    if verdict is None:
        raise SweepError(
            "There are no two splits to compare: the plan runs one example at a time, or the gradient is not finite. "
            "Raise the batch, --memory-limit or --max-micro-batch."
        )
    return Finding(asdict(verdict), str(verdict), verdict.split_invariant)
