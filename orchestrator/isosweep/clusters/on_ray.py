"""Runs agents as Ray actors."""

import json
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from isosweep.agent.agent import Leaving
from isosweep.agent.watchdog import HAND_BACK_SECONDS
from isosweep.clusters.remote_agent import CORES_PER_GPU, AgentProcess, ClusterRequest, RemoteAgentConfig
from isosweep.errors import InputError, SweepError

_UNNEEDED_FILES = (".git", ".venv", "venv", "__pycache__", "/wandb", "/lightning_logs")
_PRIVATE_FILES = (".env", ".netrc", "*.key", "*.pem", "*.token", "controller.json")
_WANDB_VARIABLES = (
    "WANDB_API_KEY",
    "WANDB_BASE_URL",
    "WANDB_MODE",
    "WANDB_ENTITY",
    "WANDB_PROJECT",
    "WANDB_ERROR_REPORTING",
)
_EXIT_SECONDS = 30
"""How long an agent gets to exit, on top of the time for releasing its trials."""

_Actors = dict[Any, Any]
"""The handles of the running actors, each under the object reference of its `run` call."""


def run(config: RemoteAgentConfig, request: ClusterRequest, state_dir: Path, echo: Callable[[str], None]) -> None:
    """Start the agents on a Ray cluster, and wait until they have exited. Ray ends them if this process dies."""
    with _connected(request.address, state_dir):
        gpus, cpus = _resources_per_agent(request)
        limits = replace(config.limits, cpus=cpus, devices=None if gpus else "cpu")
        variables = {name: os.environ[name] for name in _WANDB_VARIABLES if name in os.environ}
        config = config.model_copy(update={"limits": limits, "variables": variables})
        actor_class: Any = ray.remote(max_restarts=-1, max_task_retries=-1)(Agent)
        # Two calls run at once, so that `stop` gets through during `run`.
        options = {"num_gpus": gpus, "num_cpus": cpus, "max_concurrency": 2, "scheduling_strategy": "SPREAD"}
        handles = [actor_class.options(**options).remote(config) for _ in range(request.workers)]
        echo(f"Asked Ray for {len(handles)} agent(s), each with {gpus} GPU(s) and {cpus} core(s). Ctrl-C stops them.")
        unplaced = request.workers - _capacity(request.workers, gpus, cpus)
        if unplaced > 0:
            echo(f"The cluster is too small for {unplaced} of them. Ray starts those when it has room.")
        actors = {handle.run.remote(index): handle for index, handle in enumerate(handles)}
        try:
            _wait_for_actors(actors)
        except KeyboardInterrupt:
            echo("Waiting for the agents to hand their trials back. Press Ctrl-C again not to.")
            raise
        finally:
            _stop_actors(actors)


class Agent:
    """Runs one agent as a Ray actor. Ray creates it again, and calls `run` again, if its process or node is lost."""

    def __init__(self, config: RemoteAgentConfig) -> None:
        self._config = config
        self._is_stopping = False
        self._process: AgentProcess | None = None

    def run(self, index: int) -> Leaving | None:
        """Run the agent, and return its reason for exiting, or None if it failed."""
        name = f"{self._config.name or socket.gethostname()}-{index}"
        self._process = AgentProcess(self._config.model_copy(update={"name": name}), _agent_environment())
        if self._is_stopping:
            self._process.stop()
        reason = self._process.wait()
        if reason == "stopped" and not self._is_stopping:
            os._exit(1)  # Ray starts an actor again only if its process dies.
        return reason

    def stop(self) -> None:
        """Tell the agent to release its trials and exit for good."""
        self._is_stopping = True
        if self._process is not None:
            self._process.stop()


def _agent_environment() -> dict[str, str]:
    """Return the actor's environment without two things that Ray has put there.

    Ray sets one thread count for all slots, and puts the user's files ahead of the libraries on the import path.
    """
    environment = dict(os.environ)
    environment.pop("OMP_NUM_THREADS", None)
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(path for path in paths if path and Path(path) != Path.cwd())
    return environment


@contextmanager
def _connected(address: str | None, state_dir: Path) -> Iterator[None]:
    """Join the Ray cluster for the length of the block, and turn Ray's errors into messages that say what to fix."""
    runtime_env = _runtime_env(state_dir)
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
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
    signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's own handler would exit without a message.
    try:
        yield
    finally:
        ray.shutdown()


def _runtime_env(state_dir: Path) -> dict[str, Any]:
    """Return the settings that make Ray upload the working folder, without the state folder, which holds tokens."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    job_runtime_env = job_config.get("runtime_env") or {}
    if "working_dir" in job_runtime_env:  # `ray job submit` has uploaded it, and Ray refuses a key that is given twice.
        return {}
    if "excludes" in job_runtime_env:
        raise InputError("This Ray job has `excludes` but no working folder. Submit it with --working-dir.")
    working_dir = Path.cwd()
    excludes = list(_UNNEEDED_FILES)
    if state_dir.is_relative_to(working_dir) and state_dir != working_dir:
        excludes.append(f"/{state_dir.relative_to(working_dir)}")
    excludes.extend(_PRIVATE_FILES)
    return {"working_dir": str(working_dir), "excludes": excludes}


def _node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _resources_per_agent(request: ClusterRequest) -> tuple[int, int]:
    """Return the GPUs and the cores for each agent. By default no node runs out of cores before it runs out of GPUs."""
    gpu_nodes = [node for node in _node_resources() if node.get("GPU")]
    gpus = request.gpus
    if gpus is None:
        gpus = 1 if gpu_nodes else 0
    cores_per_gpu: float = CORES_PER_GPU
    for node in gpu_nodes:
        cores_per_gpu = min(cores_per_gpu, node.get("CPU", 0) / node["GPU"])
    cpus = request.cpus or max(1, int(gpus * cores_per_gpu))
    return gpus, cpus


def _capacity(workers: int, gpus: int, cpus: int) -> int:
    """Return how many agents of that size the cluster can hold. Any result from `workers` up means that all fit."""
    capacity = 0.0
    for node in _node_resources():
        by_cores = node.get("CPU", 0) // cpus
        by_gpus = node.get("GPU", 0) // gpus if gpus else workers
        capacity += min(by_cores, by_gpus)
    return int(capacity)


def _wait_for_actors(actors: _Actors) -> None:
    """Wait until one agent has learned that the work is done, or all have exited. Raises `SweepError` if all failed.

    Those that exit are removed from `actors`.
    """
    count = len(actors)
    failures = []
    while actors:
        finished, _ = ray.wait(list(actors), timeout=1)
        for call in finished:
            actor = actors.pop(call)
            try:
                reason = ray.get(call)
            except ray.exceptions.RayError as error:
                reason = None
                failures.append(f"{_last_line(error)} Is the same isosweep installed on every node?")
            else:
                if reason is None:
                    failures.append("Their errors are above.")
            ray.kill(actor)  # This frees its GPUs.
            if reason == "done":
                return
    if len(failures) == count:
        raise SweepError(f"Every agent failed. {failures[0]}")


def _stop_actors(actors: _Actors) -> None:
    """Tell the agents to stop, and wait for them. One that does not answer was never placed, and holds no trial."""
    if not actors:
        return
    run_call_of = {actor.stop.remote(): run_call for run_call, actor in actors.items()}
    answered, _ = ray.wait(list(run_call_of), num_returns=len(run_call_of), timeout=5)
    running = [run_call_of[stop_call] for stop_call in answered]
    if running:
        ray.wait(running, num_returns=len(running), timeout=HAND_BACK_SECONDS + _EXIT_SECONDS)


def _last_line(error: BaseException) -> str:
    """Return the last line of an error's message, ending in one full stop."""
    lines = str(error).strip().splitlines()
    last_line = lines[-1] if lines else type(error).__name__
    return last_line.rstrip(".") + "."
