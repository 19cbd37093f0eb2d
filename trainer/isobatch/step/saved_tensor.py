"""Remembers one tensor of a module, so that a change to it can be noticed and undone."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from isobatch import _compat

_MAX_JOINED_BYTES = 2**14


class SavedTensor:
    """Holds what is needed to tell whether a tensor has changed, and its contents if it has been copied.

    Attributes:
        alias: A view with the memory and the shape that the tensor had, in case its `data` is replaced or resized.
        is_written: Whether a write in place was announced.
    """

    __slots__ = (
        "_gradient",
        "_hook_count",
        "_version",
        "alias",
        "contents",
        "is_written",
        "path",
        "requires_grad",
        "tensor",
    )

    def __init__(self, path: str, tensor: Tensor) -> None:
        self.path = path
        self.tensor = tensor
        self.alias = tensor.data
        self.requires_grad = tensor.requires_grad
        self.contents: Tensor | None = None
        self.is_written = False
        self._version = _compat.tensor_version(tensor)
        # The engine sees to a parameter's gradient, but not to that of a tensor which the module updates by itself.
        self._gradient = None
        if self._has_own_gradient() and tensor.grad is not None:
            self._gradient = tensor.grad.clone()
        self._hook_count = len(_compat.gradient_hooks(tensor) or ())

    def copy_to_host(self) -> None:
        """Keep the present contents, unless earlier ones are kept."""
        if self.contents is None:
            self.contents = self.alias.to("cpu", copy=True)

    def has_changed(self) -> bool:
        """Return whether torch has recorded a change. It does not for one through `data`, or by some fused kernels."""
        return self.is_written or _compat.tensor_version(self.tensor) != self._version or self._has_moved()

    def is_lost(self) -> bool:
        """Return whether the tensor was written in place, and its contents had not been copied."""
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
        if self._has_own_gradient():
            tensor.grad = None if self._gradient is None else self._gradient.clone()
        hooks = _compat.gradient_hooks(tensor) or {}
        while len(hooks) > self._hook_count:
            hooks.popitem()
        self._version = _compat.tensor_version(tensor)
        self.is_written = False

    def _has_own_gradient(self) -> bool:
        return self.requires_grad and type(self.tensor) is Tensor and self.tensor.is_leaf

    def _has_moved(self) -> bool:
        return self.tensor.data_ptr() != self.alias.data_ptr() or self.tensor.shape != self.alias.shape


def any_differs(saved_tensors: Iterable[SavedTensor]) -> list[Tensor]:
    """Return a few flags, of which one is true if any tensor no longer holds what was copied of it.

    Small tensors are compared together, since a model may have hundreds. This waits for a device only where a copy is
    on the host.
    """
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for index, saved in enumerate(saved_tensors):
        if saved.contents is not None:
            present, copied = _as_bytes(saved.alias.to(saved.contents.device)), _as_bytes(saved.contents)
            groups[present.device if len(present) <= _MAX_JOINED_BYTES else index].append((present, copied))
    flags = []
    for pairs in groups.values():
        present, copied = pairs[0] if len(pairs) == 1 else map(torch.cat, zip(*pairs, strict=True))
        flags.append((present != copied).any())
    return flags


def with_other_values(saved_tensors: list[SavedTensor], flags: list[Tensor] | None = None) -> list[SavedTensor]:
    """Return the tensors that no longer hold what was copied of them. `flags` come from `any_differs`, if known."""
    if not any(any_differs(saved_tensors) if flags is None else flags):
        return []
    return [saved for saved in saved_tensors if any(any_differs([saved]))]


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes, in which a NaN equals itself."""
    flat = tensor.resolve_conj().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element is contiguous with any stride.


def can_be_saved(tensor: Tensor) -> bool:
    """Return whether the tensor is a dense tensor of one of torch's two classes, whose memory can be looked at."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_quantized and not tensor.is_meta and _compat.has_storage(tensor)
