"""Finds the variables that a module's code uses outside the module, such as a global list of auxiliary losses."""

import dis
import inspect
import sys
from collections.abc import Iterable
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from isobatch.libraries import is_installed
from isobatch.step.outside_numbers import OutsideNumbers, Place, names_in

_UNSET = object()


class OutsideVariables(OutsideNumbers):
    """Lists the global, enclosed and class variables of the user's own code, whatever data they hold.

    It searches the layers' methods, and any other `functions`.

    Attributes:
        variables: The variables by name, in the form that a `Snapshot` takes as its `others`.
    """

    def __init__(self, layers: Iterable[object], functions: Iterable[object] = ()) -> None:
        self.variables: dict[str, Place] = {}
        super().__init__(layers)
        for function in functions:
            self._search_function(function, depth=0)

    def _globals_of(self, function: FunctionType) -> list[Place]:
        """Return the global variables that the function reads or sets. Those that it sets need not exist yet.

        That includes those which it reaches through a module or a class, as in `config.scale`.
        """
        namespace = function.__globals__
        names = {name for name, is_set in _global_uses(function.__code__) if is_set or name in namespace}
        places = []
        for name in sorted(names):
            places.append(Place(name, partial(namespace.get, name, _UNSET), partial(_set_global, namespace, name)))
            if _is_users_namespace(holder := namespace.get(name)):
                for attribute in sorted(vars(holder).keys() & set(names_in(function.__code__))):
                    read, write = partial(vars(holder).get, attribute), partial(setattr, holder, attribute)
                    places.append(Place(f"{name}.{attribute}", read, write))
        return places

    def _add(self, place: Place, depth: int) -> None:
        value = place.read()
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if not is_code:
            name = f"variable {place.name}"
            while name in self.variables:
                name += "'"
            self.variables[name] = place
        super()._add(place, depth)


def _is_users_namespace(value: Any) -> bool:
    """Return whether the value is a module or a class from neither an installed package nor the standard library."""
    module = sys.modules.get(value.__module__) if inspect.isclass(value) else value
    if not inspect.ismodule(module) or module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (file is not None and not is_installed(file))


@lru_cache(maxsize=1024)  # A hook's code is searched at every call.
def _global_uses(code: CodeType) -> frozenset[tuple[str, bool]]:
    """Return each global name in the code, and whether it is set there."""
    uses = {
        (instruction.argval, instruction.opname == "STORE_GLOBAL")
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
    }
    return frozenset(uses.union(*(_global_uses(each) for each in code.co_consts if isinstance(each, CodeType))))


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNSET:
        namespace.pop(name, None)
    else:
        namespace[name] = value
