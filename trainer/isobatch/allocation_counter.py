"""Counts the bytes of live tensors on the CPU, operation by operation."""

import weakref
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.units import format_bytes

Counted = Literal["all", "derived", "none"]
"""Which new tensors count as on the device: all, those that are computed from one that counts, or none."""

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class WrapperTensor(Tensor):
    """A tensor with no memory of its own. The counter sees the operations that it runs on plain tensors instead."""


class AllocationCounter(_compat.CompilingDispatchMode):
    """Tracks each storage that an operation makes until it is freed, which may be after the mode has been left.

    The buffers that compiled code makes for itself are not counted.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.resident = 0
        """The bytes of the tensors that were made while the counter was not active."""
        self.live = 0
        """The bytes of the tracked storages."""
        self.peak = 0
        self.limit = 0
        self.counted: Counted = "all"
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(each, WrapperTensor) for each in types):
            return NotImplemented  # Torch then calls the subclass, with this mode still active.
        return self.run(func, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of the dispatcher's operators, and count what it makes. Another mode may call this."""
        is_view, is_random = _kind_of(operator)
        if is_random:
            with _compat.reaching_random_kernels():
                result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        if is_view or (self.counted != "all" and not self._is_derived(args)):
            return result
        for output in result if isinstance(result, list | tuple) else (result,):
            if _is_dense(output) and id(storage := output.untyped_storage()) not in self._storages:
                is_an_input = any(_is_dense(arg) and arg.untyped_storage() is storage for arg in args)
                if not is_an_input and not torch.compiler.is_compiling():  # What the compiler traces has no memory.
                    self._track(storage)
                    self.add(0)
        return result

    def is_tracked(self, tensor: Tensor) -> bool:
        """Return whether the tensor's storage is counted in `live`."""
        return _is_dense(tensor) and id(tensor.untyped_storage()) in self._storages

    def adopt(self, tensor: Tensor) -> None:
        """Count a tensor that exists already until it is freed, even if that goes over the limit."""
        if _is_dense(tensor) and _compat.has_storage(tensor) and not self.is_tracked(tensor):
            self._track(tensor.untyped_storage())

    def add(self, size: int) -> None:
        """Count `size` more bytes, and raise `torch.OutOfMemoryError` if the total is then over the limit."""
        self.live += size
        used = self.resident + self.live
        self.peak = max(self.peak, used)
        if used > self.limit:
            raise torch.OutOfMemoryError(
                f"CPU out of memory: tensors need {format_bytes(used)}, and the limit is {format_bytes(self.limit)}."
            )

    def _is_derived(self, args: tuple[Any, ...]) -> bool:
        if self.counted == "none":
            return False
        operands = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else (arg,)))
        return any(map(self.is_tracked, operands))

    def _track(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()

        def on_freed(_: object) -> None:
            del self._storages[key]
            self.live -= size

        self._storages[key] = weakref.ref(storage, on_freed)
        self.live += size


def never_allocates(operator: Any) -> bool:
    """Return whether one of the dispatcher's operators always gives a view."""
    # A view that is made of other operators, as `reshape` is, reaches a mode only in inference mode, and may copy.
    return getattr(operator, "is_view", False) and not operator.has_kernel_for_dispatch_key(_COMPOSITE)


@cache
def _kind_of(operator: Any) -> tuple[bool, bool]:
    """Return whether the operator never allocates, and whether it draws random numbers."""
    return never_allocates(operator), torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _is_dense(value: Any) -> bool:
    if type(value) is not Tensor and (not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value)):
        return False
    return value.layout is torch.strided
