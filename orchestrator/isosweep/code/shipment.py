"""Makes the archive of a sweep's code at its launch."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from isosweep import host
from isosweep.code import archive, source_files
from isosweep.code.imports import module_file, read_source
from isosweep.code.pickling import pickle_function
from isosweep.code.project_files import ProjectFiles, TooLargeError, choose_files
from isosweep.code.requirements import Requirements, find_requirements
from isosweep.code.secret_values import SecretValues, refuse_secrets_in_sweep
from isosweep.errors import InputError
from isosweep.protocol.records import MAX_ARCHIVE_BYTES, Code, Imports
from isosweep.sweepfile.schema import Sweep

_CONFIG_SUFFIXES = (".cfg", ".gin", ".ini", ".json", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class Shipment:
    """Holds an archive, with what the launch needs to know of it."""

    content: bytes
    manifest: archive.Manifest
    project: ProjectFiles
    imports: Imports
    warnings: list[str]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 by which the archive is stored and fetched."""
        return hashlib.sha256(self.content).hexdigest()

    def unshipped(self, digests: Code | None) -> Code | None:
        """Return those of `comparison.digests` that agents must still compare, such as a built-in recipe's."""
        shipped = {file.resolve() for file in self.project.files.values()}
        kept = {}
        for name, digest in (digests or {}).items():
            file = Path(name) if "/" in name else module_file(name)
            is_preloaded = name.partition(".")[0] == "isobatch"  # A trial has the agent's copy, whatever is shipped.
            if is_preloaded or file is None or file.resolve() not in shipped:
                kept[name] = digest
        return kept


def make_shipment(
    sweep: Sweep, function: Callable[..., Any] | None, state_dir: Path, database: str | None = None
) -> Shipment | None:
    """Pack the project, the function or both. Returns None if the sweep ships neither.

    Raises `InputError` if that is too large, if the sweep needs a file that is left out, or if the sweep itself or the
    function holds a secret, such as the password in the `database` URL.
    """
    secrets = SecretValues.of_launcher(state_dir, database)
    refuse_secrets_in_sweep(sweep, secrets)
    if not sweep.ship_code and function is None:
        return None
    project = _choose_files(sweep, state_dir, secrets) if sweep.ship_code else ProjectFiles()
    files: dict[str, Path | bytes] = dict(project.files)
    modules = sweep.modules
    optional_modules: list[str] = []
    if function is not None:
        pickled = pickle_function(function, sweep.ship_code, secrets)
        files |= pickled.files
        modules = [*modules, *pickled.modules]
        optional_modules = pickled.inner_imports
    requirements = find_requirements(sweep, modules, optional_modules, project.files)
    if sweep.ship_code:
        _require_shipped(sweep, requirements, project)

    packages = requirements.packages
    root = Path.cwd()
    manifest = archive.Manifest(
        is_project=sweep.ship_code,
        commit=host.git_commit(),
        import_dirs=[str(path.relative_to(root)) for path in requirements.import_dirs if path.is_relative_to(root)],
        not_shipped=sorted(name for name in (*project.ignored, *project.left_out) if name.isprintable()),
        packages=sorted(name for name, is_sure in packages.items() if is_sure),
        optional_packages=sorted(name for name, is_sure in packages.items() if not is_sure),
        python_version=None if function is None else f"{sys.version_info.major}.{sys.version_info.minor}",
    )
    content = archive.pack(manifest, files)
    if len(content) > MAX_ARCHIVE_BYTES:
        raise InputError("The project and the function are too large together. Load data inside the function.")
    return Shipment(
        content, manifest, project, requirements.imports, list(_warn_of_configs(sweep, requirements, project))
    )


def _choose_files(sweep: Sweep, state_dir: Path, secrets: SecretValues) -> ProjectFiles:
    """Return the project's files. If they are too large, try again without those under `same_data`."""
    for path in sweep.same_data:
        if ".." in Path(path).parts and not Path(path).is_absolute():
            raise InputError(
                f"same_data: trials run in a copy of this folder, from which {path} leads nowhere. Use an absolute "
                "path or ${envvar:NAME}, in the code too, or make a link to the data inside this folder."
            )
    try:
        return choose_files(state_dir, secrets, not_secret=sweep.not_secret)
    except TooLargeError:
        if not sweep.same_data:
            raise
        return choose_files(state_dir, secrets, [Path(path) for path in sweep.same_data], sweep.not_secret)


def _warn_of_configs(sweep: Sweep, requirements: Requirements, project: ProjectFiles) -> Iterator[str]:
    """Yield a warning for each config that the command or the code names, and that is left out for a secret in it.

    It is no error, since the user may mean each agent to have its own.
    """
    configs = [name for name in project.with_secret if Path(name).suffix in _CONFIG_SUFFIXES]
    if not configs:
        return
    text = b"\n".join([repr(sweep.command).encode(), *map(read_source, requirements.files)])
    for name in configs:
        if re.search(rb"\b%b\b" % re.escape(os.fsencode(Path(name).stem)), text):
            yield (
                f"trials seem to read {name}, which is left out for a secret in it. They will fail on an agent that "
                "has no such file of its own. Take the secret out, and read it from an environment variable."
            )


def _require_shipped(sweep: Sweep, requirements: Requirements, project: ProjectFiles) -> None:
    """Raise `InputError` if every trial would fail for want of a file, or would run the original and not the copy."""
    root = Path.cwd()
    program = sweep.program or ""
    if Path(program).is_absolute() and Path(program).is_relative_to(root):
        inner = Path(program).relative_to(root)
        raise InputError(f"With ship_code, name the program by its path in the project: program: {inner}")
    needed = [file for file, is_sure in requirements.files.items() if is_sure and file.is_relative_to(root)]
    needed += [Path(os.path.normpath(root / file)) for file in source_files.configs_of(sweep).values()]
    for name in (os.path.relpath(file, root) for file in needed):
        if name in project.files:
            continue
        if not archive.is_inside(name):
            raise InputError(f"{name} is outside this folder, so it is not shipped. Launch from the project's top.")
        if name in project.left_out:
            raise InputError(
                f"Trials need {name}, but it is not shipped, because {project.left_out[name]}. Read a secret from an "
                "environment variable, and put a file itself in place of a link."
            )
        raise InputError(
            f"Trials need {name}, but it is ignored, so it is not shipped. Take it out of .gitignore, or run: "
            f"git add --force {name}"
        )
