"""Whether this machine has the code that a sweep runs, and the same code as the launcher."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isosweep.sweepfile import entry_points, sources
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
    files = sources.of_modules(sweep.modules) if sweep.recipe else entry_points.source_files(sweep)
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
    elif sweep.recipe is None and not entry_points.source_files(sweep):
        yield _why_unchecked(sweep)
    elif _lacks_program(sweep):
        yield f"there is no file {sweep.program} in {Path.cwd()}. {_UNCHECKED}"
    for module, _, function in (path.partition(":") for path in sweep.functions):
        if (file := sources.module_file(module)) is None:
            yield f"there is no module {module} in {Path.cwd()}. {_UNCHECKED}"
            continue
        with suppress(OSError):
            if not re.search(rb"\b%b\b|import \*|__getattr__" % re.escape(function.encode()), file.read_bytes()):
                yield f"{file} has no function {function}. Check the name after the colon."


def _lacks_program(sweep: Sweep) -> bool:
    program = sweep.program
    if not program or "${" in program or program in entry_points.modules_run(entry_points.command_words(sweep)):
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
