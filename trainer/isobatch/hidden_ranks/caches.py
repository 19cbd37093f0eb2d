"""Tells a layer's caches from what it collects of its rows."""

from collections.abc import Mapping

from lightning.pytorch import LightningModule
from torch import nn

from isobatch.libraries import is_from_library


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
    if layer is None or isinstance(layer, LightningModule):
        return False
    return is_from_library(type(layer))
