"""Holds `sweep doctor` and `health`, which check this machine."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from isobatch.units import format_bytes
from isosweep.cli import output
from isosweep.cli.options import AsJson, Python
from isosweep.errors import SweepError

if TYPE_CHECKING:
    from isosweep.host import ProcessMemory
    from isosweep.trial.messages import DeviceInventory

_PROCESSES_LISTED = 3
_PACKAGES = ("isosweep", "torch", "torchvision", "torchaudio", "lightning", "torchmetrics", "optuna", "wandb")
_SCRIPT_PACKAGES = (
    "torch",
    "torchvision",
    "torchaudio",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "wandb",
)


def doctor(
    gpu_check: Annotated[
        bool, Option("--gpu-check", help="Skip the usual checks, and train on each kind of GPU for a minute or two.")
    ] = False,
    python: Python = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine's devices, versions and W&B login. Also check its memory, and the controller."""
    from isosweep import host, program_python
    from isosweep.agent.device_discovery import gpu_problems, list_devices
    from isosweep.tracking.wandb_client import why_offline

    program_python.choose(python)
    inventory = list_devices(with_free_memory=True)
    if gpu_check:
        _check_gpus(inventory, as_json)
        return
    problems = [*host.misspelt_variables(), *gpu_problems(inventory), *inventory.problems]
    problems += [problem for problem in _library_problems() if not any(problem in known for known in problems)]
    script_lines, script_problems = _check_scripts_python()
    problems += script_problems
    offline_reason = why_offline()
    sections = {
        "versions": _describe_versions(),
        "scripts": script_lines,
        "devices": [*_describe_gpus(inventory), *_describe_cpu()],
        "wandb": [f"W&B is offline: {offline_reason}" if offline_reason else "W&B has a login, so runs go online"],
    }
    controller_line, controller_problems = _check_controller()
    problems += controller_problems
    sections["controller"] = [controller_line]
    sections["problems"] = problems

    if as_json:
        output.print_json(sections)
    else:
        for title, lines in sections.items():
            output.print_line(f"{title}:")
            for line in lines or ["none"]:
                output.print_line(f"  {line}")
    if problems:
        raise SystemExit(SweepError.exit_status)


def health() -> None:
    """Exit with 0 if a controller or an agent here is alive. A container's health check can use this."""
    from isosweep.agent.context import has_live_agent
    from isosweep.client.operator_client import OperatorClient
    from isosweep.settings import Settings

    settings = Settings.load()
    # A controller whose database is down counts as healthy, since it recovers without a restart.
    if not (has_live_agent(settings) or OperatorClient(settings).local_address()):
        raise SweepError(f"No controller or agent is alive with the state folder {settings.home}.")


def _check_gpus(inventory: "DeviceInventory", as_json: bool) -> None:
    """Run the checks on one GPU of each kind, and print them as Markdown. Exit with an error if any fails."""
    from isosweep import host
    from isosweep.agent import processes
    from isosweep.agent.device_discovery import gpu_problems
    from isosweep.trial.messages import TaskResult, TrialEnded

    problems = gpu_problems(inventory)
    gpus = {gpu.name: gpu for gpu in reversed(inventory.gpus) if gpu.problem is None}
    if not gpus:
        raise SweepError(" ".join(problems or inventory.problems) or "--gpu-check needs a GPU, and none is visible.")
    versions = [*_describe_versions(), f"driver {host.driver_version()}"]
    tables = []
    results = []
    for gpu in reversed(gpus.values()):
        output.print_stderr(f"Checking {gpu}.")
        ending = processes.call("isosweep.trial.gpu_check:run", None, CUDA_VISIBLE_DEVICES=gpu.uuid)
        if isinstance(ending, TrialEnded):
            problems.append(f"The check of {gpu} did not finish. {ending.outcome.error}")
        elif isinstance(ending, TaskResult):
            tables.append(ending.text)
            results.append(ending.fields)
            if not ending.passed:
                problems.append(f"A check failed on {gpu}.")

    fields = {"versions": versions, "gpus": results, "problems": problems}
    output.print_result(fields, "\n\n".join([", ".join(versions), *tables, *problems]), as_json)
    if problems:
        raise SystemExit(SweepError.exit_status)


def _library_problems() -> list[str]:
    """Return the problems with libraries that an agent does not look at unless it has to."""
    from importlib.util import find_spec

    from isosweep import private_names, torch_companions

    problems = torch_companions.mismatches()
    if find_spec("submitit") and (problem := private_names.SLURM_DRY_RUN.problem()):
        problems.append(problem)
    return problems


def _check_scripts_python() -> tuple[list[str], list[str]]:
    """Return lines about the Python that runs scripts, and its problems. Our own has been checked already."""
    from isosweep import program_python, torch_companions
    from isosweep.code.python_check import LOWEST_PYTHON_TO_REPORT
    from isosweep.code.python_environment import inspect_python, package_versions
    from isosweep.code.trainer_check import why_trainer_does_not_load

    python = program_python.find()
    if python is None or program_python.is_own(python):
        return ["They run in isosweep's own Python"], []
    environment = inspect_python(python)
    if environment is None:
        return [f"They run in {python}"], [f"{python} does not start. Name another Python with --python."]
    packages = package_versions(environment.version_text, environment.path, _SCRIPT_PACKAGES)
    lines = [f"They run in {python}", *(f"{name} {version}" for name, version in packages.items())]
    if environment.version < LOWEST_PYTHON_TO_REPORT:
        return lines, [f"{python} is too old to report a metric. Name a Python of 3.9 or newer with --python."]
    if "torch" not in packages:
        return [*lines, "It has no torch. If yours is in another environment, activate that or give --python"], []
    has_lightning = "lightning" in packages or "pytorch-lightning" in packages
    problem = why_trainer_does_not_load(python, has_lightning)
    return lines, [f"replace_trainer cannot work: {problem}"] if problem else torch_companions.mismatches(python)


def _describe_versions() -> list[str]:
    import platform
    from importlib import metadata

    lines = [f"python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            lines.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            lines.append(f"{package} is not installed")
    return lines


def _describe_gpus(inventory: "DeviceInventory") -> list[str]:
    """Return a line for each GPU, followed by the processes that hold its memory."""
    from isosweep import host

    lines = []
    for index, gpu in enumerate(inventory.gpus):
        free = format_bytes(gpu.free_bytes or 0)
        lines.append(f"GPU {index}, {gpu.name}: {free} free of {format_bytes(gpu.total_bytes)}")
        lines += [_describe_process(process) for process in host.gpu_processes(gpu.uuid)]
    return lines or ["no GPU is visible to torch"]


def _describe_cpu() -> list[str]:
    """Return a line for the cores and the memory, followed by the processes that hold the most of it."""
    import psutil

    from isosweep import host

    memory = psutil.virtual_memory()
    lines = [f"CPU, {host.cpu_count()} cores: {format_bytes(memory.available)} free of {format_bytes(memory.total)}"]
    lines += [_describe_process(process) for process in host.largest_processes(_PROCESSES_LISTED)]
    return lines


def _describe_process(process: "ProcessMemory") -> str:
    return f"  process {process.pid} ({process.name}) holds {format_bytes(process.memory_bytes)}"


def _check_controller() -> tuple[str, list[str]]:
    """Return a line about the controller, and any problems with it.

    Having no controller on this machine is no problem, but one that SWEEP_URL names must answer and accept the token.
    """
    from isosweep.client.errors import Unreachable
    from isosweep.client.operator_client import OperatorClient
    from isosweep.settings import Settings

    settings = Settings.load()
    try:
        url = OperatorClient(settings).ping()
    except SweepError as error:
        if settings.url:
            return "not reached", [str(error)]
        problems = [] if isinstance(error, Unreachable) else [str(error)]
        return "none is running on this machine", problems
    return f"reached at {url}, and the token is accepted", []
