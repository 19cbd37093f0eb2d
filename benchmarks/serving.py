"""A real `sweep serve` process on loopback, for the benchmarks that measure it."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from isosweep.settings import Settings


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


@contextmanager
def serving(*flags):
    """Its state folder and its process id."""
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SWEEP_")}
        env |= {"SWEEP_HOME": folder, "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
        command = [sys.executable, "-m", "isosweep", "serve", "--port=0", *flags]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert "listening" in process.stdout.readline()
                yield Settings(home=Path(folder), url=None, token=None), process.pid
            finally:
                process.terminate()
