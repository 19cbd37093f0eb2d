"""Uses the private names that a tensor subclass without memory of its own needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

_Wrapper = TypeVar("_Wrapper", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def wrapper_tensor(
    cls: type[_Wrapper],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _Wrapper:
    """Return an instance of a subclass that has `__torch_dispatch__`. It has a layout, but no memory."""
    make: Any = Tensor._make_wrapper_subclass
    wrapper: _Wrapper = make(cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device)
    return wrapper


def refuse_memory_access(wrapper: Tensor, message: str) -> None:
    """Make C++ code that asks for a wrapper's memory raise that error, where it would otherwise crash."""
    torch._C._set_storage_data_ptr_access_error_msg(Tensor.untyped_storage(wrapper)._cdata, message)


def never_compiled(function: _Function) -> _Function:
    """Do as `torch.compiler.disable`, but import the compiler only once the function is called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def point_wrapper_at(wrapper: Tensor, plain: Tensor) -> None:
    """Give a wrapper the memory and the layout of a plain tensor. It keeps its class and its history."""
    Tensor.data.__set__(wrapper, plain)  # type: ignore[attr-defined]


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide a block from every `__torch_dispatch__`, whether a mode's or a subclass's."""
    guard: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return guard


def changes_arguments(operator: Any) -> bool:
    """Return whether one of the dispatcher's operators writes to any of its arguments."""
    return bool(operator._schema.is_mutable)


def aten_operators(names: str) -> frozenset[Any]:
    """Return the operators with these names, such as "view slice.Tensor". Those that torch lacks are left out."""
    operators = []
    for full_name in names.split():
        name, _, overload = full_name.partition(".")
        operators.append(getattr(getattr(torch.ops.aten, name, None), overload or "default", None))
    return frozenset(operators) - {None}
