"""Running a Python script in a fork of this process, which has imported torch, Lightning and wandb already."""

import atexit
import builtins
import gc
import io
import logging
import multiprocessing.util
import os
import re
import shutil
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch

from isosweep import source_code
from isosweep.script import import_hooks
from isosweep.sweepfile.command import ENV

_GAINS = re.compile(rb"(?m)^\s*(import|from)\b.*\b(torch|lightning|pytorch_lightning|wandb|isobatch)\b")
_HAZARDS = re.compile(
    rb"environ\[[^\]\n]*\]\s*[+|]?=(?!=)|environ\s*\|=|environ\.(setdefault|update|pop)|putenv|dotenv|sys\.path\b"
    rb"|sys\.modules|multiprocessing|spawn|set_num_interop_threads|TORCH_|DISABLE_"
    rb"|\b(import|from)\s+(tensorflow|keras|jax|comet_ml|isaacgym|isaacsim|unsloth|gevent|eventlet|mpi4py)\b"
)
"""Signs that it matters what has been imported by the time that the script runs."""


def script_of(words: Sequence[str], environment: Mapping[str, str]) -> list[str] | None:
    """Its `sys.argv`, if the command is this environment's Python and a script that is safe to start warm."""
    words = words[1:] if words[:1] == [ENV] else words
    python = shutil.which(words[0], path=environment["PATH"]) if len(words) > 1 else None
    own = Path(sys.executable)
    if python is None or Path(python).absolute().parent != own.parent or not own.samefile(python):
        return None
    if not words[1].endswith(".py") or not (script := Path(words[1])).is_file():
        return None
    beside = (entry.stem for entry in script.resolve().parent.iterdir() if _is_importable(entry))
    if any(name in sys.modules for name in beside):  # started afresh, it would get its own module of that name
        return None
    texts = [file.read_bytes() for file in source_code.of_script(script)]
    return list(words[1:]) if any(map(_GAINS.search, texts)) and not any(map(_HAZARDS.search, texts)) else None


def _is_importable(entry: Path) -> bool:
    return entry.suffix == ".py" or os.access(entry / "__init__.py", os.R_OK)


def run(argv: list[str], environment: Mapping[str, str]) -> NoReturn:
    """In the forked process: do what a new interpreter would, from its start to its exit."""
    status = 1
    try:
        _become_fresh(argv, environment)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        status = _execute(main, str(Path(argv[0]).absolute()))
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for each in gc.get_objects():  # what the fork server made is frozen, and not among them
            if issubclass(type(each), io.IOBase):
                with suppress(Exception):
                    each.flush()
        vars(main).clear()
        gc.collect()
    finally:
        os._exit(status)


def _become_fresh(argv: list[str], environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.orig_argv = argv, [sys.executable, *argv]
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().name = "MainProcess"
    for logger in map(logging.getLogger, ("isobatch", "isosweep")):
        logger.handlers, logger.propagate, logger.level = [], True, logging.NOTSET
    warnings.showwarning = warnings._showwarning_orig  # type: ignore[attr-defined]
    with suppress(ValueError):
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    numpy.random.seed()  # or every trial that sets no seed would draw the same numbers
    torch.default_generator.seed()
    _forget_exit_handlers()
    import_hooks.install()


def _forget_exit_handlers() -> None:
    """Those of the fork server would delete what later trials need, such as W&B's folder for media."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(vars(multiprocessing.util)["_exit_function"])


def _execute(main: Any, file: str) -> int:
    main.__file__, main.__builtins__, main.__loader__ = file, builtins, SourceFileLoader("__main__", file)
    try:
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) % 256
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0
