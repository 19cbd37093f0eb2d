"""Runs agents as the tasks of a Slurm job array, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from isosweep import _compat, private_names
from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.clusters.remote_agent import CORES_PER_GPU, AgentProcess, ClusterRequest, RemoteAgentConfig
from isosweep.errors import InputError, SweepError
from isosweep.settings import SECRETS

_DEFAULT_MAX_IDLE_SECONDS = 120
_DEFAULT_WARNING_SECONDS = 120
"""How long before its time limit a job is warned, if we do not know that limit."""
_REQUEUE_SECONDS = 15
"""How long before its time limit a job requeues itself, even if its agent has not exited."""
_RESERVED_OPTIONS = ("array", "nodes", "ntasks", "ntasks-per-node", "signal", "output", "error", "no-requeue", "wrap")
_GPU_FLAGS = "--gpus, or for one type, --sbatch gres=gpu:TYPE:N"
_FLAG_FOR_OPTION = {
    "time": "--time",
    "cpus-per-task": "--cpus",
    "partition": "--partition",
    "gpus": _GPU_FLAGS,
    "gpus-per-node": _GPU_FLAGS,
    "gpus-per-task": _GPU_FLAGS,
}
"""The options of sbatch that must be given through a flag of `sweep agent`."""


def run(config: RemoteAgentConfig, request: ClusterRequest, state_dir: Path, echo: Callable[[str], None]) -> None:
    """Submit a job array with one agent in each task, and return without waiting for it."""
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("sbatch and srun are not on the PATH. Run this on a Slurm login node, or try --dry-run.")
    request = _with_defaults(request)
    parameters = _submitit_parameters(request)
    (state_dir / "slurm").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=state_dir / "slurm"))
    config_file = _write_config(config, request, folder)
    agent = Agent(str(config_file), warning_seconds=parameters["signal_delay_s"])
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    try:
        with _clean_environment():
            jobs = executor.submit_array([agent] * request.workers)
    except FailedJobError as error:
        shutil.rmtree(folder)
        reasons = " ".join(re.findall(r"sbatch: (?:error: )?(.*)", str(error))) or str(error)
        raise SweepError(f"Slurm refused the job: {reasons}. Check the flags; --dry-run shows the script.") from None
    array_id = jobs[0].job_id.partition("_")[0]
    echo(f"Submitted job {array_id}: {len(jobs)} agent(s), each with {request.gpus} GPU(s) and {request.cpus} core(s).")
    echo(f"They leave when the work ends, or on: scancel {array_id}\nTheir logs will be in {folder}")


def script(request: ClusterRequest, state_dir: Path) -> str:
    """Return the sbatch script that `run` would submit."""
    if problem := private_names.SLURM_DRY_RUN.problem():
        raise SweepError(problem)
    array_size = request.workers if request.workers > 1 else None
    parameters = _submitit_parameters(_with_defaults(request))
    return _compat.sbatch_script(state_dir / "slurm" / "FOLDER", array_size, parameters)


@dataclass
class Agent:
    """Runs one agent as a Slurm job, and requeues the job if the agent is stopped before its work is done.

    submitit pickles this object, so it holds the path of the private file that has the token, and not the token. A
    queued job may unpickle it after an upgrade, so its module, its name and its fields must not change.
    """

    file: str
    """The path of the `RemoteAgentConfig`, as JSON."""
    warning_seconds: int
    """How long before the job's time limit Slurm sends SIGUSR2."""

    def __call__(self) -> None:
        job = submitit.JobEnvironment()
        config = RemoteAgentConfig.model_validate_json(Path(self.file).read_bytes())
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # The agent inherits this, as Slurm may signal every process.
        name = f"{config.name or job.hostname}-{job.job_id}"
        process = AgentProcess(config.model_copy(update={"name": name}), os.environ)

        def on_time_limit_warning(*_: object) -> None:
            """Stop the agent, and set a deadline for it, because a job that reaches its time limit is not requeued."""
            process.stop()
            signal.alarm(self.warning_seconds - _REQUEUE_SECONDS)

        signal.signal(signal.SIGALRM, lambda *_: _requeue(job.job_id))
        signal.signal(signal.SIGTERM, lambda *_: process.stop())
        signal.signal(signal.SIGUSR2, on_time_limit_warning)
        reason = process.wait()
        signal.alarm(0)
        if reason is None:
            sys.exit(1)
        if reason == "done" and job.array_job_id:
            _slurm_output("scancel", "--state=PENDING", job.array_job_id)
        if reason == "stopped":
            _requeue(job.job_id)


def _requeue(job_id: str) -> None:
    """Requeue the job if it is RUNNING. Otherwise its owner has cancelled it, or Slurm is requeueing it already."""
    state = _job_state(job_id)
    if state != "RUNNING":
        print(f"Not requeueing job {job_id}: it is {state}.", flush=True)
        return
    print(f"Requeueing job {job_id}.", flush=True)
    subprocess.run(["scontrol", "requeue", job_id], check=True)


def _job_state(job_id: str) -> str:
    """Return the job's state from squeue, which gets three tries."""
    for _ in range(3):
        state = _slurm_output("squeue", "--noheader", "--format=%T", f"--jobs={job_id}")
        if state is not None:
            return state
    return "unknown to squeue"


def _write_config(config: RemoteAgentConfig, request: ClusterRequest, folder: Path) -> Path:
    """Write the agents' config, fitted to their allocation, to a file that only its owner can read."""
    limits = replace(config.limits, cpus=request.cpus, devices=None if request.gpus else "cpu")
    options = replace(config.terms, max_idle=config.terms.max_idle or _DEFAULT_MAX_IDLE_SECONDS)
    config = config.model_copy(update={"limits": limits, "terms": options})
    file = folder / "posting.json"
    file.touch(0o600)
    file.write_text(config.model_dump_json())
    return file


def _with_defaults(request: ClusterRequest) -> ClusterRequest:
    """Return the request with its GPUs and cores filled in."""
    gpus = request.gpus
    if gpus is None:
        gpus = 1 if _may_have_gpus(request.partition) else 0
    cpus = request.cpus or max(1, CORES_PER_GPU * gpus)
    return replace(request, gpus=gpus, cpus=cpus)


def _may_have_gpus(partition: str | None) -> bool:
    """Return False only if sinfo says that the partition, or the whole cluster, has no GPU."""
    command = ["sinfo", "--noheader", "--format=%G"]
    if partition:
        command.append(f"--partition={partition}")
    resources = _slurm_output(*command)
    return resources is None or "gpu" in resources


def _submitit_parameters(request: ClusterRequest) -> dict[str, Any]:
    """Return the request as parameters of submitit's `SlurmExecutor`."""
    return {
        "job_name": "sweep-agent",
        "time": request.minutes,
        "cpus_per_task": request.cpus,
        "signal_delay_s": _warning_seconds(request.minutes),
        "array_parallelism": request.workers,
        "stderr_to_stdout": True,
        "wckey": None,
        "srun_args": [f"--cpus-per-task={request.cpus}"],  # Since Slurm 22.05, srun does not inherit it.
        "additional_parameters": _sbatch_options(request),
    }


def _warning_seconds(time_limit_minutes: int | None) -> int:
    """Return how long before its time limit a job is warned: a quarter of the limit, but no more than it can use."""
    if not time_limit_minutes:
        return _DEFAULT_WARNING_SECONDS
    return min(HAND_BACK_SECONDS, time_limit_minutes * 60 // 4)


def _sbatch_options(request: ClusterRequest) -> dict[str, str | bool]:
    """Return the options that submitit passes to sbatch as they are. The user's own come last, and so win."""
    options: dict[str, str | bool] = {"requeue": True}
    if request.partition:
        options["partition"] = request.partition
    if request.gpus:
        options["gres"] = f"gpu:{request.gpus}"
    for text in request.sbatch:
        name, value = _parse_sbatch_option(text)
        options[name] = value
    if not all(str(value).isprintable() for value in options.values()):
        raise InputError("--partition and --sbatch cannot hold line breaks or control characters. Remove them.")
    return options


def _parse_sbatch_option(text: str) -> tuple[str, str | bool]:
    """Return the name and the value of one `--sbatch` flag. An option with no value gets True."""
    key, equals, value = text.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z_-]+", key):
        raise InputError(f"--sbatch {text!r}: write one of sbatch's long options, as in --sbatch account=speech.")
    name = key.replace("_", "-")
    if name in _FLAG_FOR_OPTION:
        raise InputError(f"--sbatch {name} is set by the agent. Use {_FLAG_FOR_OPTION[name]}.")
    if name in _RESERVED_OPTIONS:
        raise InputError(f"--sbatch {name} is set by the agent. Drop it.")
    return name.replace("-", "_"), value if equals else True


@contextmanager
def _clean_environment() -> Iterator[None]:
    """Hide our secrets, and the variables of any Slurm job that we run in, since Slurm stores them with a new job."""
    names = list(SECRETS)
    if "SLURM_JOB_ID" in os.environ:
        names += [name for name in os.environ if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _slurm_output(*command: str) -> str | None:
    """Run one of Slurm's commands, and return its output, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None
