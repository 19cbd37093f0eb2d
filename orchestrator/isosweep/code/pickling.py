"""Pickles the function that `isosweep.launch` is given, and writes the module through which a trial runs it."""

import dis
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from isosweep.code import source_files
from isosweep.code.function_secrets import PickleContents, refuse_secrets
from isosweep.code.python_environment import inspect_python
from isosweep.code.secret_values import SecretValues
from isosweep.errors import InputError
from isosweep.protocol.records import MAX_CODE_BYTES
from isosweep.sweepfile.command import FUNCTION_MODULE

_OUR_PACKAGES = ("isosweep", "isobatch")


@dataclass(frozen=True)
class PickledFunction:
    """Holds the files that stand for a function in an archive."""

    files: dict[str, bytes]
    modules: list[str]
    """The modules that unpickling imports."""
    inner_imports: list[str]
    """The modules that the pickled functions import as they run."""


def sweep_keys(function: Callable[..., Any], has_budget: bool) -> dict[str, Any]:
    """Return the keys of a sweep file that run the function. It is a recipe if it takes a config and has a budget."""
    if not callable(function):
        raise InputError(f"function must be the function itself, and this is a {type(function).__name__}.")
    signature = inspect.signature(function)
    if has_budget and _can_call(signature, {}):
        return {"recipe": f"{FUNCTION_MODULE}:function"}
    if not _can_call(signature) and not _can_call(signature, {}):
        raise InputError(f"function must take a trial's config or nothing, and this one takes {signature}.")
    return {
        "program": f"${{envvar:SWEEP_CODE_DIR}}/{FUNCTION_MODULE}.py",
        "command": ["${env}", "${interpreter}", "${program}", "${args_json_file}"],
    }


def pickle_function(function: Callable[..., Any], is_project_shipped: bool, secrets: SecretValues) -> PickledFunction:
    """Pickle the function with all that it refers to in the user's own modules, unless those are shipped as files.

    Raises `InputError` if that cannot be pickled, is too large or holds a secret.
    """
    by_value = _own_modules(is_project_shipped)
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler = _Pickler()
        pickled = pickler.pickle(function)
        _require_small(pickled.content)
        refuse_secrets(pickled, secrets, lambda variable: _Pickler().pickle(variable))
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    modules = sorted(pickler.modules - {"__main__", *(module.__name__ for module in by_value)})
    files = {f"{FUNCTION_MODULE}.pkl": pickled.content, f"{FUNCTION_MODULE}.py": _module_source(modules).encode()}
    return PickledFunction(files, modules, sorted(pickler.inner_imports))


def _require_small(content: bytes) -> None:
    if len(content) > MAX_CODE_BYTES:
        raise InputError(
            f"The function refers to more than {MAX_CODE_BYTES // 2**20} MiB of variables. Load large data and models "
            "inside it."
        )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value as cloudpickle does, and notes the modules, the functions and the texts that it meets.

    `os.environ` is pickled by its name, so that it becomes the agent's environment.
    """

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._contents = PickleContents()
        self.modules: set[str] = set()
        self.inner_imports: set[str] = set()

    def pickle(self, value: Any) -> PickleContents:
        """Return the value's pickle. Raises `InputError` if it has none."""
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(
                "The function cannot be sent to the agents, since something that it uses cannot be pickled: "
                f"{error}. Create open files, connections and W&B runs inside the function."
            ) from None
        self._contents.content = self._stream.getvalue()
        return self._contents

    def persistent_id(self, value: Any) -> None:
        """Note the value's texts. Unlike `reducer_override`, this is called for strings and dicts too."""
        self._contents.note(value)

    def reducer_override(self, value: Any) -> Any:
        for attribute in ("environ", "environb"):
            if value is getattr(os, attribute):
                return getattr, (os, attribute)
        if isinstance(value, CodeType):  # Only a function that is pickled by value has its code pickled.
            self.inner_imports.update(_imports_in(value))
        name = value.__name__ if isinstance(value, ModuleType) else None
        if inspect.isclass(value) or inspect.isfunction(value):
            name = value.__module__
        if name in sys.modules and getattr(sys.modules.get(_top_level(name)), "__spec__", None):
            self.modules.add(name)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            self._contents.note_function(value)
        return reduced


def _can_call(signature: inspect.Signature, *arguments: Any) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def _own_modules(is_project_shipped: bool) -> list[ModuleType]:
    """Return the imported modules that an agent will not have.

    They are those of the working folder, unless that is shipped, and any that only this process's `sys.path` leads to.
    """
    inside: list[ModuleType] = []
    outside: list[ModuleType] = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or module.__name__ != name or name == "__main__":
            continue
        if _top_level(name) in _OUR_PACKAGES or source_files.is_library(Path(file)):
            continue
        (inside if source_files.is_in_working_folder(Path(file)) else outside).append(module)
    names = {_top_level(module.__name__) for module in outside}
    environment = inspect_python(sys.executable, names)
    not_installed = environment.missing if environment else names
    own = [module for module in outside if _top_level(module.__name__) in not_installed]
    return own if is_project_shipped else [*own, *inside]


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _imports_in(code: CodeType) -> Iterator[str]:
    """Yield the modules that the code, or a function inside it, imports as it runs."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports_in(constant)


def _module_source(modules: list[str]) -> str:
    """Return the module's text. It names the function's libraries, so that it can get a warm start."""
    libraries = sorted({_top_level(name) for name in modules} & {"lightning", "torch", "wandb"})
    lines = [
        *(f"import {name}" for name in libraries),
        "from isosweep.script import pickled_function",
        "function = pickled_function.load(__file__)",
        'if __name__ == "__main__":',
        "    pickled_function.run(function)",
    ]
    return "\n".join(lines) + "\n"
