"""Makes environments such as researchers have. uv links their files from its cache, so one takes a few seconds."""

import json
import sys

from support.wheel import run

TORCH = "torch==2.8.0"
TORCHVISION = "torchvision==0.23.0"
TORCHAUDIO = "torchaudio==2.8.0"
LIGHTNING = "lightning==2.5.0"
PYTORCH_LIGHTNING = "pytorch-lightning==2.5.0"


def make(folder, packages=(TORCH, LIGHTNING)):
    """Make an environment that has only these packages and what they need, and give its Python."""
    _uv("venv", "--python", sys.executable, folder)
    python = folder / "bin" / "python"
    add(python, *packages)
    return python


def add(python, *arguments):
    _uv("pip", "install", "--python", python, *arguments)


def versions(python):
    """Give the version of each package in that Python's environment, by name."""
    listed = json.loads(_uv("pip", "list", "--python", python, "--format=json"))
    return {package["name"]: package["version"] for package in listed}


def _uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)
