"""Holds `sweep init`, which writes a sweep file for a script, or the starter file."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from isosweep.cli import output
from isosweep.errors import InputError

if TYPE_CHECKING:
    from isosweep.code.init.draft import Draft

_DEFAULT_FILE = Path("sweep.yaml")
_OTHER_PROGRAMS = (".sh", ".bash", ".ipynb")
_FRAMEWORK_NAMES = {"LIGHTNING": "Lightning", "HUGGING_FACE": "Hugging Face's Trainer", "OWN_LOOP": "its own loop"}


def init(
    script: Annotated[
        Path | None, Argument(help="Your training script, or else a name for the starter file.", show_default=False)
    ] = None,
    arguments: Annotated[
        list[str] | None, Argument(help="The script's own arguments, after --.", show_default=False)
    ] = None,
    file: Annotated[
        Path | None, Option("--output", "-o", help="The path of the new sweep file. The default is sweep.yaml.")
    ] = None,
) -> None:
    """Write a sweep file for a script, or a starter file.

    The script is read, and not run. The starter file sweeps a small HuBERT model that needs no GPU or data.
    """
    if script and script.suffix == ".py":
        _init_script(script, arguments or [], file or _DEFAULT_FILE)
    elif script and (arguments or file or script.suffix in _OTHER_PROGRAMS):
        raise InputError(f"{script} is not a Python script. Give the .py file that trains: sweep init train.py")
    else:
        _init_starter(script or file or _DEFAULT_FILE)


def _init_starter(file: Path) -> None:
    from isosweep.recipes import starter_sweep_file

    _write_new(file, starter_sweep_file(file), "Give another name: sweep init NAME.yaml")
    output.print_line(f"Wrote {file}. Run it with:\n  sweep launch {shlex.quote(str(file))} --agents 2")


def _init_script(script: Path, arguments: list[str], file: Path) -> None:
    from isosweep.code.checks import code_warnings
    from isosweep.code.init.draft import draft_sweep
    from isosweep.code.init.file_text import file_text
    from isosweep.sweepfile.loader import load

    draft = draft_sweep(script, arguments)
    _write_new(file, file_text(draft), "Give another name with -o NAME.yaml, before any --.")
    _print_findings(draft)
    loaded = load(file)
    for warning in (*loaded.warnings, *code_warnings(loaded.sweep)):
        output.print_warning(warning)
    before = "Settle what it marks TODO, and then run" if draft.doubts else "Look over its ranges, and run"
    output.print_line(f"Wrote {file}. {before} it with:\n  sweep launch {shlex.quote(str(file))} --agents 1")


def _print_findings(draft: "Draft") -> None:
    output.print_line(f"Trains with: {_FRAMEWORK_NAMES[draft.framework.name] if draft.framework else 'not recognised'}")
    output.print_line(f"Takes its settings by: {draft.interface}")
    for metric in draft.metrics[:1]:
        verb = "printed at" if metric.pattern else "from"
        output.print_line(f"Metric: {metric.goal or 'minimize'} {metric.name}, {verb} {metric.origin}")
    for entry in draft.parameters:
        output.print_line(f"Parameter {entry.name}: {entry.comment}")
    for note in draft.notes:
        output.print_line(note)
    for doubt in draft.doubts:
        output.print_line(f"TODO: {doubt}")


def _write_new(file: Path, text: str, remedy: str) -> None:
    """Write a file that does not exist yet. `remedy` is what to say if it does."""
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise InputError(f"{file} already exists, and was left as it is. {remedy}") from None
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give a path in a folder that exists.") from None
