"""Runs a Python script in a fork of this process, which has already imported torch, Lightning and wandb."""

import builtins
import gc
import io
import logging
import multiprocessing
import os
import re
import shutil
import sys
import types
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch

from isosweep import _compat, program_python
from isosweep.code import source_files
from isosweep.script import import_hooks
from isosweep.sweepfile.command import ENV

_IMPORTS_PRELOADED_LIBRARY = re.compile(
    rb"(?m)^\s*(import|from)\b.*\b(torch|lightning|pytorch_lightning|wandb|isobatch)\b"
)
_NEEDS_COLD_START = re.compile(
    rb"environ\[[^\]\n]*\]\s*[+|]?=(?!=)|environ\s*\|=|environ\.(setdefault|update|pop)|putenv|dotenv|sys\.path\b"
    rb"|sys\.modules|multiprocessing|spawn|set_num_interop_threads|TORCH_|DISABLE_"
    rb"|\b(import|from)\s+(tensorflow|keras|jax|comet_ml|isaacgym|isaacsim|unsloth|gevent|eventlet|mpi4py)\b"
)
"""Matches code that behaves differently if torch is imported first, such as setting CUDA_VISIBLE_DEVICES."""


def warm_start_argv(command: Sequence[str], environment: Mapping[str, str]) -> list[str] | None:
    """Return the script's `sys.argv` if the command is safe and worthwhile to start warm, and else None."""
    if command[:1] == [ENV]:
        command = command[1:]
    if len(command) < 2 or not _is_this_python(command[0], environment):
        return None
    script = Path(command[1])
    if not command[1].endswith(".py") or not script.is_file() or _shadows_loaded_module(script):
        return None
    sources = [file.read_bytes() for file in source_files.of_script(script)]
    is_worthwhile = any(_IMPORTS_PRELOADED_LIBRARY.search(source) for source in sources)
    is_safe = not any(_NEEDS_COLD_START.search(source) for source in sources)
    return list(command[1:]) if is_worthwhile and is_safe else None


def run(argv: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Do in this forked process what a new interpreter would do with the script, from its start to its exit."""
    status = 1
    try:
        _reset_interpreter(argv, environment)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        status = _execute(main, str(Path(argv[0]).absolute()))
        _compat.run_exit_handlers()
        _flush_open_files()
        vars(main).clear()
        gc.collect()
    finally:
        os._exit(status)


def _is_this_python(name: str, environment: Mapping[str, str]) -> bool:
    """Return whether that command is the interpreter of this virtual environment."""
    return program_python.is_own(shutil.which(name, path=environment["PATH"]))


def _shadows_loaded_module(script: Path) -> bool:
    """Return whether the script has a module beside it with the name of one that this process has loaded."""
    for entry in script.resolve().parent.iterdir():
        is_importable = entry.suffix == ".py" or os.access(entry / "__init__.py", os.R_OK)
        if is_importable and entry.stem in sys.modules:
            return True
    return False


def _reset_interpreter(argv: list[str], environment: Mapping[str, str]) -> None:
    """Undo what the fork server and the trial's process have set, as far as a script could notice it."""
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().name = "MainProcess"
    for logger in map(logging.getLogger, ("isobatch", "isosweep")):
        logger.handlers = []
        logger.propagate = True
        logger.level = logging.NOTSET
    _compat.restore_showwarning()
    with suppress(ValueError):
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    numpy.random.seed()  # Otherwise every trial that sets no seed would draw the same numbers.
    torch.default_generator.seed()
    # The fork server's exit handlers would delete what later trials need, such as W&B's folder for media.
    _compat.reset_exit_handlers()
    import_hooks.install()


def _execute(main: Any, file: str) -> int:
    """Run the file as the module `main`, and return the exit status that Python would give."""
    main.__file__ = file
    main.__builtins__ = builtins
    main.__loader__ = SourceFileLoader("__main__", file)
    try:
        code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        exec(code, vars(main))
    except SystemExit as system_exit:
        if system_exit.code is None or isinstance(system_exit.code, int):
            return (system_exit.code or 0) % 256
        print(system_exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        without_our_frame = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, without_our_frame)
        return 1
    return 0


def _flush_open_files() -> None:
    """Flush the files that the script has left open. The fork server's objects are frozen, so `gc` omits them."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.IOBase):
            with suppress(Exception):
                candidate.flush()
