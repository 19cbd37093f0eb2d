"""Reads the flags of `sweep agent --on`, and prepares its agents for a Ray or Slurm cluster."""

import os
import re
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

import typer

from isosweep.cli import output
from isosweep.cli.options import parse_duration
from isosweep.errors import InputError, advise_extra, suggest

if TYPE_CHECKING:
    from isosweep.agent.agent import AgentOptions
    from isosweep.agent.devices import DeviceLimits
    from isosweep.clusters.remote_agent import RemoteAgentConfig

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}
_LOCAL_FLAGS = ("--devices",)
_CLUSTER_FLAGS = {
    "ray": ("--workers", "--gpus", "--address"),
    "slurm": ("--workers", "--gpus", "--partition", "--time", "--sbatch", "--dry-run"),
}
_SLURM_TIME_FORMATS = (
    r"(?P<m>\d+)(:(?P<s>\d+))?",
    r"(?P<h>\d+):(?P<m>\d+):(?P<s>\d+)",
    r"(?P<d>\d+)-(?P<h>\d+)(:(?P<m>\d+)(:(?P<s>\d+))?)?",
)
"""The forms in which Slurm writes a time limit. Each group of a pattern is named after its unit."""
_MIN_JOB_SECONDS = 120


def check_flags(cluster: str | None, flags: list[str]) -> None:
    """Raise `InputError` unless `cluster` is known and takes all of `flags`. None stands for this machine."""
    if cluster is not None and cluster not in _CLUSTER_FLAGS:
        raise InputError(f"--on {cluster!r} is no cluster that agents run on. {suggest(cluster, _CLUSTER_FLAGS)}")
    allowed = _LOCAL_FLAGS if cluster is None else _CLUSTER_FLAGS[cluster]
    for flag in flags:
        if flag in allowed:
            continue
        if flag in _LOCAL_FLAGS:
            raise InputError(f"The cluster picks {flag.removeprefix('--')}. Use --gpus.")
        choices = [f"--on {name}" for name, cluster_flags in _CLUSTER_FLAGS.items() if flag in cluster_flags]
        raise InputError(f"{flag} goes with {' or '.join(choices)}.")


def parse_minutes(text: str) -> int:
    """Return a job's time limit in minutes, rounded up, from a duration such as `4h` or any of Slurm's forms."""
    seconds = _parse_slurm_time(text)
    if seconds is None:
        if not re.fullmatch(r"[\d.]+ ?[smhd]", text):
            raise typer.BadParameter(
                f"{text!r} is not a duration. Write 90m, 4h or 2d, or as for Slurm: 01:30:00, 2-12."
            )
        seconds = parse_duration(text)
    if seconds < _MIN_JOB_SECONDS:
        raise typer.BadParameter("Slurm warns a job up to a minute early, so it would never train. Give 2m or more.")
    minutes, rest = divmod(seconds, 60)
    return int(minutes) + 1 if rest else int(minutes)


def parse_gpu_count(text: str) -> int:
    """Return the value of `--gpus`, which is a plain count, unlike Slurm's flag of that name."""
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    raise typer.BadParameter(f"{text!r} is not a count. For GPUs of one type on Slurm, add --sbatch gres=gpu:TYPE:N.")


def make_agent_config(
    sweep: str | None, url: str | None, name: str | None, limits: "DeviceLimits", options: "AgentOptions"
) -> "RemoteAgentConfig":
    """Return what each agent on the cluster needs to know, including the controller's URL and token.

    The controller is tried from here first, so that no allocation is spent on finding that it cannot be reached.
    """
    from urllib.parse import urlsplit

    from isosweep.client.agent_client import AgentClient
    from isosweep.clusters.remote_agent import RemoteAgentConfig
    from isosweep.settings import Settings, is_loopback

    client = AgentClient(Settings.load(), url)
    url, token, certificate = client.credentials()
    if sweep is not None and (problem := client.why_no_such_sweep(sweep)):
        raise InputError(problem)
    if is_loopback(urlsplit(url).hostname or ""):
        output.print_warning(f"only agents on this machine can reach {url}. For others, launch with --host 0.0.0.0.")
    return RemoteAgentConfig(
        sweep=sweep, url=url, token=token, certificate=certificate, name=name, limits=limits, terms=options
    )


def _parse_slurm_time(text: str) -> float | None:
    """Return the seconds in a time such as `01:30:00` or `2-12`, or None if it has none of Slurm's forms."""
    from isosweep.sweepfile import fields

    for pattern in _SLURM_TIME_FORMATS:
        if match := re.fullmatch(pattern, text):
            parts = [f"{count}{unit}" for unit, count in match.groupdict(default="0").items()]
            return sum(fields.seconds(part) for part in parts)
    return None


def import_backend(cluster: str) -> ModuleType:
    """Return the cluster's module in `isosweep.clusters`. Raises `InputError` if its library is not installed."""
    library = _LIBRARIES[cluster]
    if find_spec(library) is None:
        raise InputError(f"--on {cluster} needs {library}. {advise_extra(cluster)}")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Otherwise Ray takes two trials' lines for one, and drops the second.
    return import_module(f"isosweep.clusters.on_{cluster}")
