"""Lets a step that takes items from an iterator, such as a second loader's, be run again on the same items."""

from collections.abc import Iterator
from typing import Any


class Replay:
    """Stands in for the iterator at `holder[key]` while a batch runs, and remembers what it has given.

    Attributes:
        position: How many items have been taken. Lowering it has them given again.
    """

    def __init__(self, holder: Any, key: Any) -> None:
        self.position = 0
        self._holder = holder
        self._key = key
        self._iterator: Iterator[Any] = holder[key]
        self._items: list[Any] = []
        holder[key] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.position == len(self._items):
            self._items.append(next(self._iterator))
        self.position += 1
        return self._items[self.position - 1]

    def finish_batch(self) -> None:
        """Forget the items that have been used, and put the iterator back unless some are still to be given."""
        del self._items[: self.position]
        self.position = 0
        keys = self._holder if isinstance(self._holder, dict) else range(len(self._holder))
        if not self._items and self._key in keys and self._holder[self._key] is self:
            self._holder[self._key] = self._iterator


def needs_replay(value: Any) -> bool:
    """Return whether the value is an iterator, and neither a file nor a `Replay`."""
    return isinstance(value, Iterator) and not isinstance(value, Replay) and not hasattr(value, "write")
