"""What an agent on a cluster is told, and the process that runs it there."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from isosweep.agent.agent import AgentOptions, Leaving
from isosweep.agent.devices import DeviceLimits
from isosweep.settings import SECRETS

Say = Callable[[str], None]

CORES_PER_GPU = 4
EXIT_STATUS: dict[Leaving, int] = {"done": 0, "spent": 3, "stopped": 75, "outdated": 75}
"""Of a posted agent. The cluster starts it again after 75. 1 and 2 are errors, as for any command."""


@dataclass(frozen=True)
class ClusterRequest:
    """What the command line asks of the cluster. None is the default."""

    workers: int
    gpus: int | None = None
    cpus: int | None = None
    address: str | None = None
    partition: str | None = None
    minutes: int | None = None
    sbatch: tuple[str, ...] = ()


class RemoteAgentConfig(BaseModel):
    """It holds a token, so it travels as an argument of a call, in a private file or down a pipe."""

    sweep: str | None
    url: str
    token: str
    certificate: str | None
    """The text of the one to trust for that URL."""
    name: str | None
    limits: DeviceLimits
    terms: AgentOptions
    variables: dict[str, str] = {}

    def __repr_args__(self) -> list[tuple[str, str]]:
        return [("url", self.url)]

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Put its settings in this process's environment."""
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= self.variables | {"SWEEP_TOKEN": self.token}
            if self.certificate is not None:
                (file := Path(folder) / "controller.pem").write_text(self.certificate)
                os.environ["SWEEP_CA"] = str(file)
            yield


class AgentProcess:
    """In a process of its own, so that the cluster's libraries and signal handlers stay out of its trials."""

    def __init__(self, posting: RemoteAgentConfig, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "isosweep", "posted"],
            stdin=subprocess.PIPE,
            env={name: value for name, value in environment.items() if name not in SECRETS},
        )
        assert self._process.stdin is not None
        self._leash = self._process.stdin
        with suppress(BrokenPipeError):
            self._leash.write(posting.model_dump_json().encode() + b"\n")
            self._leash.flush()

    def stop(self) -> None:
        """It hands its trials back, as it does if this process dies."""
        with suppress(BrokenPipeError):
            self._leash.close()

    def wait(self) -> Leaving | None:
        """None if it met an error, which it has printed, and which starting it again would not mend."""
        status = self._process.wait()
        self.stop()
        if status < 0 or status == 128 + signal.SIGINT:  # killed, or stopped as it started
            return "stopped"
        return next((why for why, own in EXIT_STATUS.items() if own == status), None)
