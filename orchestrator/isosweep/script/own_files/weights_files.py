"""Tells a file of weights from a cache of data, by its name or by what it holds.

A cache must stay in step with the files beside it, so it is never moved to a trial's subfolder or hidden.
"""

from __future__ import annotations

import enum
import itertools
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

from isosweep.script.own_files import real_files

CHECKPOINT_SUFFIX = ".ckpt"
_DRAFT_SUFFIXES = (".tmp", ".temp", ".part", ".partial")
"""The suffixes under which a script saves a file before it renames it."""
_SUFFIXES = (CHECKPOINT_SUFFIX, ".pt", ".pth", ".tar", ".bin", *_DRAFT_SUFFIXES)
_WEIGHTS_NAME = re.compile(r".*\.ckpt|.*(best|last|latest|final|model|weights|checkpoint|ckpt|epoch).*\.pth?(\.tar)?")
_MAX_DEPTH = 2
_MAX_ITEMS = 50
"""How many items of each container are searched for a model. A cache may have millions."""
_PICKLED_KEY = re.compile(rb"\x00(_metadata|param_groups)[qr]|\.weight[qr]")
"""Matches a key of a pickled state dict, between the end of its length and the opcode that follows it."""
_MAX_PICKLE_BYTES = 2**16
"""How much of a saved file's pickle is searched for the keys of a state dict."""


class Content(enum.Enum):
    """Says what a script is saving."""

    OTHER = enum.auto()
    PREPARED_MODEL = enum.auto()
    """A model from before any optimizer was made, such as a scaler or converted weights, which trials may share."""
    TRAINED_MODEL = enum.auto()


def may_be_weights(path: Any) -> bool:
    """Return whether it is the path of a local file of torch's. A hidden one, such as a finder's, is left alone."""
    if not isinstance(path, (str, os.PathLike)):
        return False
    text = os.fspath(path)
    if not isinstance(text, str) or not text.endswith(_SUFFIXES) or "://" in text:
        return False
    return not os.path.basename(text).startswith(".") and not real_files.is_folder(text)


def is_named_as_weights(file: str) -> bool:
    """Return whether the name alone shows that a file which `may_be_weights` is weights."""
    return _WEIGHTS_NAME.fullmatch(os.path.basename(file).lower()) is not None


def is_checkpoint(path: Any) -> bool:
    """Return whether the path is named as Lightning names its checkpoints."""
    return may_be_weights(path) and os.fspath(path).endswith(CHECKPOINT_SUFFIX)


def holds_weights(saved: Any) -> bool:
    """Return whether it is, or contains, a module with parameters or the state dict of a module or an optimizer."""
    return any(map(_is_model, _parts_of(saved, _MAX_DEPTH)))


def optimizer_states_in(loaded: Any) -> list[dict[str, Any]]:
    """Return the state dicts of the optimizers in what `torch.load` has given."""
    return [part for part in _parts_of(loaded, _MAX_DEPTH) if isinstance(part, dict) and "param_groups" in part]


def file_holds_weights(file: str) -> bool:
    """Return whether torch has saved a state dict in the file. Nothing is unpickled."""
    try:
        with open(os.fsencode(file), "rb") as opened, zipfile.ZipFile(opened) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            pickled = archive.open(names[0]).read(_MAX_PICKLE_BYTES) if names else b""
    except (OSError, zipfile.BadZipFile):
        return False
    return _PICKLED_KEY.search(pickled) is not None


def _parts_of(whole: Any, depth: int) -> Iterator[Any]:
    """Yield the object, and the first items of the containers in it, down to that depth."""
    yield whole
    items = whole.values() if isinstance(whole, dict) else whole
    if depth > 0 and isinstance(whole, (dict, list, tuple)):
        for item in itertools.islice(items, _MAX_ITEMS):
            yield from _parts_of(item, depth - 1)


def _is_model(part: Any) -> bool:
    """Return whether it is a module or a state dict, which is known by the mark `_metadata` or by its keys."""
    if isinstance(part, sys.modules["torch"].nn.Module):
        return next(part.parameters(), None) is not None  # A transform in a cache of data is a module too.
    if not isinstance(part, dict):
        return False
    keys = [key for key in itertools.islice(part, _MAX_ITEMS) if isinstance(key, str)]
    has_mark = "_metadata" in getattr(part, "__dict__", ())
    return has_mark or any(key == "param_groups" or key.endswith(".weight") for key in keys)
