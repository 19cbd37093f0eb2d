"""`isosweep.report`."""

from __future__ import annotations

TYPE_CHECKING = False  # every Python that a program starts imports this, and `typing` is slow to
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import SupportsFloat


def report(values: Mapping[str, object] | SupportsFloat | None = None, /, **named: object) -> None:
    """Log values in a sweep's trial: `report(val_loss=0.3)`, `report({"val/loss": 0.3})`, or the metric alone.

    If the trial is pruned, this raises `SystemExit`. Outside a sweep it does nothing.
    """
    from collections.abc import Mapping

    from isosweep.script import connection, wandb_patch

    if connection.is_rank_zero():
        given = (
            {}
            if values is None
            else values
            if isinstance(values, Mapping)
            else {connection.trial_info()["metric"]: values}
        )
        wandb_patch.log({**given, **named})
