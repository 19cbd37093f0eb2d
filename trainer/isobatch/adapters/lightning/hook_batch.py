"""Puts a copy of the whole batch on the GPU for the user's hooks, where Lightning would give it to them."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from isobatch import transfer
from isobatch._compat import tensor_version
from isobatch.adapters.lightning.batch_hooks import has_batch_hook
from isobatch.batches import containers
from isobatch.batches.rows import copy_fields
from isobatch.errors import note_once
from isobatch.memory import total_bytes, unless_out_of_memory
from isobatch.step.runner import StepRunner

_NO_ROOM = "The GPU has no room for the whole batch, so hooks get it on the host. Call .to(self.device) on its parts."
_MAX_SHARE_OF_ROOM = 0.25
"""A batch that would take more than this share of the free memory stays on the host."""


class HookBatch:
    """Holds one batch on the host for the step, and on the GPU for the hooks if any wants it and it fits.

    Attributes:
        for_hooks: The batch that Lightning is given.
    """

    def __init__(self, on_host: Any, trainer: Trainer, runner: StepRunner) -> None:
        self._on_host = on_host
        self._device = trainer.strategy.root_device
        self.for_hooks = on_host
        self._is_wanted = False
        tensors = list(containers.tensors(on_host)) if self._device.type == "cuda" else None
        if tensors is None or any(tensor.is_cuda for tensor in tensors) or not has_batch_hook(trainer):
            return
        self._is_wanted = True
        if total_bytes(tensors) <= _MAX_SHARE_OF_ROOM * runner.spare_bytes():
            moved = unless_out_of_memory(self._copy_to_device)
            if moved is not None:
                self.for_hooks = moved
                self._leaves = list(containers.leaves(moved))
                self._versions = _versions(self._leaves)

    def for_step(self, batch: Any) -> Any:
        """Return the batch that Lightning passes to the step, on the host and with whatever a hook has changed."""
        if batch is not self.for_hooks or batch is self._on_host:
            return batch
        leaves = list(containers.leaves(batch))
        has_same_leaves = list(map(id, leaves)) == list(map(id, self._leaves))
        if has_same_leaves and _versions(leaves) == self._versions and not any(map(transfer.moves_itself, leaves)):
            return self._on_host
        return move_data_to_device(copy_fields(batch, copies_tensors=False), torch.device("cpu"))

    def output_for_hooks(self, output: Any) -> Any:
        """Return the step's output. If the batch had to stay on the host, all but its scalars join it there."""
        if not self._is_wanted or self.for_hooks is not self._on_host:
            return output
        note_once(_NO_ROOM)
        with transfer.copying_to_host(self._device) as to_host:
            return containers.map_tensors(output, lambda tensor: to_host(tensor) if tensor.ndim else tensor)

    def _copy_to_device(self) -> Any:
        with torch.inference_mode(False):  # A tensor from that mode does not count its changes.
            copy = copy_fields(self._on_host, copies_tensors=False)
            return move_data_to_device(transfer.move_tensors(copy, self._device), self._device)


def _versions(leaves: list[Any]) -> list[int]:
    return [tensor_version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
