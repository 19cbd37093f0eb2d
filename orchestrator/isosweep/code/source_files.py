"""Finds the source files that a recipe or a program runs, without importing any of them."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from itertools import pairwise
from pathlib import Path

from isosweep.sweepfile import command
from isosweep.sweepfile.schema import Sweep

_MAX_PATH_LENGTH = 250
_SHELL_WORD = re.compile(r"[\w./+-]{1,250}")
_MAX_SHELL_SCRIPT_BYTES = 2**20


def of_modules(modules: Sequence[str]) -> dict[str, Path]:
    """Return the files of those modules, and of what they import from their own packages or the working folder."""
    packages = {name.partition(".")[0] for name in modules}
    return _follow_imports(modules, Path.cwd(), packages)


def of_script(script: Path) -> list[Path]:
    """Return the script, and the files that it imports from its own folder or the working folder."""
    imported = list(_imported_names("", script))
    files = [script]
    for folder in (script.parent, Path()):
        files += _follow_imports(imported, folder, packages=set()).values()
    return list(dict.fromkeys(files))


def of_program(sweep: Sweep) -> dict[str, Path]:
    """Return the files that a program's command runs and imports, following `python -m` and shell scripts.

    Each key is a path with a slash in it, or the name of a module in an editable install.
    """
    words = command_words(sweep)
    if sweep.program:
        words.insert(0, sweep.program)
    files: dict[str, Path] = {}
    for word in words:
        if len(word) < _MAX_PATH_LENGTH:
            _add_script(Path(word), files)
    _add_modules(words, files)
    for word in words:
        if " " in word:  # This may be shell code, as after `sh -c`.
            _add_from_shell_code(word, Path(), files)
    return files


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


def command_words(sweep: Sweep) -> list[str]:
    """Return the words of the sweep's command, with the program in place of its macro."""
    program = sweep.program or ""
    items = [item for item in sweep.command or command.DEFAULT if isinstance(item, str)]
    return [program if item == "${program}" else item for item in items]


def modules_run(words: list[str]) -> list[str]:
    """Return the module names that follow `-m`."""
    separate = [name for flag, name in pairwise(words) if flag in ("-m", "--module")]
    attached = [word[2:] for word in words if word.startswith("-m") and word[2:3].isalpha()]
    return separate + attached


def installed_roots(top_level_name: str) -> list[Path]:
    """Return an installed package's folders, or a module's path without `.py`. This runs none of its code."""
    try:
        spec = find_spec(top_level_name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    origin = spec.origin or top_level_name
    return [Path(origin.removesuffix(".py"))]


def _follow_imports(names: Sequence[str], folder: Path, packages: set[str]) -> dict[str, Path]:
    """Return the files of those modules and all that they import, as far as they are in `folder` or `packages`."""
    pending = [parent for name in names for parent in with_parents(name)]
    seen: set[str] = set()
    files = {}
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names and top not in packages:
            continue
        file = module_file(name, folder, installed=top in packages)
        if file is not None:
            files[name] = file
            for imported in _imported_names(name, file):
                pending += with_parents(imported)
    return files


def with_parents(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _imported_names(module: str, file: Path) -> Iterator[str]:
    """Yield the dotted name of everything that the file imports, whether or not it is a module."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with suppress(SyntaxError, ValueError, ImportError, OSError):  # The trial will say what is wrong with the file.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from names_in_import(node, package)


def names_in_import(node: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    """Return the dotted names that a statement in that package imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    base = resolve_name("." * node.level + (node.module or ""), package)
    return [f"{base}.{alias.name}" for alias in node.names]


def _add_script(script: Path, files: dict[str, Path]) -> None:
    """Add the file and what it runs, if it is a Python script or a shell script."""
    if _key(script) in files or not os.path.isfile(script):  # noqa: PTH113, which is false for any unusable path
        return
    shebang = _shebang(script) if _is_in_project(script) else b""
    if script.suffix == ".py" or b"python" in shebang:
        files.update({_key(file): file for file in of_script(script)})
        return
    is_shell_script = script.suffix in (".sh", ".bash") or bool(shebang)
    if is_shell_script and script.stat().st_size < _MAX_SHELL_SCRIPT_BYTES:
        files[_key(script)] = script
        with suppress(OSError):
            _add_from_shell_code(script.read_text(errors="replace"), script.parent, files)


def _shebang(script: Path) -> bytes:
    with suppress(OSError), script.open("rb") as file:
        first_line = file.readline(200)
        if first_line.startswith(b"#!"):
            return first_line
    return b""


def _add_from_shell_code(code: str, script_folder: Path, files: dict[str, Path]) -> None:
    """Add the project's scripts and modules that the shell code names."""
    without_comments = re.sub(r"(?m)(^|\s)#.*", "", code)
    words = _SHELL_WORD.findall(without_comments)
    entered_folders = [Path(folder) for word, folder in pairwise(words) if word == "cd"]
    for word in words:
        for folder in (Path(), script_folder, *entered_folders):
            # What follows a variable, as in "$(dirname "$0")/train.py", begins with a slash.
            script = Path(os.path.normpath(folder / word.lstrip("/")))
            if _is_in_project(script):
                _add_script(script, files)
    _add_modules(words, files)


def _add_modules(words: list[str], files: dict[str, Path]) -> None:
    """Add the modules that are run with `-m`, unless they are a library's, as `torch.distributed.run` is."""
    for name in modules_run(words):
        names = [name, f"{name}.__main__"]
        if any(module_file(candidate, installed=False) for candidate in names):
            local_files = _follow_imports(names, Path(), packages=set()).values()
            files.update({_key(file): file for file in local_files})
            continue
        file = module_file(name)
        if file is not None and not is_library(file):  # It is an editable install.
            files.update(of_modules(names))


def _is_in_project(path: Path) -> bool:
    """Return whether the path is under the working folder, and in no hidden folder or virtual environment."""
    if path.is_absolute() or any(part.startswith(".") for part in path.parts):
        return False
    return not any(os.access(folder / "pyvenv.cfg", os.F_OK) for folder in path.parents[:-1])


def is_in_working_folder(path: Path) -> bool:
    """Return whether a module's path is under the working folder, and not in an environment there."""
    return path.absolute().is_relative_to(Path.cwd()) and not is_library(path)


def is_library(file: Path) -> bool:
    """Return whether the file belongs to Python, or to a package that is installed and not editable."""
    is_standard_library = file.is_relative_to(Path(os.__file__).parent)
    return is_standard_library or "site-packages" in file.parts or "dist-packages" in file.parts


def _key(file: Path) -> str:
    return os.path.join(".", file)  # noqa: PTH118, since pathlib would drop the dot
