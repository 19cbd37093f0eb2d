"""The first release, from the repository's history.

As a program, this has that release write `tests/released/state`: two sweeps, each with a trial that is complete and a
twin that was handed back in mid-run. That folder is never written again. A later release gets one of its own.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.paths import REPOSITORY
from support.shell import Shell, eventually

COMMIT = "60b1e7c"
RELEASED = REPOSITORY / "tests" / "released"


def unpack(folder):
    """The variables under which `sweep` is the released one."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the repository's history, as far back as {COMMIT}")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return {
        "PYTHONPATH": os.pathsep.join(str(folder / name) for name in ("orchestrator", "trainer")),
        # Its agent appends to the trial's file, and would tear a line that is printed in several writes.
        "PYTHONUNBUFFERED": "",
    }


def hand_back_in_mid_run(shell, *flags, env=None, line="asked to stop"):
    (shell.folder / "hold").touch()
    agent = shell.start("agent", *flags, env=env)
    eventually((shell.folder / "held").exists)
    agent.process.terminate()
    agent.wait_for(line)
    for name in ("hold", "held"):
        (shell.folder / name).unlink()
    agent.wait()


def _write_state(shell):
    shutil.copytree(RELEASED / "project", shell.folder, dirs_exist_ok=True)
    shell.env |= unpack(shell.folder / "release") | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    shell.serve()
    trials = {}
    for name in ("recipe", "program"):
        shell.run("launch", f"{name}.yaml", "--detach")
        shell.run("agent", name, "--count=1", "--name=first")
        hand_back_in_mid_run(shell, name, "--name=second", line="Stopping")
        trials[name] = shell.json("trials", name)
    shell.controller.process.terminate()
    shell.controller.wait()
    unwanted = shutil.ignore_patterns("*.token", "*.lock", "wandb", "work", "incoming-*")
    shutil.copytree(shell.home, RELEASED / "state", ignore=unwanted)
    (RELEASED / "trials.json").write_text(json.dumps(trials, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Shell(Path(name)) as shell:
        _write_state(shell)
