"""Turns a program's Lightning `Trainer` into ours, under `training.replace_trainer`.

This module is loaded while Lightning is still being imported, so it imports Lightning's users only in its functions.
"""

from __future__ import annotations

from typing import Any

from isosweep.script import connection
from isosweep.script.patches.replacing import patch


def patch_trainer(module: Any) -> None:
    """Turn each `lightning.Trainer` into an `isobatch.Trainer`, by changing the object's class as it is made.

    So it does not matter under which name the program has imported Lightning's class, whether it has subclassed it,
    or that LightningCLI reads its signature.
    """
    lightning_class = module.Trainer

    @patch(lightning_class, "__init__")
    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        import isobatch  # It cannot be imported earlier, while Lightning itself is being imported.

        if args or isinstance(trainer, isobatch.Trainer):  # Lightning takes no positional argument, and says so.
            original(trainer, *args, **kwargs)
        else:
            _become_our_trainer(trainer, lightning_class, kwargs)


def _become_our_trainer(trainer: Any, lightning_class: type, arguments: dict[str, Any]) -> None:
    """Initialise the object as an `isobatch.Trainer` that reports its evaluations, and looks like one device."""
    import isobatch
    from isosweep.script.lightning import metric_reporter

    own_class = type(trainer)
    if own_class is lightning_class:
        trainer.__class__ = isobatch.Trainer
    else:  # Ours comes between the program's subclass and Lightning's class.
        trainer.__class__ = type(
            own_class.__name__, (own_class, isobatch.Trainer), {"__module__": own_class.__module__}
        )
    isobatch.Trainer.__init__(trainer, **arguments)
    metric_reporter.register(trainer)
    trainer.hide_ranks()
    if trainer.world_size > 1:
        connection.warn(
            "Under replace_trainer, the program sees one device: world_size is 1, and the loader's batch_size is that "
            "of all devices together."
        )
