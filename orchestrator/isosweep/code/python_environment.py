"""Finds out what a Python has installed, which need not be the Python that runs isosweep."""

import json
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from isosweep.protocol.packages import MAX_PACKAGES, VERSION_PATTERN, Packages

_DESCRIBE_ITSELF = """
import sys
sys.path[:] = filter(None, sys.path)  # Before Python 3.11, the working folder is on it.
import json
from importlib.util import find_spec
missing = [name for name in sys.argv[1:] if find_spec(name) is None]
print("\\n" + json.dumps([sys.version_info[:2], sys.path, missing]))
"""
_START_SECONDS = 60


@dataclass(frozen=True)
class PythonEnvironment:
    """Describes a Python as it was when it was started."""

    version: tuple[int, int]
    path: list[str]
    """Its `sys.path`."""
    missing: list[str]
    """Those of the top-level names asked about that it cannot import."""

    @property
    def version_text(self) -> str:
        """The version as text, such as "3.11"."""
        return f"{self.version[0]}.{self.version[1]}"


def inspect_python(
    python: str, names: Iterable[str] = (), import_dirs: Sequence[Path] = (), working_dir: Path | None = None
) -> PythonEnvironment | None:
    """Start that Python and ask it about the top-level names, without importing them. Returns None if it fails."""
    python_path = os.pathsep.join(filter(None, [*map(str, import_dirs), os.environ.get("PYTHONPATH")]))
    try:
        result = subprocess.run(
            [python, "-c", _DESCRIBE_ITSELF, *names],
            env=os.environ | {"PYTHONPATH": python_path},
            cwd=working_dir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_START_SECONDS,
            check=True,
        )
        (major, minor), path, missing = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    return PythonEnvironment((major, minor), path, missing)


def package_versions(python_version: str, path: list[str], names: Collection[str]) -> Packages:
    """Return the version of Python, and of each package on that import path that provides one of the top-level names.

    Most packages are named after what they provide. The others' lists of files are read only if some name is left.
    """
    packages = {}
    unresolved = set()
    for name in names:
        if package := next(iter(metadata.distributions(name=name, path=path)), None):
            packages[name] = package
        else:
            unresolved.add(name)
    providers = list(packages.values())
    if unresolved:
        providers += [each for each in metadata.distributions(path=path) if unresolved & _top_level_names(each)]
    versions: dict[str, str] = {}
    for provider in providers:
        name, version = (str(provider.metadata.json.get(field, "")) for field in ("name", "version"))
        name = re.sub(r"[\W_]+", "-", name).lower()
        if re.fullmatch(VERSION_PATTERN, name) and re.fullmatch(VERSION_PATTERN, version):
            versions.setdefault(name, version)  # The first on the path is the one that is imported.
    return {"python": python_version} | dict(sorted(versions.items())[: MAX_PACKAGES - 1])


def list_installed(path: Iterable[str]) -> list[str]:
    """Return the packages' metadata folders on an import path. It is quick, and changes when any package does."""
    found = []
    for folder in path:
        with suppress(OSError):
            found += [name for name in os.listdir(folder) if name.endswith("-info")]  # noqa: PTH208
    return sorted(found)


def _top_level_names(package: metadata.Distribution) -> set[str]:
    if declared := package.read_text("top_level.txt"):
        return set(declared.split())
    return set(re.findall(r"(?m)^(\w+)[/.]", package.read_text("RECORD") or ""))
