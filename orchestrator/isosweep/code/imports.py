"""Finds modules' files and follows their imports, by reading them. None of them is run."""

import ast
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from isosweep import program_python
from isosweep.code.python_environment import inspect_python

_IMPORT_PATH_SECONDS = 30


class Certainty(IntEnum):
    """Says how sure it is that running some code imports a module."""

    GUARDED = 0
    """The code can do without the module: its import is under `TYPE_CHECKING`, or an `ImportError` is caught."""
    POSSIBLE = 1
    """The import is in a function or a branch."""
    SURE = 2


class Module(NamedTuple):
    """Names a module that is imported or run. It has no file if none was found, as for a library or a function."""

    name: str
    file: Path | None


def follow_imports(
    roots: Iterable[tuple[str | Path, Certainty]], find_file: Callable[[str], Path | None]
) -> dict[Module, Certainty]:
    """Return the roots, which are names of modules or paths of scripts, and all that they import, depth first.

    Only the files that `find_file` gives for dotted names are read.
    """
    find_file = cache(find_file)

    def modules_for(root: str | Path) -> list[Module]:
        if isinstance(root, Path):
            return [Module("__main__", root)]
        parts = root.split(".")
        with_parents = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        return [Module(name, find_file(name)) for name in with_parents]

    found: dict[Module, Certainty] = {}
    pending = [(module, certainty) for root, certainty in roots for module in modules_for(root)][::-1]
    while pending:
        module, certainty = pending.pop()
        if found.get(module, -1) >= certainty:
            continue
        found[module] = certainty
        for name, own_certainty in reversed(_imports_of(module)):
            pending += [(imported, min(certainty, own_certainty)) for imported in reversed(modules_for(name))]
    return found


def module_file(name: str, folder: Path | None = None, installed: bool = True) -> Path | None:
    """Return a module's file in `folder` (by default the working one) or, if `installed`, in an installed package."""
    top, *rest = name.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return None
    roots = [(folder or Path.cwd()) / top]
    if installed:
        roots += installed_roots(top)
    for root in roots:
        path = root.joinpath(*rest)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def installed_roots(top_level_name: str) -> list[Path]:
    """Return an installed package's folders, or a module's path without `.py`. This runs none of its code.

    It is looked for in isosweep's own environment, and then in that of the Python which runs programs.
    """
    try:
        spec = find_spec(top_level_name) or PathFinder.find_spec(top_level_name, _programs_import_path())
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    origin = spec.origin or top_level_name
    return [Path(origin.removesuffix(".py"))]


def _programs_import_path() -> list[str]:
    python = program_python.find()
    if python is None or program_python.is_own(python):
        return []
    return _import_path_of(python, period=time.monotonic() // _IMPORT_PATH_SECONDS)


@lru_cache(maxsize=1)
def _import_path_of(python: str, period: float) -> list[str]:
    """Return a Python's `sys.path`. It is asked again in each new period, since an editable install adds to it."""
    environment = inspect_python(python)
    return environment.path if environment else []


def read_source(file: Path) -> bytes:
    """Return a file's bytes, or none if it cannot be read. A trial that needs it will say what is wrong."""
    with suppress(OSError):
        return file.read_bytes()
    return b""


def _imports_of(module: Module) -> list[tuple[str, Certainty]]:
    """Return the dotted name of everything that a module imports, whether or not that is a module itself."""
    if module.file is None:
        return []
    try:
        tree = ast.parse(read_source(module.file))
    except (SyntaxError, ValueError):  # The trial will say what is wrong with the file.
        return []
    package = module.name if module.file.name == "__init__.py" else module.name.rpartition(".")[0]
    names = []
    for node, certainty in _import_statements(tree, module.name.endswith("__main__"), Certainty.SURE):
        if isinstance(node, ast.Import):
            names += [(alias.name, certainty) for alias in node.names]
            continue
        with suppress(ImportError):  # A relative import may lead out of the package.
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [(f"{base}.{alias.name}", certainty) for alias in node.names]
    return names


def _import_statements(
    node: ast.AST, is_main: bool, certainty: Certainty
) -> Iterator[tuple[ast.Import | ast.ImportFrom, Certainty]]:
    """Yield each import below the node, with how sure it is to run."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node, certainty
        return
    condition = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    always_runs = isinstance(node, ast.Module) or (is_main and condition == "__name__ == '__main__'")
    if "TYPE_CHECKING" in condition or (isinstance(node, ast.Try) and _catches_import_error(node)):
        certainty = Certainty.GUARDED
    elif not always_runs:
        certainty = min(certainty, Certainty.POSSIBLE)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _import_statements(child, is_main, certainty)


def _catches_import_error(node: ast.Try) -> bool:
    caught = " ".join(ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers)
    return any(name in caught for name in ("ImportError", "ModuleNotFoundError", "Exception"))
