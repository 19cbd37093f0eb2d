"""Compares the code that a sweep runs on this machine with the launcher's, by a digest of each file."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from isosweep.code import source_files
from isosweep.code.imports import module_file
from isosweep.recipes import BUILT_IN_RECIPES
from isosweep.sweepfile.schema import Sweep

_MAX_NAMES_SHOWN = 5
_BUILT_IN_BY_MODULE = {recipe.function.partition(":")[0]: recipe for recipe in BUILT_IN_RECIPES.values()}


@dataclass(frozen=True)
class Difference:
    """Says how this machine's code differs from the launcher's."""

    text: str
    is_missing: bool
    """Whether a file is absent here, and not only changed."""


def digests(sweep: Sweep) -> dict[str, str] | None:
    """Return a hash of each source file that the sweep runs, or None if its code is not on this machine.

    A recipe's keys are module names, and a program's are paths with a slash in them.
    """
    if any(module_file(name) is None for name in sweep.modules):
        return None
    if sweep.recipe:
        built_in = [name for name in sweep.modules if name in _BUILT_IN_BY_MODULE]
        files = source_files.of_modules([name for name in sweep.modules if name not in built_in])
        files |= {name: file for name in built_in if (file := module_file(name))}
    else:
        files = source_files.of_program(sweep) | source_files.configs_of(sweep)
    return {name: _digest(name, file) for name, file in sorted(files.items())} or None


def local_digests(names: Iterable[str], folder: Path | None = None) -> dict[str, str]:
    """Return the hashes of those files and modules as they are in that folder, by default the working one."""
    files = {name: (folder or Path()) / name if "/" in name else module_file(name, folder) for name in names}
    return {name: _digest(name, file) for name, file in files.items() if file is not None}


def version(file_digests: Mapping[str, str], archive: str | None = None) -> str | None:
    """Return a short name for the code that has those hashes and that shipped archive, or None if it has neither."""
    if not file_digests and archive is None:
        return None
    return hashlib.sha256(json.dumps([sorted(file_digests.items()), archive]).encode()).hexdigest()[:10]


def difference(launchers_digests: Mapping[str, str], folder: Path | None = None) -> Difference | None:
    """Return how the code in that folder, by default the working one, differs from the launcher's, if it does."""
    base = Path() if folder is None or folder == Path.cwd() else folder  # A relative path keeps messages short.
    missing = []
    changed = []
    for name, digest in launchers_digests.items():
        file = base / name if "/" in name else module_file(name, folder)
        if file is None or not file.is_file():
            missing.append(name)
        elif _digest(name, file) != digest:
            changed.append(str(file.parent if name in _BUILT_IN_BY_MODULE else file))
    if missing:
        kind = "file" if "/" in missing[0] else "module"
        names = ", ".join(missing[:_MAX_NAMES_SHOWN])
        return Difference(f"there is no {kind} {names} in {folder or Path.cwd()}", is_missing=True)
    if changed:
        verb = "differs" if len(changed) == 1 else "differ"
        names = ", ".join(changed[:_MAX_NAMES_SHOWN])
        return Difference(f"{names} {verb} from the launcher's copy", is_missing=False)
    return None


def _digest(name: str, file: Path) -> str:
    """Return the text by which two machines compare a file, or the whole package of a built-in recipe.

    A built-in recipe that nobody has edited is known by the version of its results, so its sweeps survive an upgrade.
    """
    recipe = _BUILT_IN_BY_MODULE.get(name)
    if recipe is None:
        return _file_digest(file)
    digest = package_digest(file.parent)
    return f"results-{recipe.results_version}" if digest == recipe.unedited_digest else digest


def package_digest(folder: Path) -> str:
    """Return one hash of all the Python files in a package."""
    file_digests = sorted(_file_digest(file) for file in folder.rglob("*.py"))
    return hashlib.sha256("".join(file_digests).encode()).hexdigest()[:16]


def _file_digest(file: Path) -> str:
    """Return a hash of the file that is the same however git or an editor has ended its lines."""
    try:
        content = file.read_bytes()
    except OSError:
        return "unreadable"
    lines = content.removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()
