"""Whether this machine has the code that a sweep runs, and the same code as the launcher."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isosweep.sweepfile import sources
from isosweep.sweepfile.schema import Sweep

_UNCHECKED = "If it is only on the agents, their copies are not checked."


@dataclass(frozen=True)
class Difference:
    text: str
    is_missing: bool


def digests(sweep: Sweep) -> dict[str, str] | None:
    """By module name for a recipe, and by a path with a slash in it for a program. None if it is not here."""
    if any(sources.module_file(name) is None for name in sweep.modules):
        return None
    scripts = [file for script in _scripts(sweep) if script.is_file() for file in sources.of_script(script)]
    files = sources.of_modules(sweep.modules) | {os.path.join(".", file): file for file in scripts}  # noqa: PTH118
    return {name: _digest(file) for name, file in sorted(files.items())} or None


def difference(expected: Mapping[str, str]) -> Difference | None:
    """How this machine's copy differs; None if it does not."""
    files = {name: Path(name) if "/" in name else sources.module_file(name) for name in expected}
    if missing := [name for name, file in files.items() if file is None or not file.is_file()]:
        kind = "file" if "/" in missing[0] else "module"
        return Difference(f"there is no {kind} {', '.join(missing[:5])} in {Path.cwd()}", is_missing=True)
    if changed := [str(file) for name, file in files.items() if file and _digest(file) != expected[name]]:
        verb = "differs" if len(changed) == 1 else "differ"
        return Difference(f"{', '.join(changed[:5])} {verb} from the launcher's copy", is_missing=False)
    return None


def doubts(sweep: Sweep) -> Iterator[str]:
    """What the sweep names and this machine seems to lack. An agent elsewhere may have it."""
    if not sweep.is_runnable:
        yield "it names nothing to run. Launch it with --program train.py, or --recipe module:function."
    if (program := sweep.program) and "${" not in program and not (os.path.lexists(program) or shutil.which(program)):
        yield f"there is no file {program} in {Path.cwd()}. {_UNCHECKED}"
    for module, _, function in (path.partition(":") for path in sweep.functions):
        if (file := sources.module_file(module)) is None:
            yield f"there is no module {module} in {Path.cwd()}. {_UNCHECKED}"
            continue
        with suppress(OSError):
            if not re.search(rb"\b%b\b|import \*|__getattr__" % re.escape(function.encode()), file.read_bytes()):
                yield f"{file} has no function {function}. Check the name after the colon."


def _scripts(sweep: Sweep) -> list[Path]:
    """The program, or else the first Python file in the command."""
    words = [word for word in (sweep.program, *(sweep.command or ())) if isinstance(word, str)]
    return [Path(word) for word in words if word.endswith(".py") and len(word) < 250][:1]


def _digest(file: Path) -> str:
    """The same however git or an editor ended the lines."""
    try:
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    except OSError:
        return "unreadable"
    return hashlib.sha256(b"\n".join(lines)).hexdigest()
