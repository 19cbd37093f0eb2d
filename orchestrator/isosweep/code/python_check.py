"""Decides whether this machine's Python can run a sweep's code, before a trial is spent on finding that out."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from isobatch import versions
from isosweep import program_python
from isosweep.code import source_files
from isosweep.code.archive import Manifest
from isosweep.code.python_environment import PythonEnvironment, inspect_python, list_installed, package_versions
from isosweep.code.trainer_check import why_trainer_does_not_load
from isosweep.protocol.packages import Packages
from isosweep.protocol.records import Imports
from isosweep.sweepfile.schema import Sweep

LOWEST_PYTHON_TO_REPORT = (3, 9)
"""The lowest Python in which `isosweep.script` runs, and so the lowest from which a metric reaches the sweep."""
_LIGHTNING = ("lightning", "pytorch_lightning")
_TRAINER_IMPORTS = ("torch", *_LIGHTNING, "numpy", "torchmetrics")
"""The packages whose versions are recorded wherever our trainer runs, if they are installed."""
_HUGGING_FACE = ("transformers", "trl", "sentence_transformers")
_OTHER_PYTHON = "or name another Python with --python."


@dataclass(frozen=True)
class PythonCheck:
    """Holds what was found in the Python that would run a sweep's code."""

    problem: str | None = None
    """Why no trial should start, with the remedy."""
    warning: str | None = None
    packages: Packages | None = None
    """The versions that a trial would run with. None under a wrapper, which may start any Python."""
    imports: tuple[str, ...] = ()
    """The top-level names whose packages' versions a trial records."""
    path: list[str] = field(default_factory=list)
    installed: list[str] = field(default_factory=list)

    def is_current(self) -> bool:
        """Return whether no package has been installed or removed since the check."""
        return list_installed(self.path) == self.installed


def check_python(
    sweep: Sweep,
    imports: Imports,
    manifest: Manifest | None = None,
    import_dirs: Sequence[Path] = (),
    working_dir: Path | None = None,
    loads_trainer: bool = False,
) -> PythonCheck:
    """Check the Python that runs the sweep's recipe or program. `manifest` is that of its shipped code, if any.

    With `loads_trainer`, a Python other than our own must also really import our trainer, if the sweep uses that.
    """
    command = sys.executable if sweep.recipe else source_files.python_command(sweep)
    if command is not None and "/" in command:
        command = str((working_dir or Path.cwd()) / command)
    python = program_python.find(command or "python")
    needs = _Needs(sweep, imports, manifest)
    environment = inspect_python(python, needs.names, import_dirs, working_dir) if python else None
    if python is None or environment is None:
        failure = f"the command's {python or command} does not start on this machine. Install it, {_OTHER_PYTHON}"
        return PythonCheck(failure if command else None, imports=needs.names)

    present = [name for name in needs.names if name not in environment.missing]
    if needs.trainer and "lightning" in present:  # It stands in for the other.
        present = [name for name in present if name != "pytorch_lightning"]
    packages = package_versions(environment.version_text, environment.path, present)
    problem = _find_problem(needs, python, environment, packages) or _find_shadowing_file(needs, working_dir)
    installed = list_installed(environment.path)
    if problem is None and loads_trainer and needs.trainer and command and not program_python.is_own(python):
        problem = _load_trainer_once(python, needs.uses_lightning(environment), tuple(installed))
    missing = [name for name in needs.may_need if name in environment.missing and not needs.is_lent(name, environment)]
    warning = f"the code may import {', '.join(missing)}, which {python} lacks on this machine." if missing else None
    if command is None and program_python.chosen() is None:  # The wrapper may activate another environment.
        problem, warning = None, warning or problem
    return PythonCheck(problem, warning, packages if command else None, needs.names, environment.path, installed)


@cache
def _load_trainer_once(python: str, with_lightning: bool, installed: tuple[str, ...]) -> str | None:
    """Return why the trainer does not load. It is tried again only when other packages are `installed`."""
    return why_trainer_does_not_load(python, with_lightning)


class _Needs:
    """Says what a sweep needs of a Python."""

    def __init__(self, sweep: Sweep, imports: Imports, manifest: Manifest | None) -> None:
        self.sweep = sweep
        self.pickled_by = manifest and manifest.python_version
        if manifest is None:
            # Code that runs where it lies may reach its packages in ways that cannot be read from it.
            self.required = [name for name in imports.required if name in ("torch", *_LIGHTNING)]
            self.may_need = imports.required
        else:
            self.required = manifest.packages
            self.may_need = [*manifest.packages, *manifest.optional_packages]
        imported = {*self.may_need, *imports.required, *imports.others}
        self.isobatch = sweep.training.replace_trainer or "isobatch" in (*imports.required, *self.required)
        self.lightning = bool(sweep.recipe) or not imported.isdisjoint(_LIGHTNING)
        self.trainer = bool(sweep.recipe) or sweep.training.replace_trainer or (self.isobatch and self.lightning)
        if self.trainer or self.lightning:
            imported.update(_TRAINER_IMPORTS if self.trainer else ["torch"])
        if self.trainer and not imported.isdisjoint(_HUGGING_FACE):
            imported.update(("transformers", "accelerate"))
        self.names = tuple(sorted(imported - {"isobatch"}))

    def uses_lightning(self, environment: PythonEnvironment) -> bool:
        """Return whether the code may import Lightning and would find it. Only then does its version matter."""
        return self.lightning and not set(_LIGHTNING) <= set(environment.missing)

    def is_lent(self, name: str, environment: PythonEnvironment) -> bool:
        """Return whether a trial provides this name, as another name for a package that the Python does have."""
        is_aliased = self.sweep.training.replace_trainer and "lightning" not in environment.missing
        return is_aliased and name in ("pytorch_lightning", "lightning_fabric")


def _find_problem(needs: _Needs, python: str, environment: PythonEnvironment, packages: Packages) -> str | None:
    """Return the first reason why trials cannot run in that Python, or None if there is none."""
    version = environment.version_text
    if needs.pickled_by not in (None, version):
        return (
            f"the sweep's function was pickled by Python {needs.pickled_by}, and {python} is {version}. "
            f"Use {needs.pickled_by}."
        )
    if needs.isobatch and environment.version < versions.LOWEST_PYTHON:
        return f"{python} is Python {version}, and isobatch's trainer needs 3.10 or newer. Upgrade it, {_OTHER_PYTHON}"
    if needs.sweep.metric is not None and environment.version < LOWEST_PYTHON_TO_REPORT:
        return f"{python} is Python {version}, and reporting a metric needs 3.9 or newer. Upgrade it, {_OTHER_PYTHON}"
    missing = [name for name in needs.required if name in environment.missing and not needs.is_lent(name, environment)]
    if missing:
        advice = "Install that beside isosweep." if needs.sweep.recipe else f"Install that, {_OTHER_PYTHON}"
        return f"the code imports {', '.join(missing)}, which {python} lacks on this machine. {advice}"
    return _find_trainer_problem(needs, python, environment, packages) if needs.trainer else None


def _find_shadowing_file(needs: _Needs, working_dir: Path | None) -> str | None:
    """Return a message if our trainer would import a file beside the script in place of the package `lightning`."""
    if not (needs.trainer and needs.lightning) or needs.sweep.program is None:
        return None
    file = Path(needs.sweep.program).parent / "lightning.py"
    if not ((working_dir or Path.cwd()) / file).is_file():
        return None
    return f"{file} has the name of the package that isobatch's trainer imports. Rename the file."


def _find_trainer_problem(needs: _Needs, python: str, environment: PythonEnvironment, packages: Packages) -> str | None:
    """Return why our trainer cannot run in that Python, or None if it can."""
    missing = [name for name in ("torch", "numpy") if name in environment.missing]
    if missing:
        return f"the trainer needs {', '.join(missing)}, which {python} lacks. Install that, {_OTHER_PYTHON}"
    found = {"torch": packages.get("torch")}
    if needs.lightning:
        found["lightning"] = packages.get("lightning", packages.get("pytorch-lightning"))
    too_old = [versions.why_too_old(name, version) for name, version in found.items() if version is not None]
    if any(too_old):
        return " ".join([f"in {python},", *filter(None, too_old)])
    training = needs.sweep.training
    hides_ranks = needs.lightning and training.replace_trainer and training.devices > 1
    if hides_ranks and environment.version < versions.LOWEST_PYTHON_FOR_RANKS:
        return f"{python} is Python {environment.version_text}, and {versions.NEEDS_NEWER_PYTHON_FOR_RANKS}"
    return None
