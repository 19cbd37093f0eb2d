"""Finds out from a program's command and source how it gets its parameters, and warns if it seems not to."""

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from isosweep.code import source_files
from isosweep.code.frameworks import IMPORT
from isosweep.code.imports import read_source
from isosweep.sweepfile import command
from isosweep.sweepfile.arguments import Parser
from isosweep.sweepfile.config_files import assign_to_files, has_setting, merged_text, read_settings
from isosweep.sweepfile.schema import Sweep

_IMPORTS_HYDRA = re.compile(IMPORT % rb"hydra|hydra_zen|hydra_runner|omegaconf")
_IMPORTS_JSONARGPARSE = re.compile(IMPORT % rb"jsonargparse|LightningCLI|pytorch\.cli|pytorch_lightning\.cli")
_NAMES_HYDRA = re.compile(r"(?<!_)hydra|--config-(name|dir|path)")
_READS_RUN_CONFIG = re.compile(
    rb"(?i)((wandb|wb|run|experiment|logger|tracker)\w*|\))\.config\b(?!\.update\b|\s*=[^=])"
    rb"|from wandb import[^\n]*config|WANDB_SWEEP_PARAM_PATH"
)
_MAY_READ_ARGUMENTS = re.compile(
    rb"(?i)argv|args|argum|pars|cli|typer|fire|hydra|flags|tyro|sacred|docopt|gin\b|draccus|pyrallis|cyclopts|plac\b"
    rb"|import[^\n]*\bmain\b|\.main\(|\bexec\("
)
"""Matches a word of any library that reads a command line, or a library's own `main`. It errs towards matching."""
_REMEDY = 'Add "${args}" to `command`, or "${config:FILE}" in place of the path of a config that it reads.'
_MAX_NAMES = 10
_CHECKED_TRIALS = 3


def find_parser(sweep: Sweep) -> Parser:
    """Return which library reads the program's arguments, as far as that matters for how a value is written."""
    source = _python_source(sweep)
    if _IMPORTS_JSONARGPARSE.search(source):
        return Parser.JSONARGPARSE
    is_installed_hydra_program = not source and _NAMES_HYDRA.search(" ".join(source_files.command_words(sweep)))
    return Parser.HYDRA if _IMPORTS_HYDRA.search(source) or is_installed_hydra_program else Parser.OTHER


def parameter_warnings(sweep: Sweep) -> Iterator[str]:
    """Yield a warning if the parameters may not reach the program. Raises `InputError` if a config cannot take them."""
    if written_paths := command.config_paths(sweep.command or ()):
        yield from _config_warnings(sweep, written_paths)
        return
    source = _python_source(sweep)
    if not sweep.varied_parameters or (b"wandb" in source.lower() and _READS_RUN_CONFIG.search(source)):
        return
    if not _has_parameter_macro(sweep):
        unless = "and it does not seem to read" if source else "unless it reads"
        yield (
            f"the command gives the program none of the parameters, {unless} wandb.config. Every trial would then "
            f'run its defaults. {_REMEDY} For Hydra, add "${{args_no_hyphens}}".'
        )
    elif source and not _MAY_READ_ARGUMENTS.search(source):
        yield (
            "the program seems to read neither its arguments nor wandb.config, so every trial would run its defaults. "
            'Have it take the parameters as arguments, or take the path of its config, which "${config:FILE}" gives.'
        )


def _has_parameter_macro(sweep: Sweep) -> bool:
    return any(command.macro_name(item) in command.PARAMETER_MACROS for item in sweep.command or command.DEFAULT)


def _config_warnings(sweep: Sweep, written_paths: list[str]) -> Iterator[str]:
    files: list[Path] = []
    for written in written_paths:
        if command.unset_in(written, os.environ) or not command.config_file(written).exists():
            yield f"there is no config {written} in {Path.cwd()}. Trials fail on any agent that lacks it."
            return
        files.append(command.config_file(written))
    for file, names in assign_to_files(files, sweep.parameters).items():
        for number in range(_CHECKED_TRIALS):
            params = sweep.sample(number)
            merged_text(file, {name: params[name] for name in names if name in params})
        if _has_parameter_macro(sweep):  # The script gets the other names as arguments.
            continue
        settings = read_settings(file)
        missing = [name for name in names if not has_setting(settings, name)]
        for name in missing[:_MAX_NAMES]:
            fix = _fix(name, list(settings))
            yield f"{file} has no {name}, so the parameter is added to it, where the script may not look. {fix}"
        if len(missing) > _MAX_NAMES:
            yield f"{file} also lacks {', '.join(missing[_MAX_NAMES:])}."


def _fix(name: str, known: list[str]) -> str:
    """Name the setting that has the same last part, or else one that is spelt like it."""
    last_part = name.rpartition(".")[2]
    namesakes = [other for other in known if other.rpartition(".")[2] == last_part]
    similar = get_close_matches(name, namesakes, n=1, cutoff=0) or get_close_matches(name, known, n=1)
    return f"Did you mean {similar[0]!r}?" if similar else "If that is meant, add it to the file."


def _python_source(sweep: Sweep) -> bytes:
    files = source_files.of_program(sweep).values()
    return b"\n".join(read_source(file) for file in files if file.suffix not in (".sh", ".bash"))
