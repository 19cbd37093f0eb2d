"""Builds the command line and the environment variables that a program starts with."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from ruamel.yaml import YAML

from isosweep import program_python
from isosweep.code.parameter_checks import find_parser
from isosweep.script import connection, import_hooks
from isosweep.sweepfile import command
from isosweep.sweepfile.command import TrialValues, expanded, unset_in
from isosweep.sweepfile.json_text import as_json
from isosweep.tracking import wandb_client
from isosweep.trial.messages import Job
from isosweep.trial.program.checkpoint_dir import CheckpointDir
from isosweep.trial.program.configs import config_copies

log = logging.getLogger("isosweep")


@contextmanager
def prepared_program(
    job: Job, work_dir: Path, checkpoint_dir: CheckpointDir
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Write the program's config files, and give its command line and its environment for as long as they exist."""
    sweep = job.sweep
    template = sweep.command or command.DEFAULT
    wandb_client.forget_other_runs()
    own_variables = {
        **_wandb_variables(job),
        "SWEEP_CHECKPOINT_DIR": str(checkpoint_dir.path),
        "SWEEP_SEED": str(sweep.seed),
    }
    environment = {**os.environ, **own_variables}
    for name in unset_in(f"{sweep.program} {template}", environment):
        log.warning("Warning: %s is not set on this agent, so as in W&B the command gets the text %s.", name, name)

    variables = {"trial": str(job.number), "trial_dir": str(checkpoint_dir.path)}
    values = TrialValues(variables=variables, environment=environment, parser=find_parser(sweep))
    members = expanded(sweep.as_written(job.params), values)
    config = sweep.grouped(members)
    json_file = work_dir / "config.json"
    json_file.write_text(as_json(config))
    yaml_file = work_dir / "config.yaml"
    _write_wandb_config(config, yaml_file)
    environment["WANDB_SWEEP_PARAM_PATH"] = str(yaml_file)
    environment[connection.TRIAL_VARIABLE] = json.dumps(_trial_info(job, work_dir, checkpoint_dir))

    with config_copies(job, members) as copies:
        values = replace(values, config=config, members=members, json_file=str(json_file), config_copies=copies)
        command_line = command.command_line(template, sweep.program, values)
        is_wrapped = command.python_executable(command_line) is None
        yield command_line, {**_defaults(job), **environment, **_python_variables(job, work_dir, is_wrapped)}


def _defaults(job: Job) -> dict[str, str]:
    """Return the variables that the agent's own environment overrides."""
    return {
        "OMP_NUM_THREADS": str(max(1, job.resources.threads // job.resources.ranks)),
        "PYTHONUNBUFFERED": "1",
        "WANDB_QUIET": "true",  # Otherwise `wandb.init` asks who is logged in, and waits for a server that is down.
    }


def _python_variables(job: Job, work_dir: Path, is_wrapped: bool) -> dict[str, str]:
    """Return the variables that choose the program's Python, and have it install our patches."""
    variables = {**program_python.lending_variables(), **program_python.search_variables(work_dir / "bin", is_wrapped)}
    if job.sweep.training.replace_trainer:
        variables[import_hooks.REPLACE_TRAINER] = "1"
    if job.sweep.objective.pattern is not None:
        variables[import_hooks.METRIC_PATTERN] = job.sweep.objective.pattern
    if is_wrapped:
        variables[import_hooks.UNDER_WRAPPER] = "1"
    return variables


def _write_wandb_config(config: Mapping[str, object], file: Path) -> None:
    """Write the file from which `wandb.init` reads a sweep's parameters."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # W&B reads this version, so "no" stays text and 1e-05 stays a number.
    yaml.allow_unicode = False
    entries = {name: {"value": value} for name, value in config.items()}
    yaml.dump({"wandb_version": 1, **entries}, file)


def _trial_info(job: Job, work_dir: Path, checkpoint_dir: CheckpointDir) -> dict[str, object]:
    """Return what `script.connection.trial_info` gives inside the program."""
    return {
        "folder": str(work_dir),
        "run_id": job.tracking and job.tracking.run_id,
        "metric": job.sweep.objective.name or "value",
        "logged_metric": job.sweep.objective.logged_name,
        "trainer_folder": str(checkpoint_dir.trainer_path),
        "weights_folder": str(checkpoint_dir.path.parent),
        "owner": asdict(job.owner(checkpoint_dir.first_attempt, checkpoint_dir.path.parent)),
        "verify": job.verify,
        "checkpoint_every": job.sweep.training.checkpoint_every,
        "loader_workers": job.resources.loader_workers,
        "devices": job.sweep.training.devices,
        "limits": {
            "memory_limit": job.resources.memory_limit,
            "max_micro_batch": job.max_micro_batch,
            "equal_micro_batches": job.sweep.training.equal_micro_batches,
        },
        "split_options": job.split_options,
        "failed_modes": job.failed_modes,
        "replace_trainer": job.sweep.training.replace_trainer,
        "seed": job.sweep.seed,
        "tf32": job.sweep.training.tf32,
    }


def _wandb_variables(job: Job) -> dict[str, str]:
    """Return the variables that W&B's own agent sets, and those that keep a run offline when there is no login."""
    assert job.tracking is not None
    settings = wandb_client.run_project(job.sweep, job.tracking)
    settings |= job.tracking.model_dump(include={"run_id", "sweep_id"})
    offline_reason = wandb_client.why_offline()
    if offline_reason not in (None, wandb_client.DISABLED):
        log.info("W&B is offline: %s.", offline_reason)
        settings |= {"mode": "offline", "error_reporting": os.environ.get("WANDB_ERROR_REPORTING", "false")}
    return {f"WANDB_{name.upper()}": value for name, value in settings.items() if value}
