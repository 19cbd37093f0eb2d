"""Finding the user's own code behind a program's command: scripts, `python -m` modules, and what shell scripts run."""

import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from isosweep.sweepfile import command, sources
from isosweep.sweepfile.schema import Sweep

_WORD = re.compile(r"[\w./+-]{1,250}")
_LONGEST_SHELL_SCRIPT = 2**20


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
        files.update({_name(file): file for file in sources.of_script(script)})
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
        if sources.module_file(name, installed=False) or sources.module_file(names[1], installed=False):
            files.update({_name(file): file for file in sources.of_local_modules(names)})
        elif (file := sources.module_file(name)) is not None and not _is_installed(file):
            files.update(sources.of_modules(names))


def _is_in_project(path: Path) -> bool:
    """Hidden folders and virtual environments differ from one machine to the next."""
    is_outside = path.is_absolute() or any(part.startswith(".") for part in path.parts)
    return not is_outside and not any(os.access(folder / "pyvenv.cfg", os.F_OK) for folder in path.parents[:-1])


def _is_installed(file: Path) -> bool:
    is_standard = file.is_relative_to(Path(os.__file__).parent)
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _name(file: Path) -> str:
    return os.path.join(".", file)  # noqa: PTH118, since pathlib would drop the dot
