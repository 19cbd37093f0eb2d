"""Holds the settings of an agent on a cluster, and starts its process there."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from isosweep.agent.agent import AgentOptions, Leaving
from isosweep.agent.devices import DeviceLimits
from isosweep.settings import SECRETS

CORES_PER_GPU = 4
EXIT_STATUS: dict[Leaving, int] = {"done": 0, "limit_reached": 3, "stopped": 75, "outdated": 75}
"""The exit status of a cluster's agent, by its reason for exiting.

The cluster starts it again after 75. As for any command, 1 and 2 are errors.
"""


@dataclass(frozen=True)
class ClusterRequest:
    """Holds what the command line asks of the cluster. A field that is None gets the cluster's default."""

    workers: int
    """The number of agents."""
    gpus: int | None = None
    """The GPUs for each agent."""
    cpus: int | None = None
    """The cores for each agent."""
    address: str | None = None
    """The address of the Ray cluster."""
    partition: str | None = None
    minutes: int | None = None
    """The time limit of each Slurm job."""
    sbatch: tuple[str, ...] = ()
    """Further options for sbatch, each as `name` or `name=value`."""


class RemoteAgentConfig(BaseModel):
    """Holds all that an agent on a cluster needs in order to start.

    It includes a token, so it travels only as the argument of a call, in a private file or through a pipe. A Slurm job
    reads it from `posting.json`, perhaps after an upgrade, so the field names must not change.
    """

    sweep: str | None
    url: str
    token: str
    certificate: str | None
    """The text of the certificate to trust for `url`."""
    name: str | None
    limits: DeviceLimits
    terms: AgentOptions
    """Which work the agent takes, and when it exits."""
    variables: dict[str, str] = {}
    """Extra environment variables for the agent and its trials."""

    def __repr_args__(self) -> list[tuple[str, str]]:
        """Show only the URL, which keeps the secrets out of logs and tracebacks."""
        return [("url", self.url)]

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Put the variables, the token and the certificate in this process's environment.

        The certificate's file lasts until the end of the block.
        """
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(self.variables)
            os.environ["SWEEP_TOKEN"] = self.token
            if self.certificate is not None:
                certificate_file = Path(folder) / "controller.pem"
                certificate_file.write_text(self.certificate)
                os.environ["SWEEP_CA"] = str(certificate_file)
            yield


class AgentProcess:
    """Runs an agent in a process of its own, so that the cluster's libraries and signal handlers stay out of trials.

    The agent reads its config from its standard input, and stops when that is closed.
    """

    def __init__(self, config: RemoteAgentConfig, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "isosweep", "posted"],
            stdin=subprocess.PIPE,
            env={name: value for name, value in environment.items() if name not in SECRETS},
        )
        assert self._process.stdin is not None
        self._control_pipe = self._process.stdin
        with suppress(BrokenPipeError):
            self._control_pipe.write(config.model_dump_json().encode() + b"\n")
            self._control_pipe.flush()

    def stop(self) -> None:
        """Tell the agent to release its trials and exit. It does the same if this process dies."""
        with suppress(BrokenPipeError):
            self._control_pipe.close()

    def wait(self) -> Leaving | None:
        """Wait for the agent to exit, and return its reason. An outdated agent counts as stopped.

        Returns None if it met an error, which it has printed, and which starting it again would not fix.
        """
        status = self._process.wait()
        self.stop()
        if status < 0 or status == 128 + signal.SIGINT:  # It was killed, or interrupted while it was starting.
            return "stopped"
        for reason, reason_status in EXIT_STATUS.items():
            if status == reason_status:
                return reason
        return None
