"""Installs isosweep into a new environment, which borrows this one's libraries but not its link to the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.paths import REPOSITORY


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy_source(copy):
    copy.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", "orchestrator", "trainer", "sweeps"):
        if (REPOSITORY / name).is_dir():
            shutil.copytree(REPOSITORY / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(REPOSITORY / name, copy)
    return copy


def build(copy):
    """Build the wheel in a copy of the source, by way of a source distribution, and give its path."""
    run(sys.executable, "-m", "build", "--no-isolation", copy)
    return next(copy.glob("dist/*.whl"))


def install(folder, source="wheel"):
    """Install from a wheel or by git, and give the environment's bin folder."""
    copy, environment = copy_source(folder / "copy"), folder / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    libraries = [entry for entry in sys.path if Path(entry).name == "site-packages"]
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(libraries))
    if source == "wheel":
        package = build(copy)
    else:
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost", *step)
        package = f"git+{copy.as_uri()}"
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, package)
    shutil.rmtree(copy)
    assert str(environment) in run(python, "-c", "import isobatch; print(isobatch.__file__)")
    return environment / "bin"
