"""Remembers one tensor of a module, so that a change to it can be noticed and undone."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from isobatch import _compat


class SavedTensor:
    """Holds what is needed to tell whether a tensor has changed, and its contents if it has been copied.

    Attributes:
        alias: Has the memory and the shape that the tensor had, in case its `data` is replaced or resized.
        is_written: Whether a write in place was announced.
    """

    __slots__ = ("_hook_count", "_version", "alias", "contents", "is_written", "path", "requires_grad", "tensor")

    def __init__(self, path: str, tensor: Tensor) -> None:
        self.path = path
        self.tensor = tensor
        self.alias = tensor.data
        self.requires_grad = tensor.requires_grad
        self.contents: Tensor | None = None
        self.is_written = False
        self._version = _compat.tensor_version(tensor)
        self._hook_count = len(_compat.gradient_hooks(tensor) or ())

    def copy_to_host(self) -> None:
        """Keep the present contents, unless earlier ones are kept."""
        if self.contents is None:
            self.contents = self.alias.to("cpu", copy=True)

    def has_changed(self) -> bool:
        """Return whether torch has recorded a change. It does not for one through `data`, or by some fused kernels."""
        return self.is_written or _compat.tensor_version(self.tensor) != self._version or self._has_moved()

    def is_lost(self) -> bool:
        """Return whether it was written in place, and its contents had not been copied."""
        return self.contents is None and _compat.tensor_version(self.tensor) != self._version

    def restore(self) -> None:
        """Put back the tensor's memory, shape, hooks and, if they were copied, contents."""
        tensor = self.tensor
        if self._has_moved():
            tensor.data = self.alias
        is_expanded = 0 in self.alias.stride()  # Such a buffer, as position ids often are, cannot be written to.
        if self.contents is not None and not is_expanded:
            with torch.inference_mode(self.alias.is_inference()):
                self.alias.copy_(self.contents)
        if tensor.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        hooks = _compat.gradient_hooks(tensor) or {}
        while len(hooks) > self._hook_count:
            hooks.popitem()
        self._version = _compat.tensor_version(tensor)
        self.is_written = False

    def _has_moved(self) -> bool:
        return self.tensor.data_ptr() != self.alias.data_ptr() or self.tensor.shape != self.alias.shape


def with_other_values(saved_tensors: Iterable[SavedTensor]) -> list[SavedTensor]:
    """Return those that no longer hold what was copied of them. This waits once for each device that has a copy."""
    flags_by_device = defaultdict(list)
    for saved in saved_tensors:
        if saved.contents is not None:
            present = saved.alias.to(saved.contents.device)
            is_nan_in_both = present.isnan() & saved.contents.isnan()
            flags_by_device[present.device].append((saved, ((present != saved.contents) & ~is_nan_in_both).any()))
    changed = []
    for pairs in flags_by_device.values():
        flags = torch.stack([flag for _, flag in pairs]).tolist()
        changed += [saved for (saved, _), differs in zip(pairs, flags, strict=True) if differs]
    return changed


def can_be_saved(tensor: Tensor) -> bool:
    """Return whether it is a dense tensor of one of torch's two classes, whose memory can be looked at."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and _compat.has_storage(tensor)
