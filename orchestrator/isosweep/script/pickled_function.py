"""Loads and runs, inside a trial, the function that `isosweep.launch` was given."""

from __future__ import annotations

import inspect
import json
import pickle
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from isosweep.script.reporting import report

_OUR_PACKAGES = ("isobatch", "isosweep")


def load(module_file: str) -> Any:
    """Return the function that is pickled beside that file. It is the sweep's code, as a script would be."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # It may import the project's modules as it runs.
    with Path(module_file).with_suffix(".pkl").open("rb") as file:
        return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    """Loads a stored function whose pickle names modules of ours that have moved since it was shipped."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package in _OUR_PACKAGES and name in import_module(package).__all__:
            module = package
        if (package, name) == ("cloudpickle", "subimport"):
            return _import_if_present
        return super().find_class(module, name)


def _import_if_present(module: str) -> Any:
    """Import a module that a pickle names, or return None if it was one of ours and is gone.

    cloudpickle lists a package's submodule if the function has a word of that name anywhere, as in `trainer.stats`.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in _OUR_PACKAGES and "." in module:
            return None
        raise


def run(function: Callable[..., Any]) -> None:
    """Call a training function, with the trial's config if it wants one, and report the numbers that it returns."""
    config = json.loads(Path(sys.argv.pop()).read_bytes())
    first = next(iter(inspect.signature(function).parameters.values()), None)
    is_positional = first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    wants_config = first is not None and is_positional and (first.default is first.empty or first.name == "config")
    result = function(config) if wants_config else function()
    if isinstance(result, tuple) and result and hasattr(result[0], "training_step"):
        raise TypeError(
            "The function returned a module and its data, as a recipe does. Give the sweep a budget, as in "
            "'training': {'budget': {'epochs': 10}}."
        )
    if isinstance(result, Mapping) or hasattr(result, "__float__"):
        report(result)
