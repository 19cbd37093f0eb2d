"""`sweep agent --on`, and the agent that it posts."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from isosweep.agent.agent import AgentOptions
from isosweep.agent.devices import DeviceLimits
from isosweep.cli import output, working
from isosweep.client.agent_client import AgentClient
from isosweep.clusters.remote_agent import EXIT_STATUS, ClusterRequest, RemoteAgentConfig
from isosweep.errors import InputError
from isosweep.settings import Settings, is_loopback

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}


def drawn_up(
    sweep: str | None, url: str | None, name: str | None, limits: DeviceLimits, terms: AgentOptions
) -> RemoteAgentConfig:
    """The controller is tried from here first, so that no allocation is spent on finding that it cannot be."""
    client = AgentClient(Settings.load(), url)
    url, token, certificate = client.credentials()
    if sweep is not None and (doubt := client.doubt(sweep)):
        raise InputError(doubt)
    if is_loopback(urlsplit(url).hostname or ""):
        output.note(f"warning: only agents on this machine can reach {url}. For others, launch with --host 0.0.0.0.")
    return RemoteAgentConfig(
        sweep=sweep, url=url, token=token, certificate=certificate, name=name, limits=limits, terms=terms
    )


def post(cluster: str, posting: RemoteAgentConfig, request: ClusterRequest) -> None:
    home = Settings.load()
    if cluster == "slurm":  # its scripts and logs go there
        home.require_writable()
    _back_end(cluster).run(posting, request, home.home, output.say)


def show_script(request: ClusterRequest) -> None:
    print(_back_end("slurm").script(request, Settings.load().home))


def _back_end(cluster: str) -> Any:
    if find_spec(_LIBRARIES[cluster]) is None:
        raise InputError(
            f"--on {cluster} needs {_LIBRARIES[cluster]}. Install the extra: pip install 'PATH[{cluster}]'."
        )
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it takes two trials' lines for one, and drops the second
    return import_module(f"isosweep.clusters.on_{cluster}")


def run_posted() -> None:
    """The posting comes on standard input, and the end of that tells the agent to stop."""
    leash = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    posting = RemoteAgentConfig.model_validate_json(leash.readline())
    with posting.adopted():
        why = working.run_agent(
            posting.sweep, posting.url, posting.name, posting.limits, posting.terms, leash.read, is_posted=True
        )
    sys.exit(EXIT_STATUS[why])
