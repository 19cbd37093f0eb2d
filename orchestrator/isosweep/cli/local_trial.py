"""Runs a trial's process for the commands in `train.py`, and answers it in place of an agent and a controller."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NoReturn

from isobatch.units import format_bytes
from isosweep import host
from isosweep.agent import processes
from isosweep.agent.devices import DeviceLimits
from isosweep.analysis.wording import describe_trial
from isosweep.cli import output
from isosweep.cli.agent import open_device_pool
from isosweep.code import comparison
from isosweep.code.python_check import check_python
from isosweep.code.requirements import find_requirements
from isosweep.environment import variables_set
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import (
    DataFingerprint,
    FingerprintCheck,
    Outcome,
    Progress,
    PruneDecision,
    Report,
    Rollback,
    WandbRunInfo,
)
from isosweep.protocol.records import TrialRecord
from isosweep.settings import Settings, redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.trial.messages import Job, TaskResult, TrialEnded

_Action = Literal["train", "probe", "verify", "prepare"]
_POLL_SECONDS = 0.5


def run_job(action: _Action, sweep: Sweep, limits: DeviceLimits, as_json: bool, downloads: Sequence[str] = ()) -> None:
    """Run an action on the sweep's first sample, and print its progress and its result.

    Raises `SweepError` if the trial fails, and exits with the same status if a check that it makes does not pass.
    """
    follower, ending = _run_to_the_end(make_job(action, sweep, limits, downloads))
    if isinstance(ending, TaskResult):
        output.print_result(ending.fields, ending.text, as_json)
        if not ending.passed:
            raise SystemExit(SweepError.exit_status)
    elif follower.record.state == "failed":
        fail(follower.record, ending, sweep, as_json and action == "train")
    elif action == "train":
        print_record(follower.record, sweep, as_json)


def compare(sweep: Sweep, memory_limits: Sequence[int]) -> None:
    """Train the sweep's first sample under each memory limit in turn, and print a row for each run."""
    if len(memory_limits) < 2:
        raise InputError("`sweep compare` needs --memory-limit at least twice. For one run, use `sweep train`.")
    rows, values = [], []
    for limit in memory_limits:
        output.print_stderr(f"Training with a memory limit of {format_bytes(limit)}.")
        with variables_set(WANDB_MODE="disabled"):
            follower, ending = _run_to_the_end(make_job("train", sweep, DeviceLimits(memory_limit=limit)))
        if follower.record.state == "failed":
            fail(follower.record, ending, sweep, as_json=False)
        value = follower.record.value
        values += [] if value is None else [value]
        rows.append([format_bytes(limit), value and f"{value:.9g}", follower.plan])
    output.print_line(f"\n{sweep.description or sweep.name}\n{follower.record.settings}")
    output.print_table(["memory limit", sweep.objective.name, "batch plan"], rows)
    if len(values) > 1 and any(values):
        difference = (max(values) - min(values)) / max(map(abs, values))
        output.print_line(f"The values differ by {100 * difference:.2g}%.")


def print_record(record: TrialRecord, sweep: Sweep, as_json: bool) -> None:
    """Print the record of a trial that has ended."""
    text = describe_trial(record, sweep.objective.name, "Complete")
    output.print_result(record.model_dump(mode="json"), text, as_json)


def fail(record: TrialRecord, ending: TrialEnded | TaskResult, sweep: Sweep, as_json: bool) -> NoReturn:
    """Raise the error of a trial that has failed, after printing its record if that is wanted as JSON."""
    if as_json:
        print_record(record, sweep, as_json)
    raise _error_class(ending)(record.error)


def export_weights(checkpoint: Path, target: Path, recipe: str) -> None:
    """Write a checkpoint's weights with the recipe's export hook. That needs torch, so it runs in a trial's process."""
    ending = processes.call("isosweep.trial.tasks:export", (checkpoint, target, recipe))
    if isinstance(ending, TrialEnded):
        raise _error_class(ending)(ending.outcome.error)
    assert isinstance(ending, TaskResult)
    output.print_line(ending.text)


def make_job(action: _Action, sweep: Sweep, limits: DeviceLimits, downloads: Sequence[str] = ()) -> Job:
    """Return the job for trial 0, with its devices. Raises `InputError` if the sweep or this machine cannot run it."""
    if action != "train" and sweep.recipe is None:
        advice = " For a script, use `sweep train FILE --memory-limit SIZE` or `sweep compare`."
        refusal = f"`sweep {action}` needs a recipe, and this sweep runs a program."
        raise InputError(refusal if action == "prepare" else refusal + advice)
    python = check_python(sweep, find_requirements(sweep, sweep.modules).imports)
    if python.problem and sweep.recipe is None:  # A recipe's own errors say more.
        raise InputError(f"The trial cannot run: {python.problem}")
    if python.warning:
        output.print_warning(python.warning)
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
    home = Settings.load().home
    job = Job(action, sweep.for_trial(), 0, sweep.sample(0), resources, home, wandb_run, downloads=tuple(downloads))
    return replace(job, imports=python.imports, packages=python.packages)


class Follower:
    """Runs a job, prints its progress unless it `is_quiet`, and keeps the record that a controller would have of it."""

    def __init__(self, job: Job, is_quiet: bool = False) -> None:
        self.job = job
        attempts = job.tracking.attempt if job.tracking else 1
        self.record = TrialRecord(number=0, state="running", params=job.params, attempts=attempts)
        self.record.code_version = comparison.version(comparison.digests(job.sweep) or {})
        self.record.packages = job.packages
        self.rollback: Rollback | None = None
        """How far the trial must go back, if a failed audit has ended the job."""
        self.plan: str | None = None
        self._is_quiet = is_quiet
        self._notes_shown: set[str] = set()

    def run(self) -> TrialEnded | TaskResult:
        """Run the job to its end, and return its last message."""
        if self.job.action != "prepare" and (params := self.record.varied_settings(self.job.sweep)):
            self.show(params)
        with processes.started(self.job, log=None) as trial:
            while not isinstance(message := trial.receive(_POLL_SECONDS), TrialEnded | TaskResult):
                self.on_message(message, trial)
            if isinstance(message, TrialEnded):
                self._on_ended(message.outcome)
            trial.reply(None if self.rollback else self.record)
            trial.let_finish()
        return message

    def on_message(self, message: object, trial: processes.TrialProcesses) -> None:
        """Answer a message from the trial. `message` is None if the trial has sent nothing for a moment."""
        if isinstance(message, Report):
            self._on_report(message)
            trial.reply(PruneDecision())  # With nothing to compare it with, the trial always goes on.
        elif isinstance(message, DataFingerprint):
            trial.reply(FingerprintCheck())
        elif isinstance(message, Progress):
            if message.note and message.note not in self._notes_shown:
                self._notes_shown.add(message.note)
                self.show(message.note)
            if message.plan and self.job.sweep.recipe:  # A program prints its own.
                self.show(message.plan)
            self.plan = message.plan or self.plan
            fields = {name: value for name, value in message.fields.items() if name in TrialRecord.model_fields}
            self.record = self.record.model_copy(update=fields | self.record.lasting_fields)

    def on_rollback(self, rollback: Rollback) -> None:
        """Take note that a failed audit has ended the job."""
        self.rollback = rollback

    def show(self, line: str) -> None:
        """Print a line of progress."""
        if not self._is_quiet:
            output.print_stderr(line)

    def _on_ended(self, outcome: Outcome) -> None:
        """Take in the trial's outcome. Raises `KeyboardInterrupt` if the trial was told to stop."""
        if outcome.rollback is not None:
            if not outcome.rollback.is_restart:  # The trial has said why already.
                self.show(f"{outcome.error}")
            self.on_rollback(outcome.rollback)
        elif outcome.state == "released":
            raise KeyboardInterrupt
        else:
            fields = outcome.model_dump(include={"state", "value", "updates"})
            fields["error"] = outcome.error and redacted(outcome.error)
            fields["metrics"] = outcome.metrics or self.record.metrics
            self.record = self.record.model_copy(update=fields)

    def _on_report(self, report: Report) -> None:
        sweep = self.job.sweep
        if sweep.recipe is not None:  # A program prints for itself.
            position = f"{report.step + 1}/{sweep.training.validations} after {report.updates} updates"
            self.show(f"validation {position}: {sweep.objective.name} {report.value:.6g}")
        self.record = self.record.model_copy(update={"metrics": report.metrics, "noise_scale": report.noise_scale})


def _run_to_the_end(job: Job) -> tuple[Follower, TrialEnded | TaskResult]:
    """Run a job, and return its follower and its last message. With no checkpoint, a failed audit starts it again."""
    while True:
        follower = Follower(job)
        ending = follower.run()
        if follower.rollback is None:
            return follower, ending
        assert job.tracking is not None
        tracking = job.tracking.model_copy(update={"attempt": job.tracking.attempt + 1})
        job = replace(job, tracking=tracking, failed_modes=tuple(follower.rollback.failed_modes))


def _error_class(ending: TrialEnded | TaskResult) -> type[SweepError]:
    return InputError if isinstance(ending, TrialEnded) and ending.bad_input else SweepError
