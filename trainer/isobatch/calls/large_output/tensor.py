"""Defines the tensor whose rows stay off the device until something needs all of them at once.

Autograd treats it as any other tensor, since it acts only below autograd, in `__torch_dispatch__`.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.allocation_counter import WrapperTensor
from isobatch.calls.large_output.array import Array
from isobatch.calls.large_output.rules import rule_for

_COMPOSITES = _compat.aten_operators(
    "contiguous cross_entropy_loss flatten.using_ints log_softmax.int movedim.int narrow nll_loss nll_loss2d "
    "nll_loss_nd reshape reshape_as softmax.int to.device to.dtype to.dtype_layout to.other type_as view_as"
)
"""Operators that are made of others which have rules. They arrive here whole only in inference mode."""
_NO_MEMORY = (
    "isobatch keeps this output of a linear layer off the device, because it is too large, so C++ code cannot read its "
    "memory directly. Use `torch.cat([output])` there, which is a plain copy."
)


def _on_joined(name: str) -> Any:
    """Return a method that calls the joined tensor's. It is for those that read memory without any operator."""

    def method(self: "ChunkedTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._stand_in(), name)(*args, **kwargs)

    return method


class ChunkedTensor(WrapperTensor):
    """Behaves as a plain tensor. It is joined for good, with its views, by the first use for which there is no rule."""

    _array: Array
    _plain: Tensor | None

    @staticmethod
    def __new__(cls, array: Array) -> "ChunkedTensor":
        buffer = array.buffer
        with torch.inference_mode(buffer.is_inference), _compat.without_torch_functions():
            self = _compat.wrapper_tensor(cls, array.shape, array.strides, array.offset, buffer.dtype, buffer.device)
            _compat.refuse_memory_access(self, _NO_MEMORY)
        self._array = array
        self._plain = None
        return self

    @property
    def array(self) -> Array | None:
        """Return the chunked values, or None if they have been joined."""
        return None if self._array.buffer.rows is None else self._array

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _compat.without_torch_functions():
            if func in _COMPOSITES:
                return func.decompose(*args, **kwargs)
            result = _apply_rule(func, args, kwargs)
            return _apply_joined(func, args, kwargs) if result is None else result

    @_compat.never_compiled
    def joined(self) -> Tensor:
        """Return the plain tensor that holds the values from now on. Autograd knows nothing of it."""
        if self._plain is None:
            with _compat.without_torch_functions(), torch.autocast(self.device.type, enabled=False):
                self._plain = self._array.join()
        return self._plain

    def _stand_in(self) -> Tensor:
        """Return a plain leaf with the same memory, the same need of a gradient and the user's attributes."""
        plain = self.joined().detach().requires_grad_(self.requires_grad)
        vars(plain).update({name: value for name, value in vars(self).items() if name not in ("_array", "_plain")})
        return plain

    numpy = _on_joined("numpy")
    tolist = _on_joined("tolist")
    data_ptr = _on_joined("data_ptr")
    const_data_ptr = _on_joined("const_data_ptr")
    untyped_storage = _on_joined("untyped_storage")
    apply_ = _on_joined("apply_")
    map_ = _on_joined("map_")
    map2_ = _on_joined("map2_")
    __dlpack__ = _on_joined("__dlpack__")
    __reduce_ex__ = _on_joined("__reduce_ex__")

    def as_subclass(self, cls: Any) -> Any:
        self.joined()
        return self.view_as(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-untyped-call]  # It raises torch's own error.
        result = copy.deepcopy(self._stand_in(), memo)
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        text = repr(self.joined() if self.grad_fn else self._stand_in())
        return f"{text[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)" if self.grad_fn else text

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    @property
    def data(self) -> Tensor:
        """Return the values without their history, as for any tensor."""
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        plain = value.joined() if isinstance(value, ChunkedTensor) else value
        self.joined()
        _compat.point_wrapper_at(self, plain)
        self._plain = plain.data


def _apply_rule(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the operator's result, or None if it needs the whole of a tensor."""
    rule = rule_for(operator)
    if rule is None:
        return None
    args, kwargs = _map_chunked(lambda tensor: tensor.array or tensor.joined(), (args, kwargs))
    if not any(isinstance(arg, Array) for arg in args):
        return None
    result = rule(operator, *args, **kwargs)
    return ChunkedTensor(result) if isinstance(result, Array) else result


def _apply_joined(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Join the chunked arguments, and return the operator's result."""
    wrappers: dict[int, ChunkedTensor] = {}

    def join(tensor: ChunkedTensor) -> Tensor:
        wrappers[id(tensor.joined())] = tensor
        return tensor.joined()

    args, kwargs = _map_chunked(join, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _compat.reaching_random_kernels() if is_random else nullcontext():
        result = operator(*args, **kwargs)
    if not _compat.changes_arguments(operator):
        return wrappers.get(id(result), result)
    for wrapper in wrappers.values():  # An operator such as `squeeze_` changes the shape too.
        _compat.point_wrapper_at(wrapper, wrapper.joined())
    if isinstance(result, tuple):
        return tuple(wrappers.get(id(each), each) for each in result)
    return wrappers.get(id(result), result)


def _map_chunked(function: Callable[[ChunkedTensor], Any], value: Any) -> Any:
    """Replace each chunked tensor in an operator's arguments."""
    if isinstance(value, ChunkedTensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _map_chunked(function, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_chunked(function, each) for each in value)
    return value
