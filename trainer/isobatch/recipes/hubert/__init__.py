"""HuBERT pre-training whose result does not depend on the micro-batch. `notional_batch` is seconds of audio."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule

__all__ = ["build"]


def build(config: Mapping[str, Any]) -> "tuple[LightningModule, LightningDataModule]":
    """The module and its data. Makes the labels first, unless they are cached."""
    from isobatch.recipes.hubert.assemble import assemble  # `config` must stay importable without torch

    return assemble(config)
