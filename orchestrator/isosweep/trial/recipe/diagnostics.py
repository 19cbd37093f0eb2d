"""Runs a recipe without training it: `sweep probe`, `sweep verify`, and an agent's self-test."""

from dataclasses import asdict

import isobatch
from isobatch.units import format_bytes
from isosweep.errors import SweepError
from isosweep.trial.messages import Channel, Job, TaskResult
from isosweep.trial.recipe.callbacks import NEVER, SessionLogger
from isosweep.trial.recipe.setup import build, make_trainer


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
