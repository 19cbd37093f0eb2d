"""The command line and the variables that a program starts with."""

import json
import logging
import os
import sys
from pathlib import Path

from ruamel.yaml import YAML

import isosweep.script
from isosweep.script import hooks, link
from isosweep.sweepfile import command
from isosweep.sweepfile.variables import expanded, unset_in
from isosweep.tracking import labels, login
from isosweep.trial.job import Job
from isosweep.trial.program.folder import Folder

log = logging.getLogger("isosweep")


def prepare(job: Job, scratch: Path, folder: Folder) -> tuple[list[str], dict[str, str]]:
    sweep, items = job.sweep, job.sweep.command or command.DEFAULT
    config = expanded(sweep.program_config(job.params))
    for name in unset_in(f"{sweep.program} {items}"):
        log.warning("Warning: %s is not set on this agent, so as in W&B the command gets the text %s.", name, name)
    (json_file := scratch / "config.json").write_text(json.dumps(config))
    yaml = YAML(typ="safe", pure=True)
    yaml.version, yaml.allow_unicode = (1, 1), False  # what W&B reads, so that "no" stays text and 1e-05 a number
    yaml.dump(
        {"wandb_version": 1} | {name: {"value": value} for name, value in config.items()}, scratch / "config.yaml"
    )
    login.forget_other_runs()
    defaults = {"OMP_NUM_THREADS": str(max(1, job.resources.threads // job.resources.ranks)), "PYTHONUNBUFFERED": "1"}
    defaults["WANDB_QUIET"] = "true"  # or `init` asks who is logged in, and waits for a server that is down
    boot = Path(isosweep.script.__file__).with_name("boot")
    ours = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(boot), os.environ.get("PYTHONPATH")))),
        "ISOSWEEP_BOOT": str(boot),
        "PATH": _path(),
        "SWEEP_CHECKPOINT_DIR": str(folder.path),
        "WANDB_SWEEP_PARAM_PATH": str(scratch / "config.yaml"),
        link.VARIABLE: json.dumps(_facts(job, scratch, folder)),
    }
    words = command.command_line(items, sweep.program, config, str(json_file))
    if not _is_python(words):
        ours[hooks.UNDER_WRAPPER] = "1"
    return words, {**defaults, **os.environ, **_for_wandb(job), **ours}


def _is_python(words: list[str]) -> bool:
    first = next((word for word in words if word != command.ENV), "")
    return Path(first).name.startswith("python")


def _path() -> str:
    """With no environment activated, `python` is the agent's own."""
    is_activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    path = os.environ.get("PATH", os.defpath)
    return path if is_activated or sys.prefix == sys.base_prefix else f"{Path(sys.executable).parent}{os.pathsep}{path}"


def _facts(job: Job, scratch: Path, folder: Folder) -> dict[str, object]:
    training, resources = job.sweep.training, job.resources
    return {
        "folder": str(scratch),
        "run_id": job.tracking and job.tracking.run_id,
        "metric": job.sweep.objective.name or "value",
        "trainer_folder": str(folder.trainer_path),
        "checkpoint_every": training.checkpoint_every,
        "memory_limit": resources.memory_limit,
        "loader_workers": resources.loader_workers,
        "max_micro_batch": job.max_micro_batch,
        "equal_micro_batches": training.equal_micro_batches,
    }


def _for_wandb(job: Job) -> dict[str, str]:
    """What W&B's own agent sets."""
    assert job.tracking is not None
    settings = labels.place(job.sweep, job.tracking) | job.tracking.model_dump(include={"run_id", "sweep_id"})
    if (reason := login.why_offline()) not in (None, login.DISABLED):
        log.info("W&B is offline: %s.", reason)
        settings |= {"mode": "offline", "error_reporting": os.environ.get("WANDB_ERROR_REPORTING", "false")}
    return {f"WANDB_{name.upper()}": value for name, value in settings.items() if value}
