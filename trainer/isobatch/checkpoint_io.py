"""The checkpoint file: Lightning's, written whole or not at all, and holding nothing that runs code when loaded."""

import copy
import os
from collections import Counter, OrderedDict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isobatch.errors import UsageError

VERSION = 1
OURS = "isobatch"

_TAG = "isobatch.type"
_LEAVES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_REBUILT = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "lr_schedulers")
"""Sections that the recipe makes again, so that an entry which cannot be stored, such as a function, is left out."""


class _Unstorable(UsageError):
    pass


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Raises `OSError` if the disk refuses it, and `UsageError` if it holds an object of the user's own class."""
    stored = _stored(checkpoint | {OURS: {**checkpoint[OURS], "version": VERSION}}, ())
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            torch.save(stored, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    checkpoint: dict[str, Any] = _restored(torch.load(path, map_location="cpu", weights_only=True))
    if checkpoint[OURS]["version"] > VERSION:
        raise UsageError("The checkpoint was written by a newer isosweep. Upgrade this one.")
    return checkpoint


def _stored(value: Any, where: tuple[Any, ...]) -> Any:
    if type(value) in _LEAVES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return _stored_entries(value, where)
    if type(value) in (list, tuple, set):
        return type(value)(_stored(item, where) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, deque):
        return {_TAG: "deque", "value": _stored(list(value), where), "maxlen": value.maxlen}
    if isinstance(value, Path):
        return {_TAG: "path", "value": str(value)}
    raise _Unstorable(
        f"A checkpoint holds only tensors and plain values, but {'.'.join(map(str, where))} is a "
        f"{type(value).__name__}. Store its numbers instead."
    )


def _stored_entries(entries: dict[Any, Any], where: tuple[Any, ...]) -> dict[Any, Any]:
    # A state dict is an OrderedDict with an attribute, which copying keeps.
    kept = copy.copy(entries) if type(entries) in (OrderedDict, Counter) else {}
    kept.clear()
    for key, value in entries.items():
        try:
            kept[_stored(key, where)] = _stored(value, (*where, key))
        except _Unstorable:
            if (*where, key)[0] not in _REBUILT:
                raise
    return kept


def _restored(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_restored, value))
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "array":
            return value["value"].numpy()
        case "deque":
            return deque(_restored(value["value"]), value["maxlen"])
        case "path":
            return Path(value["value"])
    for key in value:
        value[key] = _restored(value[key])
    return value
