"""Decides when every module call of a program is cut to fit, under `training.replace_trainer`.

That begins with the program's first parameter, so importing torch costs nothing. A Lightning program's calls outside
its trainer are left as they are, unless it makes an optimizer for a loop of its own.

This module is loaded while torch is still being imported, so it imports isobatch only in its functions.
"""

from __future__ import annotations

import sys
from typing import Any

from isosweep import _compat
from isosweep.script import frameworks
from isosweep.script.patches.replacing import patch

_ADAPTER = "isobatch.adapters.plain.loop"

_covers_modules: bool | None = None
"""Whether every module's calls are cut. It is None until the program has made a module or an optimizer."""
_has_own_optimizer = False


def patch_modules(module: Any) -> None:
    """Begin when the program first makes or unpickles a module that may have parameters."""
    module.register_module_parameter_registration_hook(_begin_unless_decided)

    @patch(module.Module, "__setstate__")
    def set_state(original: Any, layer: Any, state: Any) -> None:
        _begin_unless_decided()
        original(layer, state)


def patch_optimizers(module: Any) -> None:
    """Begin when the program makes an optimizer outside a Lightning trainer."""

    @patch(module.Optimizer, "__init__")
    def init(original: Any, /, *args: Any, **kwargs: Any) -> None:
        global _has_own_optimizer
        trainer, is_tuning = _compat.running_trainer()
        if trainer is None and not is_tuning:
            _has_own_optimizer = True
            _cover_modules(True)
        original(*args, **kwargs)


def patch_lightning_module(module: Any) -> None:
    """Stop when the program makes a LightningModule, unless it has shown that it has a loop of its own."""

    @patch(module.LightningModule, "__init__")
    def init(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not _has_own_optimizer:
            _cover_modules(False)
        original(*args, **kwargs)


def patch_lightning_strategy(module: Any) -> None:
    """Stop when a Lightning trainer begins to run. In a process that it has spawned, nothing has called `fit`."""

    @patch(module.Strategy, "connect")
    def connect(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        frameworks.report(frameworks.LIGHTNING)
        _cover_modules(False)
        return original(*args, **kwargs)


def patch_hugging_face_callbacks(module: Any) -> None:
    """Notice when the program makes a Hugging Face trainer, each of which has a handler for its callbacks."""

    @patch(module.CallbackHandler, "__init__")
    def init(original: Any, /, *args: Any, **kwargs: Any) -> None:
        frameworks.report(frameworks.HUGGING_FACE)
        original(*args, **kwargs)


def _begin_unless_decided(*_: Any) -> None:
    if _covers_modules is None:
        _cover_modules(True)


def _cover_modules(covers: bool) -> None:
    global _covers_modules
    _covers_modules = covers
    if covers or _ADAPTER in sys.modules:
        from isobatch import private_names

        private_names.require_supported_libraries(private_names.TORCH_ONLY)
        from isobatch.adapters.plain.loop import LOOP

        LOOP.cover_every_module(covers)
