"""Digests of a recipe's source files, found and read without importing any of them."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

from isosweep.sweepfile.schema import Sweep

MISSING = "there is no module"


def digests(sweep: Sweep) -> dict[str, str] | None:
    """Of the modules that the sweep names, and whatever those import from their own package or the working folder.

    None if one that it names is not here.
    """
    if any(_file(name) is None for name in sweep.modules):
        return None
    packages, found = {name.partition(".")[0] for name in sweep.modules}, {}
    waiting, seen = [part for name in sweep.modules for part in _with_parents(name)], set()
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name not in seen and (top in packages or _is_local(top)) and (file := _file(name)):
            found[name] = _digest(file)
            waiting += [part for imported in _imports(name, file) for part in _with_parents(imported)]
        seen.add(name)
    return dict(sorted(found.items()))


def difference(expected: Mapping[str, str]) -> str | None:
    """How this machine's copy differs; None if it does not."""
    files = {name: _file(name) for name in expected}
    if missing := [name for name, file in files.items() if file is None]:
        return f"{MISSING} {', '.join(missing[:5])} in {Path.cwd()}"
    if changed := [str(file) for name, file in files.items() if file and _digest(file) != expected[name]]:
        return f"{', '.join(changed[:5])} {'differs' if len(changed) == 1 else 'differ'} from the launcher's copy"
    return None


def doubts(sweep: Sweep) -> Iterator[str]:
    """The functions that the sweep names and this machine seems to lack. An agent elsewhere may have them."""
    for module, _, function in (path.partition(":") for path in sweep.functions):
        if (file := _file(module)) is None:
            yield f"{MISSING} {module} in {Path.cwd()}. If it is only on the agents, their copies are not checked."
            continue
        with suppress(OSError):
            if not re.search(rb"\b%b\b|import \*|__getattr__" % re.escape(function.encode()), file.read_bytes()):
                yield f"{file} has no function {function}. Check the name after the colon."


def _is_local(top: str) -> bool:
    return top not in sys.stdlib_module_names and (Path(f"{top}.py").is_file() or Path(top).is_dir())


def _file(name: str) -> Path | None:
    top, *rest = name.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return None
    places = [Path.cwd() / top]
    with suppress(ImportError, ValueError):
        if (spec := find_spec(top)) is not None:  # for a top-level name, this runs no code
            places += map(Path, spec.submodule_search_locations or [(spec.origin or top).removesuffix(".py")])
    for place in places:
        for file in (place.joinpath(*rest, "__init__.py"), place.joinpath(*rest).with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _digest(file: Path) -> str:
    """The same however git or an editor ended the lines."""
    try:
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    except OSError:
        return "unreadable"
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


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
