"""Finds the numbers that a module's code can reach outside the module, such as a counter in a global variable."""

import inspect
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import getitem, setitem
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from isobatch import rng
from isobatch.batches.objects import is_plain_object
from isobatch.libraries import is_installed

_MAX_ITEMS = 50
_MAX_CALL_DEPTH = 2


class Place(NamedTuple):
    """Holds the name of a variable or an item, and the functions that read and set it."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


class OutsideNumbers:
    """Lists the global, enclosed and class variables of the user's own code that hold numbers, or hold some in turn.

    Attributes:
        affect_step: Whether a step's result has been seen to depend on the numbers. Only then are they set back, since
            most only count what the program does, and should go on counting every pass.
        holders: The containers, plain objects, generators and files in those variables, by name. Each is listed once.
        class_holders: The holders that are class variables.
    """

    def __init__(self, layers: Iterable[object]) -> None:
        self.affect_step = False
        self.holders: dict[str, Any] = {}
        self.class_holders: dict[str, Any] = {}
        self._places: list[Place] = []
        self._seen: set[int] = set()
        for layer in layers:
            for value in vars(layer).values():
                self._search_function(value, depth=0)
            for owner in type(layer).__mro__:
                self._search_class(owner)

    def read(self) -> list[tuple[Place, Any]]:
        """Return each place that still exists, with its value."""
        values = []
        for place in self._places:
            with suppress(LookupError, AttributeError, ValueError):
                values.append((place, place.read()))
        return values

    def _search_class(self, owner: type) -> None:
        functions = [value for value in vars(owner).values() if _is_users(value)]
        if functions and id(owner) not in self._seen:
            self._seen.add(id(owner))
            for name in vars(owner):
                read, write = partial(getattr, owner, name), partial(setattr, owner, name)
                if not name.startswith("__"):
                    self._add(Place(f"{owner.__name__}.{name}", read, write), depth=0)
                    if _may_hold_state(read()):
                        self.class_holders[f"{owner.__name__}.{name}"] = read()

    def _search_function(self, value: Any, depth: int) -> None:
        if not _is_users(value) or id(value) in self._seen or depth > _MAX_CALL_DEPTH:
            return
        self._seen.add(id(value))
        function = inspect.unwrap(value)
        for place in self._globals_of(function):
            self._add(place, depth + 1)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read, write = partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
            with suppress(ValueError):  # The variable has no value yet.
                self._add(Place(name, read, write), depth + 1)

    def _globals_of(self, function: FunctionType) -> list[Place]:
        names = set(names_in(function.__code__)) & function.__globals__.keys()
        return [_item(name, function.__globals__, name) for name in sorted(names)]

    def _add(self, place: Place, depth: int) -> None:
        value = place.read()
        if isinstance(value, int | float):
            self._places.append(place)
            return
        self._search_function(value, depth)
        if _may_hold_state(value) and not any(value is known for known in self.holders.values()):
            name = place.name
            while name in self.holders:
                name += "'"
            self.holders[name] = value
        holder = vars(value) if is_plain_object(value) else value
        if isinstance(holder, dict | list) and len(holder) <= _MAX_ITEMS and id(holder) not in self._seen:
            self._seen.add(id(holder))
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            keys = [key for key, item in items if isinstance(item, int | float)]
            self._places += [_item(f"{place.name}[{key!r}]", holder, key) for key in keys]


def _item(name: str, holder: Any, key: Any) -> Place:
    return Place(name, partial(getitem, holder, key), partial(setitem, holder, key))


def _may_hold_state(value: Any) -> bool:
    return isinstance(value, list | dict | set | deque | io.IOBase) or rng.is_generator(value) or is_plain_object(value)


def _is_users(value: Any) -> bool:
    """Return whether the value is a function from outside the installed packages."""
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename)


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the global variables and the attributes that the code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
