"""Keeps the outputs of a batch's micro-batches on the GPU, or on the host while they would crowd it."""

from torch import Tensor

from isobatch import transfer
from isobatch.batches import containers
from isobatch.errors import note_once
from isobatch.memory import total_bytes
from isobatch.step.runner import MicroBatchResult, StepRunner

_MAX_SHARE_OF_CAPACITY = 0.04
"""The share of a GPU's memory that outputs may take while the batch runs, which is less than a plan leaves free."""
_MAX_SHARE_OF_ROOM = 1 / 6
"""The share of the free memory that outputs may take to return to the GPU. Joining them takes three copies."""
_MAX_PINNED_BYTES = 2**30
"""The most bytes of outputs that go to pinned memory, which torch never gives back. The host waits for the rest."""


class HeldOutputs:
    """Moves results' outputs to the host once they are large, and back after the last micro-batch if they fit."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._results: list[MicroBatchResult] = []
        self._output_bytes = 0
        self._host_copies: set[int] = set()
        """The ids of the tensors that were moved. Others that are on the host were returned so by the step."""

    def add(self, result: MicroBatchResult) -> None:
        """Take a micro-batch's result. Its output must not be read before the host has next waited for the device."""
        size = total_bytes(tensor for tensor in containers.tensors(result.output) if tensor.ndim and tensor.is_cuda)
        if not size:
            return
        self._results.append(result)
        self._output_bytes += size
        if self._host_copies or self._output_bytes > _MAX_SHARE_OF_CAPACITY * self._runner.memory.capacity():
            for each in self._results:
                each.output = containers.map_tensors(each.output, self._to_host)

    def return_to_device(self) -> None:
        """Move the outputs back if there is ample room."""
        if not self._host_copies:
            return
        if self._output_bytes > _MAX_SHARE_OF_ROOM * self._runner.spare_bytes():
            note_once("The GPU has no room for the step's outputs for the whole batch, so they stay on the host.")
            return
        for result in self._results:
            result.output = containers.map_tensors(result.output, self._to_device)

    def _to_host(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim or not tensor.is_cuda:
            return tensor
        copy: Tensor = tensor.cpu() if self._output_bytes > _MAX_PINNED_BYTES else transfer.start_copy_to_host(tensor)
        self._host_copies.add(id(copy))
        return copy

    def _to_device(self, tensor: Tensor) -> Tensor:
        return transfer.to_device(tensor, self._runner.device) if id(tensor) in self._host_copies else tensor
