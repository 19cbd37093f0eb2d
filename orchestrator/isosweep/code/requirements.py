"""Finds the packages that a sweep's code imports, without running it, and checks that a machine has them."""

import ast
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from isosweep import host
from isosweep.code import source_files
from isosweep.code.archive import Manifest
from isosweep.sweepfile.command import FUNCTION_MODULE
from isosweep.sweepfile.schema import Sweep

_PRINT_MISSING = """
import sys
from importlib.util import find_spec
print("%d.%d" % sys.version_info[:2], *[name for name in sys.argv[1:] if find_spec(name) is None])
"""
_CHECK_SECONDS = 60


@dataclass
class Requirements:
    """Holds what the sweep's code imports, from the project and from its environment."""

    files: dict[Path, bool] = field(default_factory=dict)
    """Each of the project's files that may run, with whether it is sure to."""
    packages: dict[str, bool] = field(default_factory=dict)
    """Each other top-level name that may be imported, with whether it is sure to be."""
    import_dirs: list[Path] = field(default_factory=list)
    """The project's folders that must be on the import path, besides the script's own."""


def find_requirements(
    sweep: Sweep, modules: Sequence[str], optional_modules: Sequence[str], shipped: Collection[str]
) -> Requirements:
    """Follow the imports of the sweep's program and of those modules. `shipped` are the names of the shipped files."""
    words = source_files.command_words(sweep) if sweep.recipe is None else []
    sources = source_files.of_program(sweep).values() if sweep.recipe is None else ()
    python_files = [file.absolute() for file in sources if file.suffix == ".py"]
    scripts = [Path(word).absolute() for word in words if Path(word).absolute() in python_files]
    modules_run = source_files.modules_run(words)

    script_dirs = [file.parent for file in scripts or python_files if scripts or not modules_run]
    finder = _Finder(script_dirs if sweep.recipe is None else [Path.cwd()], shipped)
    for name in (*modules, *modules_run, *(f"{name}.__main__" for name in modules_run)):
        finder.add_module(name, is_sure=True)
    for file in scripts or python_files:
        finder.add_file(file, module="__main__", is_sure=bool(scripts))
    for name in optional_modules:
        finder.add_module(name, is_sure=False)

    found = finder.found
    found.import_dirs += [folder for folder in _package_dirs(shipped) if folder not in found.import_dirs]
    if finder.changes_path:  # What the launcher cannot find may lie in a folder that the code adds.
        found.packages = {
            name: sure and bool(source_files.installed_roots(name)) for name, sure in found.packages.items()
        }
    return found


def _package_dirs(shipped: Collection[str]) -> list[Path]:
    """Return the folders from which the project's own packages are installed. A config may be all that names those."""
    is_installable = any(name in shipped for name in ("pyproject.toml", "setup.cfg", "setup.py"))
    folders = []
    for package in (Path(name).parent for name in shipped if name.endswith("/__init__.py")):
        if f"{package.parent}/__init__.py" in shipped:
            continue
        is_in_src = is_installable and package.parent == Path("src")
        if is_in_src or package.absolute() in source_files.installed_roots(package.name):
            folders.append(package.parent.absolute())
    return list(dict.fromkeys(folders))


def find_missing(
    python: str, names: Sequence[str], import_dirs: Sequence[Path] = (), working_dir: Path | None = None
) -> tuple[str, list[str]]:
    """Start that Python, and return its version with those of the top-level names that it cannot import."""
    python_path = os.pathsep.join(filter(None, [*map(str, import_dirs), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [python, "-c", _PRINT_MISSING, *names],
        env=os.environ | {"PATH": host.program_search_path(), "PYTHONPATH": python_path, "PYTHONSAFEPATH": "1"},
        cwd=working_dir,
        capture_output=True,
        text=True,
        timeout=_CHECK_SECONDS,
        check=True,
    )
    version, *missing = result.stdout.splitlines()[-1].split()
    return version, missing


def check_packages(manifest: Manifest, import_dirs: Sequence[Path], working_dir: Path) -> tuple[str | None, str | None]:
    """Return what stops this machine from running the code, and a warning about what may. Either may be None."""
    python = manifest.python or sys.executable
    names = [*manifest.packages, *manifest.optional_packages]
    try:
        version, missing = find_missing(python, names, import_dirs, working_dir)
    except (OSError, subprocess.SubprocessError):
        return f"the command's {python} does not start on this machine. Install it, or change `command`.", None
    if manifest.python_version not in (None, version):
        needed = manifest.python_version
        return f"the sweep's function was pickled by Python {needed}, and this is {version}. Use {needed}.", None
    required = [name for name in missing if name in manifest.packages and not manifest.is_wrapped]
    if required:
        return f"the code imports {', '.join(required)}, which {python} lacks on this machine. Install that.", None
    if missing:
        return None, f"the code may import {', '.join(missing)}, which {python} lacks on this machine."
    return None, None


class _Finder:
    """Fills a `Requirements`, by reading each of the project's files that an import leads to."""

    def __init__(self, script_dirs: Sequence[Path], shipped: Collection[str]) -> None:
        self.found = Requirements()
        self.changes_path = False
        self._script_dirs = script_dirs
        # A script may add any folder to `sys.path`, so a name that the project has somewhere is no missing package.
        self._own_names = {
            part for name in shipped if name.endswith(".py") for part in name.removesuffix(".py").split("/")
        }

    def add_module(self, name: str, is_sure: bool) -> None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("isosweep", "__main__", FUNCTION_MODULE) or not top.isidentifier():
            return
        folder = self._project_dir_of(top)
        if folder is None:
            if top not in self._own_names or source_files.installed_roots(top):
                self.found.packages[top] = is_sure or self.found.packages.get(top, False)
            return
        if folder not in (*self._script_dirs, *self.found.import_dirs):
            self.found.import_dirs.append(folder)
        for module in source_files.with_parents(name):
            if file := source_files.module_file(module, folder, installed=False):
                self.add_file(file, module, is_sure)

    def add_file(self, file: Path, module: str, is_sure: bool) -> None:
        if file in self.found.files and self.found.files[file] >= is_sure:
            return
        self.found.files[file] = is_sure
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        with suppress(SyntaxError, ValueError, ImportError, OSError):  # The trial will say what is wrong with the file.
            source = file.read_bytes()
            self.changes_path |= b"sys.path" in source
            tree = ast.parse(source)
            for node, is_unconditional in _imports(tree, is_main=module.endswith("__main__")):
                for name in source_files.names_in_import(node, package):
                    self.add_module(name, is_sure and is_unconditional)

    def _project_dir_of(self, top: str) -> Path | None:
        """Return the project's folder from which that name is imported, or None if it comes from elsewhere."""
        for folder in self._script_dirs:
            if source_files.module_file(top, folder, installed=False):
                return folder
        installed = source_files.installed_roots(top)
        editable = [root.parent for root in installed if source_files.is_in_working_folder(root)]
        if installed and not editable:
            return None
        for folder in (*self._script_dirs, *editable, Path.cwd(), Path.cwd() / "src"):
            if source_files.module_file(top, folder, installed=False) or any((folder / top).glob("**/*.py")):
                return folder
        return None


def _imports(
    node: ast.AST, is_main: bool, is_unconditional: bool = True
) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    """Yield each import below the node, with whether it always runs. Those that the code can do without are omitted."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node, is_unconditional
        return
    condition = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    if "TYPE_CHECKING" in condition or (isinstance(node, ast.Try) and _catches_import_error(node)):
        return
    always_runs = isinstance(node, ast.Module) or (is_main and condition == "__name__ == '__main__'")
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _imports(child, is_main, is_unconditional and always_runs)


def _catches_import_error(node: ast.Try) -> bool:
    caught = " ".join(ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers)
    return any(name in caught for name in ("ImportError", "ModuleNotFoundError", "Exception"))
