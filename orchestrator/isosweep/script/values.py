"""The part of what a program logs that JSON can hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_DEEPEST, _LONGEST = 16, 10_000
_NOT_PLAIN = object()


def plain(values: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """A tensor or array of one number becomes that number. Images, tables and other objects are left out."""
    found = ((str(name), _value(value, depth)) for name, value in values.items())
    return {name: value for name, value in found if value is not _NOT_PLAIN}


def numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """From what `plain` gave, with nested names dotted as W&B shows them."""
    for name, value in values.items():
        if name.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}.")
        elif isinstance(value, (int, float)):
            with suppress(OverflowError):
                yield prefix + name, float(value)


def wrong_type(values: Mapping[Any, Any], name: str) -> str | None:
    """Describe what is logged under that name, which may be dotted, if it is not one number."""
    for key, value in values.items():
        if str(key) == name and not isinstance(_value(value, 0), (int, float)):
            shape = getattr(value, "shape", None)
            return type(value).__name__ + (f" of shape {tuple(shape)}" if isinstance(shape, tuple) else "")
        if isinstance(value, Mapping) and name.startswith(f"{key}."):
            return wrong_type(value, name[len(str(key)) + 1 :])
    return None


def leaves_row_open(step: int | None, commit: bool | None) -> bool:
    """W&B holds such a row back. Written after the trial's value, it would replace that in the summary."""
    return step is not None if commit is None else not commit


def _value(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        return value if len(value) <= _LONGEST else _NOT_PLAIN
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return _NOT_PLAIN if "_type" in value else plain(value, depth + 1)  # the first is W&B's record of a file
    if isinstance(value, (list, tuple)) and depth < _DEEPEST and len(value) <= _LONGEST:
        items = [_value(item, depth + 1) for item in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    with suppress(Exception):  # each array library has errors of its own
        number = value.item() if hasattr(value, "item") else value.numpy().item()
        if isinstance(number, (bool, int, float)):
            return number
    return _NOT_PLAIN
