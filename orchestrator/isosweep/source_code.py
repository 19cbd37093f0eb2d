"""Whether this machine has the code that a sweep runs, and the same code as the launcher.

The source files of a recipe or a script, found and read without importing any of them.

Finding the user's own code behind a program's command: scripts, `python -m` modules, and what shell scripts run.
"""

import ast
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec, resolve_name
from itertools import pairwise
from pathlib import Path

from isosweep.sweepfile import command
from isosweep.sweepfile.schema import Sweep

_WORD = re.compile(r"[\w./+-]{1,250}")
_LONGEST_SHELL_SCRIPT = 2**20
_UNCHECKED = "If it is only on the agents, their copies are not checked."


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


def command_words(sweep: Sweep) -> list[str]:
    """Return the command's words, with the program in its place."""
    items = [item for item in sweep.command or command.DEFAULT if isinstance(item, str)]
    return [sweep.program or "" if item == "${program}" else item for item in items]


def modules_run(words: list[str]) -> list[str]:
    """Return the names that follow `-m`."""
    apart = [name for flag, name in pairwise(words) if flag in ("-m", "--module")]
    return apart + [word[2:] for word in words if word.startswith("-m") and word[2:3].isalpha()]


def source_files(sweep: Sweep) -> dict[str, Path]:
    """Return the files that the command runs and imports, by a path with a slash in it, or else by module name."""
    words = [*filter(None, [sweep.program]), *command_words(sweep)]
    files: dict[str, Path] = {}
    for word in words:
        if len(word) < 250:
            _add_script(Path(word), files)
    _add_modules(words, files)
    for word in words:
        if " " in word:  # as after `sh -c`
            _add_from_shell(word, Path(), files)
    return files


def _add_script(script: Path, files: dict[str, Path]) -> None:
    if _name(script) in files or not os.path.isfile(script):  # noqa: PTH113, which is false for any unusable path
        return
    first_line = b""
    with suppress(OSError), script.open("rb") as file:
        first_line = file.readline(200)
    interpreter = first_line if first_line.startswith(b"#!") and _is_in_project(script) else b""
    if script.suffix == ".py" or b"python" in interpreter:
        files.update({_name(file): file for file in of_script(script)})
    elif (script.suffix in (".sh", ".bash") or interpreter) and script.stat().st_size < _LONGEST_SHELL_SCRIPT:
        files[_name(script)] = script
        with suppress(OSError):
            _add_from_shell(script.read_text(errors="replace"), script.parent, files)


def _add_from_shell(text: str, folder: Path, files: dict[str, Path]) -> None:
    """Add the project's scripts and modules that shell code names. `folder` is the shell script's own."""
    words = _WORD.findall(re.sub(r"(?m)(^|\s)#.*", "", text))
    folders = [Path(), folder, *(Path(place) for word, place in pairwise(words) if word == "cd")]
    for word in words:
        # What follows a variable, as in "$(dirname "$0")/train.py", begins with a slash.
        for script in (Path(os.path.normpath(place / word.lstrip("/"))) for place in folders):
            if _is_in_project(script):
                _add_script(script, files)
    _add_modules(words, files)


def _add_modules(words: list[str], files: dict[str, Path]) -> None:
    """An installed library, such as `torch.distributed.run`, is no part of the user's code. An editable install is."""
    for name in modules_run(words):
        names = [name, f"{name}.__main__"]
        if module_file(name, installed=False) or module_file(names[1], installed=False):
            files.update({_name(file): file for file in of_local_modules(names)})
        elif (file := module_file(name)) is not None and not _is_installed(file):
            files.update(of_modules(names))


def _is_in_project(path: Path) -> bool:
    """Hidden folders and virtual environments differ from one machine to the next."""
    is_outside = path.is_absolute() or any(part.startswith(".") for part in path.parts)
    return not is_outside and not any(os.access(folder / "pyvenv.cfg", os.F_OK) for folder in path.parents[:-1])


def _is_installed(file: Path) -> bool:
    is_standard = file.is_relative_to(Path(os.__file__).parent)
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _name(file: Path) -> str:
    return os.path.join(".", file)  # noqa: PTH118, since pathlib would drop the dot


@dataclass(frozen=True)
class Difference:
    text: str
    is_missing: bool


def digests(sweep: Sweep) -> dict[str, str] | None:
    """By module name for a recipe, and by a path with a slash in it for a program. None if it is not here."""
    if any(module_file(name) is None for name in sweep.modules):
        return None
    files = of_modules(sweep.modules) if sweep.recipe else source_files(sweep)
    return {name: _digest(file) for name, file in sorted(files.items())} or None


def difference(expected: Mapping[str, str]) -> Difference | None:
    """How this machine's copy differs; None if it does not."""
    files = {name: Path(name) if "/" in name else module_file(name) for name in expected}
    if missing := [name for name, file in files.items() if file is None or not file.is_file()]:
        kind = "file" if "/" in missing[0] else "module"
        return Difference(f"there is no {kind} {', '.join(missing[:5])} in {Path.cwd()}", is_missing=True)
    if changed := [str(file) for name, file in files.items() if file and _digest(file) != expected[name]]:
        verb = "differs" if len(changed) == 1 else "differ"
        return Difference(f"{', '.join(changed[:5])} {verb} from the launcher's copy", is_missing=False)
    return None


def code_warnings(sweep: Sweep) -> Iterator[str]:
    """What the sweep names and this machine seems to lack. An agent elsewhere may have it."""
    if not sweep.is_runnable:
        yield "it names nothing to run. Launch it with --program train.py, or --recipe module:function."
    elif sweep.recipe is None and not source_files(sweep):
        yield _why_unchecked(sweep)
    elif _lacks_program(sweep):
        yield f"there is no file {sweep.program} in {Path.cwd()}. {_UNCHECKED}"
    for module, _, function in (path.partition(":") for path in sweep.functions):
        if (file := module_file(module)) is None:
            yield f"there is no module {module} in {Path.cwd()}. {_UNCHECKED}"
            continue
        with suppress(OSError):
            if not re.search(rb"\b%b\b|import \*|__getattr__" % re.escape(function.encode()), file.read_bytes()):
                yield f"{file} has no function {function}. Check the name after the colon."


def _lacks_program(sweep: Sweep) -> bool:
    program = sweep.program
    if not program or "${" in program or program in modules_run(command_words(sweep)):
        return False
    return not (os.path.lexists(program) or shutil.which(program))


def _why_unchecked(sweep: Sweep) -> str:
    if _lacks_program(sweep):
        return f"there is no file {sweep.program} in {Path.cwd()}. {_UNCHECKED}"
    return f"the command names no script or module in {Path.cwd()}, so the agents' code is not checked."


def _digest(file: Path) -> str:
    """The same however git or an editor ended the lines."""
    try:
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    except OSError:
        return "unreadable"
    return hashlib.sha256(b"\n".join(lines)).hexdigest()
