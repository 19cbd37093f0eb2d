"""`sweep train`, `probe`, `verify`, `prepare` and `export`: work in a trial's process, with no controller."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isosweep import host
from isosweep.agent import processes
from isosweep.agent.devices import DeviceLimits
from isosweep.cli import output
from isosweep.cli.working import open_pool
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import DataFingerprint, FingerprintCheck, Progress, PruneDecision, Report, WandbRunInfo
from isosweep.protocol.records import TrialRecord
from isosweep.settings import Settings, redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.trial.messages import Job, TaskResult, TrialEnded


def run(action: Any, sweep: Sweep, limits: DeviceLimits, as_json: bool, downloads: Sequence[str] = ()) -> None:
    if action != "train" and sweep.recipe is None:
        raise InputError(f"`sweep {action}` needs a recipe, and this sweep runs a program.")
    pool = open_pool(limits)
    if action != "prepare" and sweep.training.precision not in pool.precisions:
        raise InputError(f"training.precision is {sweep.training.precision}, which {pool} cannot run. Use 16-mixed.")
    resources = pool.take(pool.slots if action == "prepare" else sweep.training.devices)
    assert resources is not None
    resources = replace(resources, ranks=1) if action == "prepare" else resources  # so that it has every core
    tracking = WandbRunInfo(run_id=secrets.token_hex(8), commit=host.git_commit())
    job = Job(action, sweep, 0, sweep.sample(0), resources, Settings.load().home, tracking, downloads=tuple(downloads))
    record = TrialRecord(number=0, state="running", params=job.params, attempts=1)
    if action != "prepare":
        output.note(record.settings)
    with processes.started(job, log=None) as ranks:
        while not isinstance(message := ranks.receive(None), TrialEnded | TaskResult):
            record = _updated(record, message, sweep)
            if isinstance(message, Report | DataFingerprint):
                ranks.reply(PruneDecision() if isinstance(message, Report) else FingerprintCheck())
        if isinstance(message, TrialEnded):
            record = _ended(record, message)
        ranks.reply(record)
        ranks.let_finish()
    if isinstance(message, TaskResult):
        _show(message.fields, message.text, as_json)
        if not message.passed:
            raise SystemExit(SweepError.exit_status)
        return
    if action == "train" and (as_json or record.state != "failed"):
        _show(record.model_dump(mode="json"), output.describe(record, sweep.objective.name, "Complete"), as_json)
    if record.state == "failed":
        raise (InputError if message.bad_input else SweepError)(record.error)


def export(checkpoint: Path, target: Path) -> None:
    if isinstance(found := processes.call("isosweep.trial.tasks:export", (checkpoint, target)), TrialEnded):
        raise (InputError if found.bad_input else SweepError)(found.outcome.error)
    assert isinstance(found, TaskResult)
    output.say(found.text)


def _ended(record: TrialRecord, ending: TrialEnded) -> TrialRecord:
    outcome = ending.outcome
    if outcome.state == "released":
        raise KeyboardInterrupt
    error = outcome.error and redacted(outcome.error)
    return record.model_copy(update=outcome.model_dump(include={"state", "value", "updates"}) | {"error": error})


def _updated(record: TrialRecord, message: Any, sweep: Sweep) -> TrialRecord:
    if isinstance(message, Report):
        if sweep.recipe is not None:  # a program prints for itself
            place = f"{message.step + 1}/{sweep.training.validations} after {message.updates} updates"
            output.note(f"validation {place}: {sweep.objective.name} {message.value:.6g}")
        return record.model_copy(update={"metrics": message.metrics, "noise_scale": message.noise_scale})
    if isinstance(message, Progress):
        if line := message.note or message.plan:
            output.note(line)
        return record.model_copy(update=message.fields)
    return record


def _show(fields: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        output.print_json(fields)
    else:
        output.say(text)
