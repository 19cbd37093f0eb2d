"""Finds the variables that a module's code uses outside the module, such as a global list of auxiliary losses."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from isobatch.step.outside_numbers import OutsideNumbers, Place

_UNSET = object()


class OutsideVariables(OutsideNumbers):
    """Lists the global, enclosed and class variables of the user's own code, whatever data they hold.

    Attributes:
        variables: The variables by name, in the form that a `Snapshot` takes as its `others`.
    """

    def __init__(self, layers: Iterable[object]) -> None:
        self.variables: dict[str, Place] = {}
        super().__init__(layers)

    def _globals_of(self, function: FunctionType) -> list[Place]:
        """Return the global variables that the function reads or sets. Those that it sets need not exist yet."""
        namespace = function.__globals__
        names = {name for name, is_set in _global_uses(function.__code__) if is_set or name in namespace}
        return [
            Place(name, partial(namespace.get, name, _UNSET), partial(_set_global, namespace, name))
            for name in sorted(names)
        ]

    def _add(self, place: Place, depth: int) -> None:
        value = place.read()
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if not is_code:
            name = f"variable {place.name}"
            while name in self.variables:
                name += "'"
            self.variables[name] = place
        super()._add(place, depth)


def _global_uses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Yield each global name in the code, and whether it is set there."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval, instruction.opname == "STORE_GLOBAL"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_uses(constant)


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNSET:
        namespace.pop(name, None)
    else:
        namespace[name] = value
