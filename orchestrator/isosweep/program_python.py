"""Decides which Python runs a sweep's programs on this machine. It need not be the one that has isosweep."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import isobatch
import isosweep.script
from isosweep.errors import InputError
from isosweep.script import lending

VARIABLE = "SWEEP_PYTHON"
"""The environment variable that `--python` sets, for this process and the agents and trials that it starts."""
_PLAIN_NAMES = ("python", "python3")
"""The commands that stand for whichever Python has been chosen."""
_TOOL_RECEIPTS = ("uv-receipt.toml", "pipx_metadata.json")
"""The files by which uv and pipx mark an environment that they have made for one tool."""


def choose(python: str | None) -> None:
    """Have this process, and those that it starts, run programs in that Python. None keeps SWEEP_PYTHON's choice.

    Raises `InputError` if the choice leads to no program.
    """
    if python:
        os.environ[VARIABLE] = python
    if path := chosen():
        os.environ[VARIABLE] = path  # A trial may have another working folder.


def chosen() -> str | None:
    """Return the path of the Python that the user has chosen, or None if there is no choice.

    The choice is a path, an environment's folder or a command. Raises `InputError` if it leads to no program.
    """
    choice = os.environ.get(VARIABLE)
    if not choice:
        return None
    expanded = os.path.expanduser(choice)  # noqa: PTH111, since pathlib would drop the dot of ./python
    python = shutil.which(Path(expanded, "bin", "python")) or shutil.which(expanded)
    if python is None:
        raise InputError(
            f"There is no Python at {choice} on this machine. Give --python or {VARIABLE} the path of one, or the "
            "folder of an environment."
        )
    return str(Path(python).absolute())  # A virtual environment's Python is a link, which must not be followed.


def find(command: str = "python") -> str | None:
    """Return the path of the Python that this word in a program's command starts, or None if there is none."""
    if command in _PLAIN_NAMES and (python := chosen()):
        return python
    return shutil.which(command, path=search_path())


def is_own(python: str | None) -> bool:
    """Return whether that is the interpreter of the environment that isosweep runs in."""
    own = Path(sys.executable)
    return python is not None and Path(python).absolute().parent == own.parent and own.samefile(python)


def is_installed_as_tool() -> bool:
    """Return whether isosweep has an environment to itself, which therefore has none of the user's packages."""
    return any(Path(sys.prefix, receipt).exists() for receipt in _TOOL_RECEIPTS)


def search_path() -> str:
    """Return a program's PATH.

    A chosen Python's folder comes first. With no choice and no environment in use, isosweep's own comes first, since
    the user has then installed isosweep beside their packages and has named its command by its path.
    """
    path = os.environ.get("PATH", os.defpath)
    own_folder = Path(sys.executable).parent
    if python := chosen():
        return f"{Path(python).parent}{os.pathsep}{path}"
    if is_installed_as_tool():
        return f"{path}{os.pathsep}{own_folder}"
    if sys.prefix == sys.base_prefix or _is_environment_in_use():
        return path
    return f"{own_folder}{os.pathsep}{path}"


def lending_variables() -> dict[str, str]:
    """Return the environment variables with which any Python finds this machine's `isosweep.script` and `isobatch`."""
    boot_folder = str(Path(isosweep.script.__file__).with_name("boot"))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (boot_folder, os.environ.get("PYTHONPATH")))),
        "ISOSWEEP_BOOT": boot_folder,
        lending.ISOBATCH_PARENT: str(Path(isobatch.__file__).parent.parent),
    }


def search_variables(launchers: Path, is_wrapped: bool) -> dict[str, str]:
    """Return the environment variables with which a program's command finds its Python.

    PATH is `search_path`. Scripts named `python` and `python3` are written in the folder `launchers`, and put in front
    of it, where they are needed. One is needed if the name would not lead to the chosen Python, as with
    `/usr/bin/python3.10`. One is also needed under a wrapper, which may replace the PYTHONPATH through which a Python
    without isosweep finds us.
    """
    path = search_path()
    for name in _PLAIN_NAMES:
        python = find(name)
        if python is None:
            continue
        found = shutil.which(name, path=path)
        is_found = found is not None and Path(found).parent == Path(python).parent and Path(found).samefile(python)
        if not is_found or (is_wrapped and not is_own(python)):
            _write_launcher(launchers / name)
    variables = {"PATH": f"{launchers}{os.pathsep}{path}" if launchers.exists() else path}
    if chosen() and "CONDA_SHLVL" in os.environ:
        # Otherwise a wrapper's `conda activate` puts its folder in the active environment's place, behind ours.
        variables["CONDA_SHLVL"] = "0"
    return variables


def _is_environment_in_use() -> bool:
    """Return whether an environment is activated, or a virtual one has been put on PATH by hand."""
    if os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        return True
    python = shutil.which("python")
    return python is not None and (Path(python).parent.parent / "pyvenv.cfg").exists()


def _write_launcher(file: Path) -> None:
    """Write a script that puts us on PYTHONPATH again, and starts the chosen Python or else the next one on PATH."""
    if python := chosen():
        start = shlex.quote(python)
    else:  # A wrapper may have changed what follows on PATH, as `conda activate` does.
        start = f'"$(PATH=${{PATH##*"$isosweep_launchers":}}; command -v {file.name})"'
    lines = [
        "#!/bin/sh",
        f"isosweep_launchers={shlex.quote(str(file.parent))}",
        'export PYTHONPATH="$ISOSWEEP_BOOT${PYTHONPATH:+:$PYTHONPATH}"',
        f'exec {start} "$@"',
    ]
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(os.fsencode("\n".join(lines) + "\n"))
    file.chmod(0o700)
