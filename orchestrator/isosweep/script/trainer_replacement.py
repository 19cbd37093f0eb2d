"""Turns each `lightning.Trainer` that a program makes into an `isobatch.Trainer`, under `training.replace_trainer`.

The object changes its class as it is made. So it does not matter under which name the program has imported Lightning's
class, whether it has subclassed it, or that LightningCLI reads its signature.
"""

from __future__ import annotations

import functools
import sys
from importlib.util import find_spec
from typing import Any

from isosweep.script import connection


def patch(module: Any) -> None:
    """Patch Lightning's module that defines `Trainer`."""
    lightning_class = module.Trainer
    original = lightning_class.__init__

    @functools.wraps(original)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        our_class = _import_our_class()
        if args or isinstance(trainer, our_class):  # Lightning takes no positional argument, and says so.
            original(trainer, *args, **kwargs)
            return
        _refuse_accumulation(kwargs.get("accumulate_grad_batches", 1))
        own_class = type(trainer)
        trainer.__class__ = our_class if own_class is lightning_class else _with_base(own_class, our_class)
        our_class.__init__(trainer, **kwargs)
        _finish(trainer)

    lightning_class.__init__ = init


def _import_our_class() -> Any:
    """Return `isobatch.Trainer`. It cannot be imported earlier, while Lightning itself is being imported."""
    if find_spec("isobatch") is None:
        raise ImportError(f"replace_trainer needs isosweep in the program's Python. Install it for {sys.executable}.")
    import isobatch

    return isobatch.Trainer


def _with_base(own_class: type, our_class: type) -> type:
    """Return a class in which ours comes between the program's subclass and Lightning's."""
    return type(own_class.__name__, (own_class, our_class), {"__module__": own_class.__module__})


def _refuse_accumulation(steps: Any) -> None:
    from isobatch import UsageError

    if steps not in (1, None):
        raise UsageError(
            f"The program sets accumulate_grad_batches={steps}, but under replace_trainer each machine chooses that "
            f"itself. Write accumulate_grad_batches=1 or leave it out, and multiply the loader's batch_size by "
            f"{steps}. If the program takes both as arguments, set them under `parameters` in the sweep file."
        )


def _finish(trainer: Any) -> None:
    """Have the new trainer report its evaluations, and look like one device to the program."""
    from isosweep.script import metric_reporter

    metric_reporter.attach(trainer)
    trainer.hide_ranks()
    if trainer.world_size > 1:
        note = (
            "Under replace_trainer, the program sees one device: world_size is 1, and the loader's batch_size is that "
            "of all devices together."
        )
        connection.call_trial("note", line=note)
