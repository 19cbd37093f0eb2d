"""A 1 GB checkpoint to the controller and back, by the agent's own code, against copying and hashing it on one disk."""

import hashlib
import os
import secrets
import shutil
import time

from isosweep.agent import checkpoints
from isosweep.agent.context import Context
from isosweep.client.agent_client import AgentClient
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.agent_api import AgentInfo, LeaseRequest
from isosweep.protocol.operator_api import Submission
from isosweep.trial.messages import Saved
from load import sweep
from serving import peak_megabytes, serving


def timed(work):
    started = time.monotonic()
    return work(), time.monotonic() - started


def copy(source, target):
    shutil.copy(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


if __name__ == "__main__":
    with serving() as (home, pid):
        context = Context(AgentInfo(id="a", name="a"), home, home.home, AgentClient(home), print)
        source, block = home.home / "source", os.urandom(10**6)
        with source.open("wb") as output:
            output.writelines([block] * 1000)
        digest, by_copy = timed(lambda: copy(source, home.home / "copy"))
        OperatorClient(home).submit(Submission(sweep=sweep("transfer", 1)))
        request = LeaseRequest(agent=context.info, token=secrets.token_hex(16))
        held = context.client.lease(request).assignment
        before = [peak_megabytes(each) for each in (pid, os.getpid())]
        _, up = timed(
            lambda: checkpoints.CheckpointUpload(context, held, Saved(source, 1, True, False)).send(lambda: None)
        )
        held = context.client.lease(request).assignment
        point, down = timed(lambda: checkpoints.fetch(context, held, home.home / "back", lambda: None, print))
        assert point.sha256 == digest
        growth = [peak_megabytes(each) - was for each, was in zip((pid, os.getpid()), before, strict=True)]
    print(f"time / a local copy's {by_copy:.1f} s: up {up / by_copy:.1f}, down {down / by_copy:.1f}")
    print(f"growth of peak memory: controller {growth[0]:.0f} MB, agent {growth[1]:.0f} MB")
