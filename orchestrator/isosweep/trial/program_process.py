"""The program's process: starting it, seeing whether it lives, stopping it, and saying why it failed.

The command line and the variables that a program starts with.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from ruamel.yaml import YAML

import isosweep.script
from isosweep.protocol.agent_api import Outcome
from isosweep.script import connection, import_hooks
from isosweep.script.import_hooks import UNDER_WRAPPER
from isosweep.sweepfile import command
from isosweep.sweepfile.command import expanded, unset_in
from isosweep.tracking import wandb_client
from isosweep.trial import warm_start
from isosweep.trial.checkpoint_dir import CheckpointDir
from isosweep.trial.messages import Job, death

_BUSY = 0.02
"""The share of a core that counts as a sign of life."""
_SHELL_KILLS = {128 + number: -number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV)}
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|OutOfMemoryError|DoesNotFitError|RESOURCE_EXHAUSTED|CUDA error: out of"
)
_MACHINE = re.compile(r"FileNotFoundError|PermissionError|OSError|ImportError|ModuleNotFoundError|CUDA error|NCCL")
_EXCEPTION = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*|\S+: error: .*|/usr/bin/env: .*)$"
)
log = logging.getLogger("isosweep")


class ProgramProcess:
    def __init__(self, words: list[str], environment: Mapping[str, str], before_warm: Callable[[], None]) -> None:
        """Raises `OSError` if there is no such program. `before_warm` is called in a forked child."""
        argv = warm_start.script_of(words, environment)
        print(f"[sweep] {'warm' if argv else 'cold'} start: {subprocess.list2cmdline(words)}", flush=True)
        self._start_size = _output_size()
        self._witness = _start_witness() if UNDER_WRAPPER in environment else None
        group = 0 if self._witness is None else self._witness.pid  # its own, so that `kill 0` does not reach us
        if argv is None:
            self._cold = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, process_group=group)
            self._pid = self._cold.pid
        elif pid := os.fork():
            self._pid = pid
        else:
            os.setpgid(0, group)
            before_warm()
            warm_start.run(argv, environment)
        self.status: int | None = None
        self._signals: list[tuple[float, signal.Signals]] = []
        self._looked_at, self._cpu_seconds, self._size = time.monotonic(), 0.0, self._start_size

    def has_ended(self) -> bool:
        """Also sends the signals that are due."""
        if self.status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        while self.status is None and self._signals and self._signals[0][0] <= time.monotonic():
            number = self._signals.pop(0)[1]
            for process in self._family():
                with suppress(psutil.Error):
                    process.send_signal(number)
        return self.status is not None

    def has_signalled_itself(self) -> bool:
        """Return whether a wrapper has died of a signal to its whole process group, as `trap "kill 0" EXIT` sends."""
        status = _SHELL_KILLS.get(self.status or 0, self.status or 0)
        if self._witness is None or status >= 0:
            return False
        with suppress(subprocess.TimeoutExpired):
            return self._witness.wait(0.5) == status
        return False

    def end_leftovers(self) -> None:
        """End what the program has left running in its process group, so that nothing writes to its folder any more."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._witness.pid if self._witness else self._pid, signal.SIGTERM)

    def stop(self, after: float, patience: float) -> None:
        """SIGTERM `after` some seconds, and SIGKILL `patience` seconds later; or sooner, if that was asked before."""
        plan = [(time.monotonic() + after, signal.SIGTERM), (time.monotonic() + after + patience, signal.SIGKILL)]
        if not self._signals or (len(self._signals) == len(plan) and plan < self._signals):
            self._signals = plan

    def shows_life(self) -> bool:
        """Whether it has printed or computed since the last look."""
        seconds = 0.0
        for process in self._family():
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        is_busy = abs(seconds - self._cpu_seconds) > _BUSY * (time.monotonic() - self._looked_at)
        has_printed, self._size = _output_size() != self._size, _output_size()
        self._looked_at, self._cpu_seconds = time.monotonic(), seconds
        return is_busy or has_printed

    def writers(self) -> list[str]:
        """The files that it has open to write, other than to append."""
        found = []
        for process in self._family():
            with suppress(psutil.Error):
                found += [file.path for file in process.open_files() if file.mode[0] == "w" or file.mode == "r+"]
        return found

    def failure(self, has_logged: bool) -> Outcome:
        """One that may be this machine's fault is `unproven`."""
        status = _SHELL_KILLS.get(self.status or 0, self.status or 0)
        if status < 0:
            return death(status).outcome
        last = (_EXCEPTION.findall(self._output()) or [""])[-1][:2000]
        error = f"The program exited with status {status}. {last}".strip()
        if "DivergedError" in last or _OUT_OF_MEMORY.search(last):
            return Outcome(state="failed", error=error, cause="diverged" if "DivergedError" in last else "too_big")
        return Outcome(
            state="failed", error=error, cause="error" if has_logged and not _MACHINE.search(last) else "unproven"
        )

    def _family(self) -> list[psutil.Process]:
        """W&B's own process is no sign of life, and must outlast the program to write what it holds."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * (not process.name().startswith("wandb-"))
        return found

    def _output(self) -> str:
        if _output_size():
            with suppress(OSError), Path("/proc/self/fd/2").open("rb") as file:
                file.seek(max(self._start_size, _output_size() - 2**16))
                return file.read().decode(errors="replace").replace("\r", "\n")
        return ""


def _start_witness() -> "subprocess.Popen[bytes]":
    """Start a process that only waits, in a new process group. It dies of whatever signal that whole group gets."""
    return subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE, process_group=0)


def _output_size() -> int:
    """0 unless the output goes to a file."""
    return os.fstat(sys.stderr.fileno()).st_size


def prepare_environment(job: Job, scratch: Path, folder: CheckpointDir) -> tuple[list[str], dict[str, str]]:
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
    wandb_client.forget_other_runs()
    defaults = {"OMP_NUM_THREADS": str(max(1, job.resources.threads // job.resources.ranks)), "PYTHONUNBUFFERED": "1"}
    defaults["WANDB_QUIET"] = "true"  # or `init` asks who is logged in, and waits for a server that is down
    boot = Path(isosweep.script.__file__).with_name("boot")
    ours = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(boot), os.environ.get("PYTHONPATH")))),
        "ISOSWEEP_BOOT": str(boot),
        "PATH": _path(),
        "SWEEP_CHECKPOINT_DIR": str(folder.path),
        "WANDB_SWEEP_PARAM_PATH": str(scratch / "config.yaml"),
        connection.VARIABLE: json.dumps(_facts(job, scratch, folder)),
    }
    words = command.command_line(items, sweep.program, config, str(json_file))
    if not _is_python(words):
        ours[import_hooks.UNDER_WRAPPER] = "1"
    return words, {**defaults, **os.environ, **_for_wandb(job), **ours}


def _is_python(words: list[str]) -> bool:
    first = next((word for word in words if word != command.ENV), "")
    return Path(first).name.startswith("python")


def _path() -> str:
    """With no environment activated, `python` is the agent's own."""
    is_activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    path = os.environ.get("PATH", os.defpath)
    return path if is_activated or sys.prefix == sys.base_prefix else f"{Path(sys.executable).parent}{os.pathsep}{path}"


def _facts(job: Job, scratch: Path, folder: CheckpointDir) -> dict[str, object]:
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
    settings = wandb_client.run_project(job.sweep, job.tracking) | job.tracking.model_dump(
        include={"run_id", "sweep_id"}
    )
    if (reason := wandb_client.why_offline()) not in (None, wandb_client.DISABLED):
        log.info("W&B is offline: %s.", reason)
        settings |= {"mode": "offline", "error_reporting": os.environ.get("WANDB_ERROR_REPORTING", "false")}
    return {f"WANDB_{name.upper()}": value for name, value in settings.items() if value}
