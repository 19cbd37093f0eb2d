"""Writes and reads a checkpoint file in Lightning's format that holds nothing which runs code when it is loaded."""

import copy
from collections import Counter, OrderedDict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isobatch.errors import UsageError
from isobatch.files import atomic_write

VERSION = 2
SECTION = "isobatch"
"""The key under which a checkpoint holds what `ExactResume` adds to Lightning's."""

_TYPE_TAG = "isobatch.type"
"""The key that marks a dict as the stored form of an array, a deque or a path."""
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_REBUILT_SECTIONS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "lr_schedulers")
"""The sections that a resumed run makes again. An entry in them that cannot be stored, as a function, is left out."""


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Write the checkpoint whole or not at all.

    Raises `OSError` if the disk refuses it, and `UsageError` if it holds an object of the user's own class.
    """
    versioned = checkpoint | {SECTION: {**checkpoint[SECTION], "version": VERSION}}
    encoded = _encode(versioned, ())
    try:
        with atomic_write(path) as file:
            torch.save(encoded, file)
    except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read(path: Path) -> dict[str, Any]:
    """Return the checkpoint, with its tensors on the host. Raises `UsageError` if a newer version wrote it."""
    checkpoint: dict[str, Any] = _decode(torch.load(path, map_location="cpu", weights_only=True))
    if checkpoint[SECTION]["version"] > VERSION:
        raise UsageError("The checkpoint was written by a newer isosweep. Upgrade this one.")
    return checkpoint


class _UnstorableError(UsageError):
    """A value could be stored only by pickling it."""


def _encode(value: Any, keys: tuple[Any, ...]) -> Any:
    """Return the value in types that `weights_only=True` loads. `keys` lead from the checkpoint's root to it."""
    if type(value) in _PLAIN_TYPES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return _encode_dict(value, keys)
    if type(value) in (list, tuple, set):
        return type(value)(_encode(item, keys) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TYPE_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, deque):
        return {_TYPE_TAG: "deque", "value": _encode(list(value), keys), "maxlen": value.maxlen}
    if isinstance(value, Path):
        return {_TYPE_TAG: "path", "value": str(value)}
    location = ".".join(map(str, keys))
    raise _UnstorableError(
        f"A checkpoint holds only tensors and plain values, but {location} is a "
        f"{type(value).__name__}. Store its numbers instead."
    )


def _encode_dict(entries: dict[Any, Any], keys: tuple[Any, ...]) -> dict[Any, Any]:
    # A state dict is an OrderedDict with an attribute, which copying keeps.
    encoded = copy.copy(entries) if type(entries) in (OrderedDict, Counter) else {}
    encoded.clear()
    for key, value in entries.items():
        value_keys = (*keys, key)
        try:
            encoded[_encode(key, keys)] = _encode(value, value_keys)
        except _UnstorableError:
            if value_keys[0] not in _REBUILT_SECTIONS:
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
