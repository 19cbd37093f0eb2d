"""Finds the source files that a recipe or a program runs, without importing any of them."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from isosweep.code.imports import Certainty, follow_imports, module_file
from isosweep.sweepfile import command
from isosweep.sweepfile.schema import Sweep

_MAX_PATH_LENGTH = 250
_SHELL_WORD = re.compile(r"[\w./+-]{1,250}")
_MAX_SHELL_SCRIPT_BYTES = 2**20


def of_modules(modules: Sequence[str]) -> dict[str, Path]:
    """Return the files of those modules, and of what they import from their own packages or the working folder."""
    packages = {name.partition(".")[0] for name in modules}
    return _own_files(modules, Path.cwd(), packages)


def of_script(script: Path) -> list[Path]:
    """Return the script, and the files that it imports from its own folder or the working folder."""
    imported = [file for folder in (script.parent, Path()) for file in _own_files([script], folder).values()]
    return list(dict.fromkeys([script, *imported]))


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


def configs_of(sweep: Sweep) -> dict[str, Path]:
    """Return the files in this folder that `${config:...}` names, keyed as in `of_program`.

    One that is named by an environment variable or an absolute path may be meant to differ between machines.
    """
    paths = [Path(written.strip()) for written in command.config_paths(sweep.command or ()) if "$" not in written]
    return {_key(path): path for path in paths if not path.is_absolute() and os.path.isfile(path)}  # noqa: PTH113


def command_words(sweep: Sweep) -> list[str]:
    """Return the words of the sweep's command, with the program in place of its macro."""
    program = sweep.program or ""
    items = [item for item in sweep.command or command.DEFAULT if isinstance(item, str)]
    return [program if item == "${program}" else item for item in items]


def python_command(sweep: Sweep) -> str | None:
    """Return the word with which a program's command starts Python, or None if it starts something else."""
    arguments = command.command_line(sweep.command or command.DEFAULT, sweep.program, command.TrialValues())
    return command.python_executable(arguments)


def modules_run(words: list[str]) -> list[str]:
    """Return the module names that follow `-m`."""
    separate = [name for flag, name in pairwise(words) if flag in ("-m", "--module")]
    attached = [word[2:] for word in words if word.startswith("-m") and word[2:3].isalpha()]
    return separate + attached


def _own_files(roots: Sequence[str | Path], folder: Path, packages: Collection[str] = ()) -> dict[str, Path]:
    """Return the files of those modules or scripts and of all that they import from `folder` or `packages`, by name."""

    def find_file(name: str) -> Path | None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names and top not in packages:
            return None
        return module_file(name, folder, installed=top in packages)

    found = follow_imports([(root, Certainty.SURE) for root in roots], find_file)
    return {module.name: module.file for module in found if module.file and module.file not in roots}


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
            local_files = _own_files(names, Path()).values()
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
