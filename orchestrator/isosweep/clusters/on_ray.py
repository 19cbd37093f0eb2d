"""Agents as Ray actors."""

import json
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from isosweep.agent.agent import Leaving
from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.clusters.remote_agent import CORES_PER_GPU, AgentProcess, ClusterRequest, RemoteAgentConfig, Say
from isosweep.errors import InputError, SweepError

_NOT_SHIPPED = (".git", ".venv", "venv", "__pycache__", "/wandb", "/lightning_logs")
_PRIVATE = (".env", ".netrc", "*.key", "*.pem", "*.token", "controller.json")
_FOR_WANDB = ("API_KEY", "BASE_URL", "MODE", "ENTITY", "PROJECT", "ERROR_REPORTING")
_PATIENCE_SECONDS = 30


class Agent:
    """The actor. Ray makes it again, and calls `run` again, whenever its process or node is lost."""

    def __init__(self, posting: RemoteAgentConfig) -> None:
        self._posting, self._is_stopping = posting, False
        self._agent: AgentProcess | None = None

    def run(self, index: int) -> Leaving | None:
        name = f"{self._posting.name or socket.gethostname()}-{index}"
        # Ray's own values: one thread count for all slots, and the user's files ahead of the libraries.
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(path) != Path.cwd()]
        environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._agent = AgentProcess(self._posting.model_copy(update={"name": name}), environment)
        if self._is_stopping:
            self._agent.stop()
        if (why := self._agent.wait()) == "stopped" and not self._is_stopping:
            os._exit(1)
        return why

    def stop(self) -> None:
        self._is_stopping = True
        if self._agent is not None:
            self._agent.stop()


def run(posting: RemoteAgentConfig, request: ClusterRequest, home: Path, say: Say) -> None:
    """Until the agents have left. Ray ends them if this process goes."""
    with _connected(request.address, home):
        gpus, cpus = _per_agent(request)
        limits = replace(posting.limits, cpus=cpus, devices=None if gpus else "cpu")
        variables = {name: os.environ[name] for key in _FOR_WANDB if (name := f"WANDB_{key}") in os.environ}
        posting = posting.model_copy(update={"limits": limits, "variables": variables})
        kind: Any = ray.remote(max_restarts=-1, max_task_retries=-1)(Agent)
        options = {"num_gpus": gpus, "num_cpus": cpus, "max_concurrency": 2, "scheduling_strategy": "SPREAD"}
        actors = [kind.options(**options).remote(posting) for _ in range(request.workers)]
        say(f"Asked Ray for {len(actors)} agent(s), each with {gpus} GPU(s) and {cpus} core(s). Ctrl-C stops them.")
        if short := _shortfall(request.workers, gpus, cpus):
            say(f"{short} Ray starts those when it has room.")
        calls = {actor.run.remote(index): actor for index, actor in enumerate(actors)}
        try:
            _wait(calls)
        except KeyboardInterrupt:
            say("Waiting for the agents to hand their trials back. Press Ctrl-C again not to.")
            raise
        finally:
            _stop(calls)


@contextmanager
def _connected(address: str | None, home: Path) -> Iterator[None]:
    """The state folder holds tokens, and is never shipped."""
    here = Path.cwd()
    own = [f"/{home.relative_to(here)}"] if home.is_relative_to(here) and home != here else []
    shipped = {"working_dir": str(here), "excludes": [*_NOT_SHIPPED, *own, *_PRIVATE]}
    of_the_job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}").get("runtime_env") or {}
    if "working_dir" in of_the_job:  # `ray job submit` has shipped it, and Ray refuses a key that both of us give
        shipped = {}
    elif "excludes" in of_the_job:
        raise InputError("This Ray job has `excludes` but no working folder. Submit it with --working-dir.")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address or os.environ.get("RAY_ADDRESS") or "auto", runtime_env=shipped, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"Cannot join a Ray cluster: {_last_line(error)} Start one with `ray start --head`, or give --address."
        ) from None
    except ray.exceptions.AuthenticationError as error:
        raise InputError(f"Ray refused this machine: {str(error).splitlines()[0]} Set RAY_AUTH_TOKEN.") from None
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise SweepError(
            f"Ray did not take this folder or this Python: {_last_line(error)} List large files in .gitignore or "
            ".rayignore, and use the cluster's versions of Python and Ray."
        ) from None
    signal.signal(signal.SIGTERM, handler)  # Ray's own would leave without a word
    try:
        yield
    finally:
        ray.shutdown()


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _per_agent(request: ClusterRequest) -> tuple[int, int]:
    """GPUs and cores. By default no node runs out of cores before it runs out of GPUs."""
    with_gpus = [node for node in _nodes() if node.get("GPU")]
    gpus = int(bool(with_gpus)) if request.gpus is None else request.gpus
    each = min([CORES_PER_GPU, *(node.get("CPU", 0) / node["GPU"] for node in with_gpus)])
    return gpus, request.cpus or max(1, int(gpus * each))


def _shortfall(workers: int, gpus: int, cpus: int) -> str | None:
    places = (min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // gpus if gpus else workers) for node in _nodes())
    return f"The cluster is too small for {workers - room} of them." if (room := int(sum(places))) < workers else None


def _wait(calls: dict[Any, Any]) -> None:
    """Until one has heard that the work is done, or all have left. Those that leave are taken out of `calls`."""
    failures, count = [], len(calls)
    while calls:
        for call in ray.wait(list(calls), timeout=1)[0]:
            actor = calls.pop(call)
            try:
                why = ray.get(call)
            except ray.exceptions.RayError as error:
                why = None
                failures.append(f"{_last_line(error)} Is the same isosweep installed on every node?")
            else:
                failures += ["Their errors are above."] * (why is None)
            ray.kill(actor)  # which frees its GPUs
            if why == "done":
                return
    if len(failures) == count:
        raise SweepError(f"Every agent failed. {failures[0]}")


def _stop(calls: dict[Any, Any]) -> None:
    """One that does not answer has not been placed, and holds no trial."""
    asked = {actor.stop.remote(): call for call, actor in calls.items()}
    answered = ray.wait(list(asked), num_returns=len(asked), timeout=5)[0] if asked else []
    if running := [asked[answer] for answer in answered]:
        ray.wait(running, num_returns=len(running), timeout=HAND_BACK_SECONDS + _PATIENCE_SECONDS)


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".") + "."
