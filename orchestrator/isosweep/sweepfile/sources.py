"""The source files of a recipe or a script, found and read without importing any of them."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path


def of_modules(modules: Sequence[str]) -> dict[str, Path]:
    """Those, and whatever they import from their own packages or the working folder."""
    packages = {name.partition(".")[0] for name in modules}
    return _followed(list(modules), Path.cwd(), packages)


def of_script(script: Path) -> list[Path]:
    """It, and whatever it imports from its own folder or the working folder."""
    imported = list(_imports("", script))
    found = [file for folder in (script.parent, Path()) for file in _followed(imported, folder, set()).values()]
    return list(dict.fromkeys([script, *found]))


def of_local_modules(modules: Sequence[str]) -> list[Path]:
    """Return the files of those modules and of whatever they import, as far as they are in the working folder."""
    return list(_followed(list(modules), Path(), set()).values())


def module_file(name: str, folder: Path | None = None, installed: bool = True) -> Path | None:
    top, *rest = name.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return None
    places = [(folder or Path.cwd()) / top]
    with suppress(ImportError, ValueError):
        if installed and (spec := find_spec(top)) is not None:  # for a top-level name, this runs no code
            places += map(Path, spec.submodule_search_locations or [(spec.origin or top).removesuffix(".py")])
    for place in places:
        for file in (place.joinpath(*rest, "__init__.py"), place.joinpath(*rest).with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _followed(names: list[str], folder: Path, packages: set[str]) -> dict[str, Path]:
    waiting, seen, found = [part for name in names for part in _with_parents(name)], set(), {}
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        is_new = name not in seen and (top in packages or top not in sys.stdlib_module_names)
        if is_new and (file := module_file(name, folder, installed=top in packages)):
            found[name] = file
            waiting += [part for imported in _imports(name, file) for part in _with_parents(imported)]
        seen.add(name)
    return found


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _imports(name: str, file: Path) -> Iterator[str]:
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError, ImportError, OSError):  # the trial will say what is wrong with the file
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
