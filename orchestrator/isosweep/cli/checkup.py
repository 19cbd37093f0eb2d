"""`sweep doctor` and `sweep health`."""

import platform
from importlib import metadata

import psutil

from isobatch.units import format_bytes
from isosweep import host
from isosweep.agent import context, devices
from isosweep.cli import output
from isosweep.client.connection import Unreachable
from isosweep.client.operator_client import OperatorClient
from isosweep.errors import SweepError
from isosweep.settings import Settings
from isosweep.tracking.wandb_client import why_offline
from isosweep.trial.messages import DeviceInventory

_PACKAGES = ("isosweep", "torch", "torchaudio", "lightning", "optuna", "wandb")


def run(as_json: bool) -> None:
    survey = devices.list_devices(with_free_memory=True)
    problems = [*host.misspelt_variables(), *survey.problems]
    offline = why_offline()
    report = {
        "versions": [f"python {platform.python_version()}", *map(_version, _PACKAGES)],
        "devices": _devices(survey),
        "wandb": [f"W&B is offline: {offline}" if offline else "W&B has a login, so runs go online"],
        "controller": [_controller(problems)],
        "problems": problems,
    }
    if as_json:
        output.print_json(report)
    else:
        for section, lines in report.items():
            output.say("\n  ".join([f"{section}:", *(lines or ["none"])]))
    if problems:
        raise SystemExit(SweepError.exit_status)


def health() -> None:
    """A controller whose database is down counts as healthy, since that mends itself."""
    home = Settings.load()
    if not (context.has_live_agent(home) or OperatorClient(home).local_address()):
        raise SweepError(f"No controller or agent is alive with the state folder {home.home}.")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} is not installed"


def _devices(survey: DeviceInventory) -> list[str]:
    lines, memory = [], psutil.virtual_memory()
    for index, gpu in enumerate(survey.gpus):
        lines.append(
            f"GPU {index}, {gpu.name}: {format_bytes(gpu.free_bytes or 0)} free of {format_bytes(gpu.total_bytes)}"
        )
        lines += [
            f"  process {pid} ({name}) holds {format_bytes(size)}" for pid, name, size in host.gpu_processes(gpu.uuid)
        ]
    return [
        *(lines or ["no GPU is visible"]),
        f"CPU, {host.cpu_count()} cores: {format_bytes(memory.available)} free of {format_bytes(memory.total)}",
        *(f"  process {pid} ({name}) holds {format_bytes(size)}" for pid, name, size in host.largest_processes(3)),
    ]


def _controller(problems: list[str]) -> str:
    """Having no local controller is no problem, but one named by SWEEP_URL must answer and accept the token."""
    home = Settings.load()
    try:
        return f"reached at {OperatorClient(home).ping()}, and the token is accepted"
    except SweepError as error:
        if home.url or not isinstance(error, Unreachable):
            problems.append(str(error))
        return "not reached" if home.url else "none is running on this machine"
