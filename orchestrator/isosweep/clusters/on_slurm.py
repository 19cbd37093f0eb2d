"""Agents as the tasks of a Slurm job array, through submitit."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.clusters.remote_agent import CORES_PER_GPU, AgentProcess, ClusterRequest, RemoteAgentConfig, Say
from isosweep.errors import InputError, SweepError
from isosweep.settings import SECRETS

IDLE_SECONDS = 120
_REQUEUE_SECONDS = 15
_WARNING_SECONDS = 120
"""Before a time limit that we do not know. One that we know gets a quarter of itself."""
_OURS = ("array", "nodes", "ntasks", "ntasks-per-node", "signal", "output", "error", "no-requeue", "wrap")
_FLAGS = {"time": "--time", "cpus-per-task": "--cpus", "partition": "--partition"}
_FLAGS |= dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "--gpus, or for one type, --sbatch gres=gpu:TYPE:N")


@dataclass
class Agent:
    """The job. submitit pickles it, so it holds only the name of the private file that has the token."""

    file: str
    warning_seconds: int

    def __call__(self) -> None:
        job = submitit.JobEnvironment()
        posting = RemoteAgentConfig.model_validate_json(Path(self.file).read_bytes())
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # inherited, for Slurm may signal every process
        name = f"{posting.name or job.hostname}-{job.job_id}"
        agent = AgentProcess(posting.model_copy(update={"name": name}), os.environ)

        def warned(*_: object) -> None:
            """A job that reaches its time limit is not requeued, so a slow checkpoint is not waited for to the end."""
            agent.stop()
            signal.alarm(self.warning_seconds - _REQUEUE_SECONDS)

        signal.signal(signal.SIGALRM, lambda *_: _requeue(job.job_id))
        signal.signal(signal.SIGTERM, lambda *_: agent.stop())
        signal.signal(signal.SIGUSR2, warned)
        why = agent.wait()
        signal.alarm(0)
        if why is None:
            sys.exit(1)
        if why == "done" and job.array_job_id:
            _ask("scancel", "--state=PENDING", job.array_job_id)
        if why == "stopped":
            _requeue(job.job_id)


def _requeue(job: str) -> None:
    """One that is no longer RUNNING has been cancelled by its owner, or is being requeued by Slurm."""
    states = (_ask("squeue", "--noheader", "--format=%T", f"--jobs={job}") for _ in range(3))
    state = next((state for state in states if state is not None), "unknown to squeue")
    print(f"Requeueing job {job}." if state == "RUNNING" else f"Not requeueing job {job}: it is {state}.", flush=True)
    if state == "RUNNING":
        subprocess.run(["scontrol", "requeue", job], check=True)


def script(request: ClusterRequest, home: Path) -> str:
    folder = home / "slurm" / "FOLDER"
    command = f"{shlex.quote(sys.executable)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    count = request.workers if request.workers > 1 else None
    return _make_sbatch_string(command, folder, map_count=count, **_parameters(_settled(request)))


def run(posting: RemoteAgentConfig, request: ClusterRequest, home: Path, say: Say) -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("sbatch and srun are not on the PATH. Run this on a Slurm login node, or try --dry-run.")
    request = _settled(request)
    parameters = _parameters(request)
    limits = replace(posting.limits, cpus=request.cpus, devices=None if request.gpus else "cpu")
    terms = replace(posting.terms, max_idle=posting.terms.max_idle or IDLE_SECONDS)
    (home / "slurm").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=home / "slurm"))
    (file := folder / "posting.json").touch(0o600)
    file.write_text(posting.model_copy(update={"limits": limits, "terms": terms}).model_dump_json())
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    try:
        with _without_secrets():
            jobs = executor.submit_array([Agent(str(file), parameters["signal_delay_s"])] * request.workers)
    except FailedJobError as error:
        shutil.rmtree(folder)
        reasons = " ".join(re.findall(r"sbatch: (?:error: )?(.*)", str(error))) or str(error)
        raise SweepError(f"Slurm refused the job: {reasons}. Check the flags; --dry-run shows the script.") from None
    array = jobs[0].job_id.partition("_")[0]
    say(f"Submitted job {array}: {len(jobs)} agent(s), each with {request.gpus} GPU(s) and {request.cpus} core(s).")
    say(f"They leave when the work ends, or on: scancel {array}\nTheir logs will be in {folder}")


def _settled(request: ClusterRequest) -> ClusterRequest:
    """With its defaults filled in."""
    gpus = request.gpus
    if gpus is None:
        offered = _ask(
            "sinfo", "--noheader", "--format=%G", *[f"--partition={request.partition}"] * bool(request.partition)
        )
        gpus = int(offered is None or "gpu" in offered)
    return replace(request, gpus=gpus, cpus=request.cpus or CORES_PER_GPU * gpus or 1)


def _parameters(request: ClusterRequest) -> dict[str, Any]:
    own = {"requeue": True, "partition": request.partition, "gres": f"gpu:{request.gpus}" if request.gpus else None}
    extra = {key: value for key, value in own.items() if value} | dict(map(_option, request.sbatch))
    if not all(str(value).isprintable() for value in extra.values()):
        raise InputError("--partition and --sbatch cannot hold line breaks or control characters. Remove them.")
    return {
        "job_name": "sweep-agent",
        "time": request.minutes,
        "cpus_per_task": request.cpus,
        "signal_delay_s": min(HAND_BACK_SECONDS, request.minutes * 15) if request.minutes else _WARNING_SECONDS,
        "array_parallelism": request.workers,
        "stderr_to_stdout": True,
        "wckey": None,
        "srun_args": [f"--cpus-per-task={request.cpus}"],  # since Slurm 22.05, srun does not inherit it
        "additional_parameters": extra,
    }


def _option(text: str) -> tuple[str, str | bool]:
    key, equals, value = text.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z_-]+", key):
        raise InputError(f"--sbatch {text!r}: write one of sbatch's long options, as in --sbatch account=speech.")
    if (name := key.replace("_", "-")) in (*_OURS, *_FLAGS):
        raise InputError(
            f"--sbatch {name} is set by the agent. {f'Use {_FLAGS[name]}' if name in _FLAGS else 'Drop it'}."
        )
    return name.replace("-", "_"), value if equals else True


@contextmanager
def _without_secrets() -> Iterator[None]:
    """Slurm stores the environment with the job. It also loses that of any job that we are running in."""
    of_a_job = [name for name in os.environ if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")]
    names = [*SECRETS, *(of_a_job if "SLURM_JOB_ID" in os.environ else ())]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ |= hidden


def _ask(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None
