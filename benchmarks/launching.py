"""Running a whole sweep with the `sweep` command, and reading what it stored."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isosweep.storage.database import Database
from isosweep.storage.reader import Reader
from isosweep.storage.results import Results

ROOT = Path(__file__).parents[1]
SWEEP = [sys.executable, "-m", "isosweep"]


def environment(folder, **variables):
    own = {"SWEEP_HOME": str(folder), "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    return {name: value for name, value in os.environ.items() if not name.startswith("SWEEP_")} | own | variables


def launched(sweep, agents, **variables):
    """When it began, when it ended, and its history. `agents` holds each one's flags."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "sweep.yaml").write_text(json.dumps(sweep))
        options = {"cwd": ROOT, "env": environment(folder, **variables), "stdout": subprocess.DEVNULL}
        commands = [["launch", file, "--port=0"], *(["agent", "--exit-when-done", *flags] for flags in agents)]
        began, processes = time.time(), [subprocess.Popen([*SWEEP, *command], **options) for command in commands]
        try:
            if any(process.wait() for process in processes):
                sys.exit("The sweep failed.")
        finally:
            for process in processes:
                process.kill()
        return began, time.time(), Results(Reader(Database(f"{folder}/sweeps.db")), Path(folder)).sweep_history(None)
