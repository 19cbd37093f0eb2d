"""Trains a recipe with a `TrialSession`. Importing this loads torch, Lightning and wandb, as the fork server needs."""

import math
import os

from lightning.pytorch.callbacks import ModelCheckpoint

from isobatch import ExactResume
from isosweep.errors import InputError
from isosweep.protocol.agent_api import DataFingerprint
from isosweep.script.lightning.attach import attach
from isosweep.script.patches.lightning import redirect_checkpoints
from isosweep.script.patches.standard_library import redirect_standard_library
from isosweep.script.session import TrialStopped
from isosweep.trial.failures import AgentUnusableError, ending_of_error
from isosweep.trial.messages import Channel, Job, TrialEnded
from isosweep.trial.recipe import placed_ranks
from isosweep.trial.recipe.callbacks import NEVER, SessionLogger, ValidationSchedule
from isosweep.trial.recipe.setup import BuiltRecipe, build_for_training, make_trainer
from isosweep.trial.recipe.trainer import build_callbacks
from isosweep.trial.session import TrialSession

_LOGGED_ROWS = 200
"""About how many rows a short run logs to W&B."""
_MAX_LOG_INTERVAL = 50


def train(job: Job, channel: Channel) -> None:
    """Train one rank of a recipe until it completes, fails or is asked to stop, and finish its session."""
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if job.placement is not None:
        rank = job.placement.rank
        job = placed_ranks.join(job)
    session = TrialSession(job, channel, job.checkpoints, is_rank_zero=rank == 0)
    session.run.open()
    owner = job.owner(1, job.checkpoints or job.folder / "work")
    redirect_checkpoints(ModelCheckpoint, owner)
    redirect_standard_library(owner, writes=False)  # This process also writes the trial's own checkpoints.
    try:
        _fit(job, session, channel)
        ending = TrialEnded(session.outcome())
    except TrialStopped as stopped:
        session.is_pruned = stopped.is_pruned
        ending = TrialEnded(session.outcome() if session.is_pruned else session.unfinished_outcome())
    except (Exception, SystemExit) as error:
        if session.early_outcome is not None:
            ending = TrialEnded(session.early_outcome)
        elif session.is_asked_to_release():
            # Loader workers die of the signal that pre-empts a whole job, and that is no failure of the trial.
            ending = TrialEnded(session.unfinished_outcome())
        else:
            ending = ending_of_error(error)
    session.finish(ending)
    if job.placement is not None and rank > 0 and ending.outcome.state != "failed":
        channel.ask(ending)  # This rank has a command of its own, which waits for its outcome.


def _fit(job: Job, session: TrialSession, channel: Channel) -> None:
    built = build_for_training(job)
    max_updates = built.config["max_updates"]
    lr = built.config.get("lr")
    if session.is_rank_zero:
        _check_data_fingerprint(built, session, channel)
    assert job.sweep.training.budget is not None
    about = {"budget": job.sweep.training.budget.rungs[-1], "seed": built.config["seed"]}
    unless_parameters = {name: value for name, value in about.items() if name not in job.params}
    session.run.describe({"agent": job.agent, "max_updates": max_updates, "applied_lr": lr, **unless_parameters})

    session.applied_lr = lr if isinstance(lr, int | float) and math.isfinite(lr) else None
    resume = ExactResume(built.config["seed"], job.resume_from, job.resources.loader_workers, verify=job.verify)
    schedule = ValidationSchedule(session, max_updates)
    logger = SessionLogger(session)
    trainer = make_trainer(
        job,
        built,
        callbacks=[*build_callbacks(job.sweep.training.trainer), schedule],
        logger=logger,
        log_every_n_steps=min(_MAX_LOG_INTERVAL, max_updates // _LOGGED_ROWS + 1),
        num_sanity_val_steps=0,
        check_val_every_n_epoch=None,
        val_check_interval=NEVER,
    )
    logger.trainer = trainer
    schedule.after_report = attach(trainer, session, resume, trainer.first_given_callback).request_checkpoint
    trainer.fit(built.module, built.train, built.validation)
    if not session.iterations:
        raise InputError(
            f"Training ended after {session.progress} updates, before any validation. Is the loader empty?"
        )


def _check_data_fingerprint(built: BuiltRecipe, session: TrialSession, channel: Channel) -> None:
    """Raise `AgentUnusableError` if the sweep's other trials had other data for the same parameters."""
    found = built.recipe.fingerprint(built.train, session.job.params)
    if found is None:
        return
    fingerprint, data_params = found
    check = channel.ask(DataFingerprint(fingerprint=fingerprint.digest, data_params=data_params))
    if check.reason:
        raise AgentUnusableError(
            f"{check.reason} {fingerprint.advice} If the data was meant to change, launch with --new."
        )
    session.run.describe({"labels_fingerprint": fingerprint.digest})
