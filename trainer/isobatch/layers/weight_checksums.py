"""Notices a change of a layer's weights that torch does not record, as through `.data` or by a fused optimizer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from isobatch import _compat
from isobatch.step.saved_tensor import can_be_saved

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightChecksums:
    """Holds a checksum of each weight of some layers."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._weights = {
            f"{layer_name}.{name}".lstrip("."): weight.data
            for layer_name, layer in layers.items()
            for name, weight in layer.named_parameters(recurse=False)
            if can_be_saved(weight) and weight.is_floating_point() and weight.element_size() in _INTEGERS_BY_SIZE
        }
        self._checksums = self._compute()

    def changed_weights(self) -> list[str]:
        """Return the names of the weights that have other values now. This waits for the device."""
        sums = zip(self._weights, self._checksums.tolist(), self._compute().tolist(), strict=True)
        return [name for name, earlier, present in sums if earlier != present]

    def _compute(self) -> Tensor:
        with _compat.without_torch_functions(), _compat.without_dispatch_modes():
            sums = [_sum_of_bits(weight) for weight in self._weights.values()]
            return torch.stack([each.to(sums[0].device) for each in sums]) if sums else torch.empty(0)


def _sum_of_bits(weight: Tensor) -> Tensor:
    """Add the elements up as integers that wrap around, which is exact in any order and needs no copy."""
    dtype = _INTEGERS_BY_SIZE[weight.element_size()]
    return weight.view(dtype).sum(dtype=dtype)
