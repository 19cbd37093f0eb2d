"""Warns at a launch of what a sweep's code lacks: a file, a function, or a way to resume."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isosweep.code import source_files
from isosweep.code.frameworks import Framework, guess_framework
from isosweep.code.imports import module_file, read_source
from isosweep.code.parameter_checks import parameter_warnings
from isosweep.sweepfile.schema import Sweep

_UNCHECKED = "If it is only on the agents, their copies are not checked."
_SUGGESTION = (
    "the program trains with {}. With `training: {{replace_trainer: true}}` in the sweep file, {}, unedited. "
    "Write false to hide this."
)
_SUGGESTIONS = {
    Framework.LIGHTNING: _SUGGESTION.format(
        "Lightning's Trainer", "its batches are cut to fit each machine and it resumes exactly"
    ),
    Framework.HUGGING_FACE: _SUGGESTION.format(
        "Hugging Face's Trainer",
        "each batch of per_device_train_batch_size times gradient_accumulation_steps is cut to fit each machine and "
        "it resumes exactly",
    ),
    Framework.OWN_LOOP: _SUGGESTION.format("a loop of its own", "its model's calls are cut to fit each machine"),
}


def code_warnings(sweep: Sweep) -> Iterator[str]:
    """Yield a warning for each thing that the sweep names and this machine lacks. An agent elsewhere may have it.

    Raises `InputError` if a config that the command names cannot take the parameters.
    """
    if sweep.runs_pickled_function:
        return
    if not sweep.is_runnable:
        yield "it names nothing to run. Launch it with --program train.py, or --recipe module:function."
    elif _lacks_program(sweep):
        yield f"there is no file {sweep.program} in {Path.cwd()}. {_UNCHECKED}"
    elif sweep.recipe is None and not sweep.ship_code and not source_files.of_program(sweep):
        yield f"the command names no script or module in {Path.cwd()}, so the agents' code is not checked."
    elif sweep.pauses_trials and not sweep.saves_on_request and (reason := _why_no_resume(sweep)):
        yield f"{reason}, so it cannot resume. Its poor trials are stopped for good, and not paused."
    if sweep.recipe is None:
        yield from _trainer_warnings(sweep)
        yield from parameter_warnings(sweep)
    for path in sweep.functions:
        module, _, function = path.partition(":")
        file = module_file(module)
        if file is None:
            yield f"there is no module {module} in {Path.cwd()}. {_UNCHECKED}"
        elif not _may_define(file, function):
            yield f"{file} has no function {function}. Check the name after the colon."


def _lacks_program(sweep: Sweep) -> bool:
    program = sweep.program
    if not program or "${" in program:
        return False
    if program in source_files.modules_run(source_files.command_words(sweep)):
        return False
    return not (os.path.lexists(program) or shutil.which(program))


def _why_no_resume(sweep: Sweep) -> str | None:
    """Return why the program cannot resume, or None if a trainer saves for it or it mentions the folder for that."""
    text = _program_text(sweep)
    if b"SWEEP_CHECKPOINT_DIR" in text or (b"${trial_dir}" in text and re.search(rb"load|resume|restore", text)):
        return None
    framework = guess_framework(text)
    if framework is Framework.OWN_LOOP:
        return "the program's own loop keeps nothing in SWEEP_CHECKPOINT_DIR"
    if sweep.training.replace_trainer or (b"isobatch" in text and framework is not Framework.HUGGING_FACE):
        return None
    if framework is None:
        return "the program keeps nothing in SWEEP_CHECKPOINT_DIR"
    return "the program uses neither training.replace_trainer nor SWEEP_CHECKPOINT_DIR"


def _trainer_warnings(sweep: Sweep) -> Iterator[str]:
    """Suggest `replace_trainer` for a script that it would act on, unless the file has decided either way."""
    if "replace_trainer" in sweep.training.model_fields_set:
        return
    text = _program_text(sweep)
    if b"isobatch" not in text and (framework := guess_framework(text)):
        yield _SUGGESTIONS[framework]


def _program_text(sweep: Sweep) -> bytes:
    """Return the program's command, parameters and source, to search in."""
    sources = map(read_source, source_files.of_program(sweep).values())
    return b"\n".join([repr(sweep.command).encode(), repr(sweep.parameters).encode(), *sources])


def _may_define(file: Path, function: str) -> bool:
    """Return False only if the file's text rules out that the module has that name."""
    pattern = rb"\b%b\b|import \*|__getattr__" % re.escape(function.encode())
    with suppress(OSError):
        return re.search(pattern, file.read_bytes()) is not None
    return True
