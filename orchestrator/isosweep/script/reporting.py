"""Defines `isosweep.report`, with which a script logs its metric without W&B."""

from __future__ import annotations

TYPE_CHECKING = False  # Every Python that a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import SupportsFloat


def report(values: Mapping[str, object] | SupportsFloat | None = None, /, **named: object) -> None:
    """Log values in a sweep's trial: `report(val_loss=0.3)`, `report({"val/loss": 0.3})`, or the metric alone.

    If the trial is pruned, this raises `SystemExit`. Outside a sweep it does nothing.
    """
    from collections.abc import Mapping

    from isosweep.script import connection, remote_session

    if not connection.is_rank_zero():
        return
    if values is None:
        values = {}
    elif not isinstance(values, Mapping):
        values = {connection.trial_info()["metric"]: values}
    remote_session.session.report({**values, **named})
