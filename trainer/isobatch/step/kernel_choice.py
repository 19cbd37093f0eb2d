"""Remembers which kernels torch may use, so that code which runs again in backward saves the same tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

_IS_ENABLED: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
}


class KernelChoice(NamedTuple):
    """Holds what `sdpa_kernel` and `cudnn.flags` set. A gradient penalty often needs one around its forward pass."""

    attention: list[SDPBackend]
    uses_cudnn: bool

    @classmethod
    def present(cls) -> "KernelChoice":
        """Return the choice that holds now."""
        return cls([backend for backend, is_enabled in _IS_ENABLED.items() if is_enabled()], bool(cudnn.enabled))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make this choice hold in the block."""
        present = self.present()
        if present == self:
            yield
            return
        cudnn.enabled = self.uses_cudnn
        try:
            with sdpa_kernel(self.attention):
                yield
        finally:
            cudnn.enabled = present.uses_cudnn
