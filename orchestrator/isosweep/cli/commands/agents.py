"""The flags of the commands that run agents, and look at them and their machines."""

import re
from typing import Annotated, Any

import typer
from typer import Argument, Option

from isosweep.cli.commands.options import Json, MaxMicroBatch, MemoryLimit, duration
from isosweep.errors import InputError, suggest

app = typer.Typer()

_TAKES = {
    None: ("--devices",),
    "ray": ("--workers", "--gpus", "--address"),
    "slurm": ("--workers", "--gpus", "--partition", "--time", "--sbatch", "--dry-run"),
}
_SLURM_TIMES = (
    r"(?P<m>\d+)(:(?P<s>\d+))?",
    r"(?P<h>\d+):(?P<m>\d+):(?P<s>\d+)",
    r"(?P<d>\d+)-(?P<h>\d+)(:(?P<m>\d+)(:(?P<s>\d+))?)?",
)


def minutes(text: str) -> int:
    """A duration of ours, or any of Slurm's."""
    from isosweep.sweepfile.fields import seconds

    if found := next(filter(None, (re.fullmatch(form, text) for form in _SLURM_TIMES)), None):
        total: Any = sum(seconds(f"{count or 0}{unit}") for unit, count in found.groupdict().items())
    elif re.fullmatch(r"[\d.]+ ?[smhd]", text):
        total = duration(text)
    else:
        raise typer.BadParameter(f"{text!r} is not a duration. Write 90m, 4h or 2d, or as for Slurm: 01:30:00, 2-12.")
    if total < 120:
        raise typer.BadParameter("Slurm warns a job up to a minute early, so it would never train. Give 2m or more.")
    return int(-(-total // 60))


def _gpu_count(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    raise typer.BadParameter(f"{text!r} is not a count. For GPUs of one type on Slurm, add --sbatch gres=gpu:TYPE:N.")


@app.command()
def agent(
    sweep: Annotated[str | None, Argument(metavar="[SWEEP]", help="Work on this sweep only.")] = None,
    url: Annotated[str | None, Option(help="The controller. Default: SWEEP_URL, or this machine's.")] = None,
    name: Annotated[str | None, Option(help="Shown beside its trials. Default: host and process id.")] = None,
    devices: Annotated[str | None, Option(metavar="LIST", help="GPUs, such as 0,2, or cpu. Default: all.")] = None,
    devices_per_trial: Annotated[int | None, Option(min=1, help="Instead of the sweep's training.devices.")] = None,
    trials_per_device: Annotated[int, Option(min=1, max=64, help="Trials that share one, and its memory.")] = 1,
    cpus: Annotated[int | None, Option(min=1, help="Cores for an agent's trials. Default: all that it has.")] = None,
    memory_limit: MemoryLimit = None,
    max_micro_batch: MaxMicroBatch = None,
    count: Annotated[int | None, Option(min=1, help="Exit after this many trials.")] = None,
    exit_when_done: Annotated[bool, Option("--exit-when-done", help="Exit when the sweeps have ended.")] = False,
    max_idle: Annotated[
        float | None, Option(parser=duration, metavar="TIME", help="Exit after this long with no trial, such as 10m.")
    ] = None,
    ignore_code: Annotated[
        bool, Option("--ignore-code-mismatch", help="Take trials even if the code here differs from the launcher's.")
    ] = False,
    on: Annotated[str | None, Option(metavar="ray|slurm", help="Run the agents on a cluster.")] = None,
    workers: Annotated[int | None, Option(min=1, max=1000, help="How many agents there. Default: 1.")] = None,
    gpus: Annotated[
        int | None, Option(parser=_gpu_count, metavar="G", help="For each. Default: 1, or 0 if the cluster has none.")
    ] = None,
    address: Annotated[str | None, Option(help="Ray's. Default: RAY_ADDRESS, or this machine's cluster.")] = None,
    partition: Annotated[str | None, Option(help="Slurm's.")] = None,
    time: Annotated[
        int | None, Option(parser=minutes, metavar="T", help="Of a Slurm job, until it requeues: 4h or 04:00:00.")
    ] = None,
    sbatch: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Any other option of sbatch.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print Slurm's job script, and submit nothing.")] = False,
    share: Annotated[tuple[int, int], Option(hidden=True)] = (0, 1),
    parent: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run trials: here, one per GPU at a time or one on the CPU; or on a Ray or Slurm cluster."""
    given = {"--devices": devices, "--workers": workers, "--gpus": gpus, "--address": address, "--time": time}
    given |= {"--partition": partition, "--sbatch": str(sbatch) if sbatch else None, "--dry-run": dry_run or None}
    _check(on, [flag for flag, value in given.items() if value is not None])
    if name is not None and not 0 < len(name) <= 200:
        raise InputError("--name must have 1 to 200 characters.")

    from isosweep.agent.agent import AgentOptions
    from isosweep.agent.devices import DeviceLimits

    limits = DeviceLimits(devices, devices_per_trial, memory_limit, max_micro_batch, share, trials_per_device, cpus)
    terms = AgentOptions(count, exit_when_done or on is not None, ignore_code, max_idle)
    if on is None:
        from isosweep.cli import working

        working.run_agent(sweep, url, name, limits, terms, working.orphaned(parent) if parent else None)
    else:
        from isosweep.cli import posting
        from isosweep.clusters.remote_agent import ClusterRequest

        request = ClusterRequest(workers or 1, gpus, cpus, address, partition, time, tuple(sbatch or ()))
        if dry_run:
            posting.show_script(request)
        else:
            posting.post(on, posting.drawn_up(sweep, url, name, limits, terms), request)


def _check(on: str | None, flags: list[str]) -> None:
    if on not in _TAKES:
        raise InputError(f"--on {on!r} is no cluster that agents run on. {suggest(on, filter(None, _TAKES))}")
    for flag in flags:
        if flag not in _TAKES[on]:
            takers = " or ".join(f"--on {cluster}" for cluster, own in _TAKES.items() if cluster and flag in own)
            raise InputError(f"{flag} goes with {takers}." if takers else f"The cluster picks {flag[2:]}. Use --gpus.")


@app.command(hidden=True)
def posted() -> None:
    """The agent that a cluster starts."""
    from isosweep.cli import posting

    posting.run_posted()


@app.command()
def health() -> None:
    """Exit with 0 if this machine's controller answers, or an agent here is alive. For a container's health check."""
    from isosweep.cli import checkup

    checkup.health()


@app.command()
def agents(as_json: Json = False) -> None:
    """List the attached agents, what they run, and why any takes no trials."""
    from isosweep.cli import inspecting

    inspecting.agents(as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check this machine: devices, memory, versions, W&B login and the controller."""
    from isosweep.cli import checkup

    checkup.run(as_json)
