"""Finds the packages that a sweep's code imports, without running it."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from isosweep.code import source_files
from isosweep.code.imports import Certainty, follow_imports, installed_roots, module_file, read_source
from isosweep.protocol.records import Imports
from isosweep.sweepfile.command import FUNCTION_MODULE
from isosweep.sweepfile.schema import Sweep


@dataclass
class Requirements:
    """Holds what the sweep's code imports, from the project and from its environment."""

    files: dict[Path, bool] = field(default_factory=dict)
    """Each of the project's files that may run, with whether it is sure to."""
    packages: dict[str, bool] = field(default_factory=dict)
    """Each top-level name that may be imported from outside the project, with whether it is sure to be."""
    guarded_packages: set[str] = field(default_factory=set)
    """The other top-level names from outside the project. The code can do without these."""
    import_dirs: list[Path] = field(default_factory=list)
    """The project's folders that must be on the import path, besides the script's own."""

    @property
    def imports(self) -> Imports:
        """The top-level names from outside the project, as a launch submits them."""
        required = sorted(name for name, is_sure in self.packages.items() if is_sure)
        return Imports(required=required, others=sorted({*self.packages, *self.guarded_packages} - {*required}))


def find_requirements(
    sweep: Sweep, modules: Sequence[str], optional_modules: Sequence[str] = (), shipped: Collection[str] = ()
) -> Requirements:
    """Follow the imports of the sweep's program and of those modules. `shipped` are the names of the shipped files."""
    words = source_files.command_words(sweep) if sweep.recipe is None else []
    sources = source_files.of_program(sweep).values() if sweep.recipe is None else ()
    python_files = [file.absolute() for file in sources if file.suffix == ".py"]
    scripts = [Path(word).absolute() for word in words if Path(word).absolute() in python_files]
    modules_run = source_files.modules_run(words)

    script_dirs = [file.parent for file in scripts or python_files if scripts or not modules_run]
    roots: list[tuple[str | Path, Certainty]] = [
        *((name, Certainty.SURE) for name in (*modules, *modules_run, *(f"{name}.__main__" for name in modules_run))),
        *((file, Certainty.SURE if scripts else Certainty.POSSIBLE) for file in scripts or python_files),
        *((name, Certainty.POSSIBLE) for name in optional_modules),
    ]
    found = _sort_imports(roots, script_dirs if sweep.recipe is None else [Path.cwd()], shipped)
    found.import_dirs += [folder for folder in _package_dirs(shipped) if folder not in found.import_dirs]
    if any(b"sys.path" in read_source(file) for file in found.files):
        # What the launcher cannot find may lie in a folder that the code adds.
        found.packages = {name: sure and bool(installed_roots(name)) for name, sure in found.packages.items()}
    return found


def _sort_imports(
    roots: Sequence[tuple[str | Path, Certainty]], script_dirs: Sequence[Path], shipped: Collection[str]
) -> Requirements:
    """Follow the imports from the roots, and tell the project's own files from the packages of its environment."""
    project_dir_of = cache(partial(_project_dir_of, script_dirs=script_dirs))
    # A script may add any folder to `sys.path`, so a name that the project has somewhere is no missing package.
    own_names = {part for name in shipped if name.endswith(".py") for part in name.removesuffix(".py").split("/")}

    def find_file(name: str) -> Path | None:
        folder = project_dir_of(name.partition(".")[0])
        return folder and module_file(name, folder, installed=False)

    found = Requirements()
    for (name, file), certainty in follow_imports(roots, find_file).items():
        if certainty == Certainty.GUARDED:
            if _may_be_missing(name) and project_dir_of(name) is None:
                found.guarded_packages.add(name)
            continue
        if file is not None:
            found.files[file] = certainty == Certainty.SURE or found.files.get(file, False)
        if not _may_be_missing(name):
            continue
        folder = project_dir_of(name)
        if folder is None and (name not in own_names or installed_roots(name)):
            found.packages[name] = certainty == Certainty.SURE
        elif folder is not None and folder not in (*script_dirs, *found.import_dirs):
            found.import_dirs.append(folder)
    return found


def _may_be_missing(name: str) -> bool:
    """Return whether this is a top-level name that a machine with isosweep may lack."""
    return name.isidentifier() and name not in (*sys.stdlib_module_names, "isosweep", "__main__", FUNCTION_MODULE)


def _project_dir_of(top: str, script_dirs: Sequence[Path]) -> Path | None:
    """Return the project's folder from which a top-level name is imported, or None if it comes from elsewhere."""
    if not _may_be_missing(top) or top == "isobatch":  # A trial has the agent's copy of that.
        return None
    for folder in script_dirs:
        if module_file(top, folder, installed=False):
            return folder
    installed = installed_roots(top)
    editable = [root.parent for root in installed if source_files.is_in_working_folder(root)]
    if installed and not editable:
        # An editable install may lead to another copy of this project, and trials import the copy that is shipped.
        is_other_copy = not any(map(source_files.is_library, installed)) and (Path.cwd() / "src" / top).is_dir()
        return Path.cwd() / "src" if is_other_copy else None
    for folder in (*script_dirs, *editable, Path.cwd(), Path.cwd() / "src"):
        if module_file(top, folder, installed=False) or any((folder / top).glob("**/*.py")):
            return folder
    return None


def _package_dirs(shipped: Collection[str]) -> list[Path]:
    """Return the folders from which the project's own packages are installed. A config may be all that names those."""
    is_installable = any(name in shipped for name in ("pyproject.toml", "setup.cfg", "setup.py"))
    folders = []
    for package in (Path(name).parent for name in shipped if name.endswith("/__init__.py")):
        if f"{package.parent}/__init__.py" in shipped:
            continue
        is_in_src = is_installable and package.parent == Path("src")
        if is_in_src or package.absolute() in installed_roots(package.name):
            folders.append(package.parent.absolute())
    return list(dict.fromkeys(folders))
