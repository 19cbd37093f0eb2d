"""Writes and reads a checkpoint file that holds nothing which runs code when it is loaded."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isobatch.errors import UsageError
from isobatch.files import atomic_write

SECTION = "isobatch"
"""The key under which a checkpoint holds its version, and what isobatch adds to the framework's state."""

_TYPE_TAG = "isobatch.type"
"""The key that marks a dict as the stored form of an array, a deque or a path."""
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def write(checkpoint: dict[str, Any], path: Path, version: int, rebuilt: Container[str]) -> None:
    """Write the checkpoint whole or not at all.

    Raises `OSError` if the disk refuses it, and `UsageError` if it holds an object of the user's own class. Such an
    entry is left out instead if it is in one of the sections that are `rebuilt`, which a resumed run makes again.
    """
    versioned = checkpoint | {SECTION: {**checkpoint[SECTION], "version": version}}
    encoded = _encode(versioned, (), rebuilt)
    try:
        with atomic_write(path) as file:
            torch.save(encoded, file)
    except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read(path: Path, version: int) -> dict[str, Any]:
    """Return the checkpoint, with its tensors on the host. Raises `UsageError` if it is of a later version."""
    checkpoint: dict[str, Any] = _decode(torch.load(path, map_location="cpu", weights_only=True))
    if checkpoint[SECTION]["version"] > version:
        raise UsageError("The checkpoint was written by a newer isosweep. Upgrade this one.")
    return checkpoint


class _UnstorableError(UsageError):
    """A value could be stored only by pickling it."""


def _encode(value: Any, keys: tuple[Any, ...], rebuilt: Container[str]) -> Any:
    """Return the value in types that `weights_only=True` loads. `keys` lead from the checkpoint's root to it."""
    if type(value) in _PLAIN_TYPES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return _encode_dict(value, keys, rebuilt)
    if type(value) in (list, tuple, set):
        return type(value)(_encode(item, keys, rebuilt) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TYPE_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, deque):
        return {_TYPE_TAG: "deque", "value": _encode(list(value), keys, rebuilt), "maxlen": value.maxlen}
    if isinstance(value, Path):
        return {_TYPE_TAG: "path", "value": str(value)}
    location = ".".join(map(str, keys))
    raise _UnstorableError(
        f"A checkpoint holds only tensors and plain values, but {location} is a "
        f"{type(value).__name__}. Store its numbers instead."
    )


def _encode_dict(entries: dict[Any, Any], keys: tuple[Any, ...], rebuilt: Container[str]) -> dict[Any, Any]:
    # A state dict is an OrderedDict with an attribute, which copying keeps.
    encoded = copy.copy(entries) if type(entries) in (OrderedDict, Counter) else {}
    encoded.clear()
    for key, value in entries.items():
        value_keys = (*keys, key)
        try:
            encoded[_encode(key, keys, rebuilt)] = _encode(value, value_keys, rebuilt)
        except _UnstorableError:
            if value_keys[0] not in rebuilt:
                raise
    return encoded


def _decode(value: Any) -> Any:
    """Return the value that `_encode` was given, from its stored form. Dicts are changed in place."""
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if not isinstance(value, dict):
        return value
    match value.get(_TYPE_TAG):
        case "array":
            return value["value"].numpy()
        case "deque":
            return deque(_decode(value["value"]), value["maxlen"])
        case "path":
            return Path(value["value"])
    for key in value:
        value[key] = _decode(value[key])
    return value
