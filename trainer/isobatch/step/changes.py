"""Keeps and judges the changes that a `Snapshot` has found."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from isobatch.libraries import is_from_library, is_lightning


def copy_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Snapshot.changes` gave, in a form that restoring the snapshot leaves as it is."""
    return {
        path: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        for path, value in changes.items()
    }


def is_cache(path: str, layers: Mapping[str, nn.Module]) -> bool:
    """Return whether a change that does not depend on the cut can be taken not to depend on the rows either.

    A count of the rows does not depend on the cut, and nor does a list of their labels, yet each rank would have only
    its own. So this is believed only of a layer's mode, and of the attributes of an installed package's layers, such
    as a normalised weight. `path` names what has changed, and begins with one of the names in `layers`.
    """
    owner, _, name = path.rpartition(".")
    if name == "training":
        return True
    layer = layers.get(owner)
    return layer is not None and is_from_library(type(layer)) and not is_lightning(layer, "LightningModule")
