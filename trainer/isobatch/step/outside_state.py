"""Finds the objects outside a module in which its steps may collect their outputs."""

from typing import Any

from isobatch.step.outside_numbers import OutsideNumbers


def outside_state(trainer: Any, variables: OutsideNumbers) -> dict[str, Any]:
    """Return, by name, what the variables hold, and the attributes of the user's callbacks and data module.

    A `Snapshot` takes them as its `others`.
    """
    state = dict(variables.holders)
    for index, owner in enumerate([trainer.datamodule, *trainer.callbacks]):
        if type(owner).__module__.partition(".")[0] not in ("builtins", "isobatch", "isosweep", "lightning"):
            state[f"{type(owner).__name__}[{index}]"] = vars(owner)
    return state
