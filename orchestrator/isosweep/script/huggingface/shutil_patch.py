"""Sends a program's deleting, copying and moving of folders to `folder_changes`, once it uses Hugging Face's libraries.

It patches as `shutil` is imported, since a script may take its functions by name before it imports those. The
rest of isosweep uses `shutil` too, so this module imports that only in its functions.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from isosweep.script.patches.replacing import patch


def patch_shutil(module: Any) -> None:
    """Patch `shutil`, and the functions of `os` that rename and make folders."""
    for name in ("rmtree", "copytree", "move"):
        _send_on(module, name, name)
    for name in ("rename", "replace"):
        _send_on(os, name, "rename")
    _send_on(os, "mkdir", "mkdir")


def _send_on(holder: Any, name: str, change: str) -> None:
    @patch(holder, name)
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "transformers" not in sys.modules and "accelerate" not in sys.modules:
            return original(*args, **kwargs)
        from isosweep.script.huggingface import folder_changes

        return getattr(folder_changes, change)(original, *args, **kwargs)
