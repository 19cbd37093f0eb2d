"""Times a 1 GB checkpoint on its way to the controller and back, against copying and hashing it on one disk.

The transfers use the agent's own code.
"""

import hashlib
import os
import secrets
import shutil
import time

from isosweep.agent.attempt import download_checkpoint
from isosweep.agent.context import Context
from isosweep.agent.uploader import CheckpointUpload
from isosweep.checkpoints.saved import Saved
from isosweep.client.agent_client import AgentClient
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.agent_api import AgentInfo, LeaseRequest
from isosweep.protocol.operator_api import Submission
from load import sweep
from serving import peak_megabytes, serving


def timed(function, *args):
    """Call the function, and return its result and the seconds that it took."""
    started = time.monotonic()
    result = function(*args)
    return result, time.monotonic() - started


def write_gigabyte(path):
    """Fill a file with 1 GB of random bytes."""
    megabyte = os.urandom(10**6)
    with path.open("wb") as file:
        for _ in range(1000):
            file.write(megabyte)


def copy_and_hash(source, target):
    """Copy a file, sync the copy to disk, and return its checksum."""
    shutil.copy(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def never_cancel():
    """Let a transfer go on."""


def main():
    """Print the time of each transfer as a multiple of the copy's, and how much memory the transfers took."""
    with serving() as (settings, controller_pid):
        state_dir = settings.home
        context = Context(AgentInfo(id="a", name="a"), settings, state_dir, AgentClient(settings), print)
        source = state_dir / "source"
        write_gigabyte(source)
        checksum, copy_seconds = timed(copy_and_hash, source, state_dir / "copy")

        OperatorClient(settings).submit(Submission(sweep=sweep("transfer", 1)))
        request = LeaseRequest(agent=context.info, token=secrets.token_hex(16))
        assignment = context.client.lease(request).assignment
        controller_before = peak_megabytes(controller_pid)
        agent_before = peak_megabytes(os.getpid())

        upload = CheckpointUpload(context, assignment, Saved(source, updates=1, resumable=True, is_result=False))
        _, up_seconds = timed(upload.send, never_cancel)
        assignment = context.client.lease(request).assignment  # It is the same lease, and now lists the checkpoint.
        target = state_dir / "back"
        checkpoint, down_seconds = timed(download_checkpoint, context, assignment, target, never_cancel, print)
        assert checkpoint.sha256 == checksum

        controller_growth = peak_megabytes(controller_pid) - controller_before
        agent_growth = peak_megabytes(os.getpid()) - agent_before
    up_ratio = up_seconds / copy_seconds
    down_ratio = down_seconds / copy_seconds
    print(f"time / a local copy's {copy_seconds:.1f} s: up {up_ratio:.1f}, down {down_ratio:.1f}")
    print(f"growth of peak memory: controller {controller_growth:.0f} MB, agent {agent_growth:.0f} MB")


if __name__ == "__main__":
    main()
