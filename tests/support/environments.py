"""Makes environments such as researchers have. uv links their files from its cache, so one takes a few seconds."""

import json
import subprocess
import sys
from contextlib import suppress

from isosweep.environment import variables_set
from support.wheel import run

TORCH = "torch==2.8.0"
TORCHVISION = "torchvision==0.23.0"
TORCHAUDIO = "torchaudio==2.8.0"
LIGHTNING = "lightning==2.5.0"
PYTORCH_LIGHTNING = "pytorch-lightning==2.5.0"


def make(folder, packages=(TORCH, LIGHTNING), base=sys.executable):
    """Make an environment that has only these packages and what they need, and give its Python."""
    _uv("venv", "--python", base, folder)
    python = folder / "bin" / "python"
    add(python, *packages)
    return python


def add(python, *arguments):
    _uv("pip", "install", "--python", python, *arguments)


def install_as_tool(folder, package):
    """Install with `uv tool`, and give the path of the `sweep` command."""
    folders = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    with variables_set(**folders):
        _uv("tool", "install", "--python", sys.executable, package)
    return folder / "bin" / "sweep"


def find_python(version):
    """Give the path of a Python of that version, such as "3.10", or None if this machine has none."""
    command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
    with suppress(OSError, subprocess.CalledProcessError), variables_set(PYENV_VERSION=version):
        return run(*command).strip()
    return None


def versions(python):
    """Give the version of each package in that Python's environment, by name."""
    listed = json.loads(_uv("pip", "list", "--python", python, "--format=json"))
    return {package["name"]: package["version"] for package in listed}


def _uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)
