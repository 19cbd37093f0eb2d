"""Tells a file of weights from a cache of data, by its name or by what `torch.save` is given.

A cache must stay in step with the files beside it, so it is never moved to a trial's subfolder or hidden.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from typing import Any

CHECKPOINT_SUFFIX = ".ckpt"
_DRAFT_SUFFIXES = (".tmp", ".temp", ".part", ".partial")
"""A script saves under such a name, and then renames the file."""
_SUFFIXES = (CHECKPOINT_SUFFIX, ".pt", ".pth", ".tar", *_DRAFT_SUFFIXES)
_WEIGHTS_NAME = re.compile(r".*\.ckpt|.*(best|last|latest|final|model|weights|checkpoint|ckpt|epoch).*\.pth?(\.tar)?")
_MAX_DEPTH = 2
_MAX_ITEMS = 50
"""How many items of each container are searched for a model. A cache may have millions."""


def may_be_weights(path: Any) -> bool:
    """Return whether it is the path of a local file of torch's. A hidden one, such as a finder's, is left alone."""
    if not isinstance(path, (str, os.PathLike)):
        return False
    text = os.fspath(path)
    if not isinstance(text, str) or not text.endswith(_SUFFIXES) or "://" in text:
        return False
    return not os.path.basename(text).startswith(".") and not os.path.isdir(text)  # noqa: PTH112, PTH119


def is_named_as_weights(path: Any) -> bool:
    """Return whether the path's name alone shows that it is a file of weights."""
    return may_be_weights(path) and _WEIGHTS_NAME.fullmatch(os.path.basename(path).lower()) is not None  # noqa: PTH119


def is_checkpoint(path: Any) -> bool:
    """Return whether the path is named as Lightning names its checkpoints."""
    return may_be_weights(path) and os.fspath(path).endswith(CHECKPOINT_SUFFIX)


def holds_weights(saved: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether it is a module, or the state dict of a module or an optimizer, or a container with one."""
    if isinstance(saved, sys.modules["torch"].nn.Module):
        return True
    if isinstance(saved, dict):
        if _is_state_dict(saved):
            return True
        items: Any = saved.values()
    elif isinstance(saved, (list, tuple)):
        items = saved
    else:
        return False
    return depth > 0 and any(holds_weights(item, depth - 1) for item in itertools.islice(items, _MAX_ITEMS))


def _is_state_dict(saved: dict[Any, Any]) -> bool:
    """torch marks a module's state dict with `_metadata`. A copy that a script has made is known by its keys."""
    keys = [key for key in itertools.islice(saved, _MAX_ITEMS) if isinstance(key, str)]
    has_mark = "_metadata" in getattr(saved, "__dict__", ())
    return has_mark or any(key == "param_groups" or key.endswith(".weight") for key in keys)
