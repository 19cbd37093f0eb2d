"""Runs a trial's process for the commands in `train.py`, and answers it in place of an agent and a controller."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from isosweep import host
from isosweep.agent import processes
from isosweep.agent.devices import DeviceLimits
from isosweep.cli import output
from isosweep.cli.agent import open_device_pool
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import DataFingerprint, FingerprintCheck, Progress, PruneDecision, Report, WandbRunInfo
from isosweep.protocol.records import TrialRecord
from isosweep.settings import Settings, redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.trial.messages import Job, TaskResult, TrialEnded

_Action = Literal["train", "probe", "verify", "prepare"]


def run_job(action: _Action, sweep: Sweep, limits: DeviceLimits, as_json: bool, downloads: Sequence[str] = ()) -> None:
    """Run an action on the sweep's first sample, and print its progress and its result.

    Raises `SweepError` if the trial fails, and exits with the same status if a check that it makes does not pass.
    """
    job = _make_job(action, sweep, limits, downloads)
    ending, record = _run_process(job)
    if isinstance(ending, TaskResult):
        _print_result(ending.fields, ending.text, as_json)
        if not ending.passed:
            raise SystemExit(SweepError.exit_status)
        return

    has_failed = record.state == "failed"
    if action == "train" and (as_json or not has_failed):
        text = output.describe_trial(record, sweep.objective.name, "Complete")
        _print_result(record.model_dump(mode="json"), text, as_json)
    if has_failed:
        raise _error_class(ending)(record.error)


def export_weights(checkpoint: Path, target: Path, recipe: str) -> None:
    """Write a checkpoint's weights with the recipe's export hook. That needs torch, so it runs in a trial's process."""
    ending = processes.call("isosweep.trial.tasks:export", (checkpoint, target, recipe))
    if isinstance(ending, TrialEnded):
        raise _error_class(ending)(ending.outcome.error)
    assert isinstance(ending, TaskResult)
    output.print_line(ending.text)


def _make_job(action: _Action, sweep: Sweep, limits: DeviceLimits, downloads: Sequence[str]) -> Job:
    """Return the job for trial 0, with its devices. Raises `InputError` if the sweep or this machine cannot run it."""
    if action != "train" and sweep.recipe is None:
        raise InputError(f"`sweep {action}` needs a recipe, and this sweep runs a program.")
    pool = open_device_pool(limits)
    precision = "32-true" if action == "prepare" else sweep.training.precision
    if not pool.supports(precision):
        raise InputError(f"training.precision is {precision}, which {pool} cannot run. Use 16-mixed.")

    # Preparing data takes every slot for a single process, so that it has every core.
    resources = pool.take(pool.slots if action == "prepare" else sweep.training.devices, precision=precision)
    assert resources is not None
    if action == "prepare":
        resources = replace(resources, ranks=1)
    wandb_run = WandbRunInfo(run_id=secrets.token_hex(8), commit=host.git_commit())
    return Job(
        action, sweep, 0, sweep.sample(0), resources, Settings.load().home, wandb_run, downloads=tuple(downloads)
    )


def _run_process(job: Job) -> tuple[TrialEnded | TaskResult, TrialRecord]:
    """Run the job, and return its last message with the record that a controller would have of it."""
    record = TrialRecord(number=0, state="running", params=job.params, attempts=1)
    if job.action != "prepare":
        output.print_stderr(record.settings)
    with processes.started(job, log=None) as trial:
        message = trial.receive(None)
        while not isinstance(message, TrialEnded | TaskResult):
            if isinstance(message, Report):
                record = _on_report(record, message, job.sweep)
                trial.reply(PruneDecision())  # With nothing to compare it with, the trial always goes on.
            elif isinstance(message, DataFingerprint):
                trial.reply(FingerprintCheck())
            elif isinstance(message, Progress):
                record = _on_progress(record, message)
            message = trial.receive(None)
        if isinstance(message, TrialEnded):
            record = _on_ended(record, message)
        trial.reply(record)
        trial.let_finish()
    return message, record


def _on_report(record: TrialRecord, report: Report, sweep: Sweep) -> TrialRecord:
    """Print a validation's result, and return the record with its metrics."""
    if sweep.recipe is not None:  # A program prints for itself.
        position = f"{report.step + 1}/{sweep.training.validations} after {report.updates} updates"
        output.print_stderr(f"validation {position}: {sweep.objective.name} {report.value:.6g}")
    return record.model_copy(update={"metrics": report.metrics, "noise_scale": report.noise_scale})


def _on_progress(record: TrialRecord, progress: Progress) -> TrialRecord:
    """Print the message's note or batch plan, and return the record with its fields."""
    line = progress.note or progress.plan
    if line:
        output.print_stderr(line)
    return record.model_copy(update=progress.fields)


def _on_ended(record: TrialRecord, ending: TrialEnded) -> TrialRecord:
    """Return the record with the trial's outcome. Raises `KeyboardInterrupt` if the trial was told to stop."""
    outcome = ending.outcome
    if outcome.state == "released":
        raise KeyboardInterrupt
    fields = outcome.model_dump(include={"state", "value", "updates"})
    fields["error"] = outcome.error and redacted(outcome.error)
    return record.model_copy(update=fields)


def _error_class(ending: TrialEnded) -> type[SweepError]:
    return InputError if ending.bad_input else SweepError


def _print_result(fields: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        output.print_json(fields)
    else:
        output.print_line(text)
