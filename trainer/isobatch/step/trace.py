"""Watches the torch functions that a forward pass calls: which code it runs, and what it does with scalars."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from isobatch import _compat, libraries
from isobatch.batches import containers
from isobatch.step.expression import OPAQUE_LEAF, Leaf, Node, Operation, Rule

_SUMS = frozenset({"sum", "nansum", "count_nonzero", "dot"})
_MAXIMA = frozenset({"max", "amax", "any"})
_MINIMA = frozenset({"min", "amin", "all"})
_RANDOM_WORDS = ("rand", "normal", "uniform", "bernoulli", "sample", "gamma", "poisson", "nomial", "dropout", "empty")
_IN_PLACE_OPERATORS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})
_ATTENTION_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
_PYTHON_DISPATCH = handle_torch_function.__code__
"""The code that calls a trace for each of torch's functions that is written in Python, such as `cross_entropy`."""

_OPERAND_RULES = (Rule.CONSTANT, Rule.COUNT, Rule.INVERSE_COUNT)
_UNKNOWN_RULES = (Rule.ROW_MEAN, Rule.SUM)
_WHOLE_NUMBER_RULES = (Rule.SUM, Rule.ROW_MEAN)


CodePath = tuple[str, int, int, str, bool]
"""A call of a torch function: its file, function and instruction, its name, and whether it multiplied by a plain 0."""
Shapes = dict[CodePath, tuple[int, ...]]


class _Traced(NamedTuple):
    """Holds a value with its node, and for a tensor, what shows that it has not been changed behind our back."""

    value: Any
    node: Node
    version: int = 0
    grad_fn: Any = None


class Trace(TorchFunctionMode):
    """Records the torch functions that are called inside it.

    Args:
        before_write: The function to call with each tensor that is about to be written in place.
        follows_scalars: Whether to build the nodes that `node_of` returns.
        guessed_targets: What a scalar whose making cannot be seen may be a mean over.

    Attributes:
        shapes: The shape of the first result of each code path.
    """

    def __init__(
        self, before_write: Callable[[Tensor], None], follows_scalars: bool, guessed_targets: int | None = None
    ) -> None:
        super().__init__()
        self.shapes: Shapes = {}
        self._before_write = before_write
        self.follows_scalars = follows_scalars
        self._guessed_targets = guessed_targets
        self._traced: dict[int, _Traced] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "size", "dim"):
            return func(*args, **kwargs)

        if (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS or "out" in kwargs:
            for tensor in containers.tensors(kwargs.get("out", args[:1])):
                self._before_write(tensor)
        operation = None
        if self.follows_scalars and self._takes_only_scalars(args, kwargs):
            operation = Operation(func, self._as_nodes((args, kwargs)))

        result = func(*args, **kwargs)

        caller = _compat.caller_frame(1)
        if caller.f_code is _PYTHON_DISPATCH:  # Above it is torch's function, and above that the call of it.
            caller = _compat.caller_frame(3)
        has_zero_factor = name in ("mul", "__mul__", "__rmul__") and type(args[-1]) in (int, float) and args[-1] == 0
        code = caller.f_code
        code_path = (code.co_filename, code.co_firstlineno, caller.f_lasti, name, has_zero_factor)
        if code_path not in self.shapes:
            first = result[0] if type(result) is tuple and result else result
            self.shapes[code_path] = tuple(first.shape) if isinstance(first, Tensor) and not first.is_nested else ()
        if operation is not None:
            self._record_operation(operation, args, result)
        elif self.follows_scalars and isinstance(result, Tensor) and not result.is_nested and result.ndim == 0:
            self._remember(result, _reduction_leaf(name, args, kwargs, result))
        return result

    def node_of(self, value: Any, rules: tuple[Rule, ...] | None = None) -> Node:
        """Return the node of a scalar tensor or a number. One that the trace did not see being made is a new leaf."""
        traced = self._traced.get(id(value))
        if not isinstance(value, Tensor):
            if traced is not None:
                return traced.node
            is_whole = isinstance(value, numbers.Integral)
            number = int(value) if is_whole else float(value)
            return Leaf("number", number, rules or (_WHOLE_NUMBER_RULES if is_whole else _UNKNOWN_RULES))
        if traced is not None and traced.version == _compat.tensor_version(value) and traced.grad_fn is value.grad_fn:
            return traced.node
        if self._guessed_targets is not None and value.is_floating_point():
            return Leaf(OPAQUE_LEAF, value.clone(), (Rule.MEAN, *_UNKNOWN_RULES), self._guessed_targets)
        return Leaf(OPAQUE_LEAF, value.clone(), _UNKNOWN_RULES if value.is_floating_point() else _WHOLE_NUMBER_RULES)

    def forget_tensors(self) -> None:
        """Let go of the scalars that were traced, whose graphs may hold activations that the loss does not need."""
        self._traced.clear()

    def _takes_only_scalars(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether one of the first two arguments is a scalar, and no other is larger, unless it is traced."""
        for argument in args[:2]:
            if type(argument) in (list, tuple) and argument:
                argument = argument[0]
            if isinstance(argument, Tensor) and (id(argument) in self._traced or argument.ndim == 0):
                tensors = containers.tensors((args, kwargs))
                return all(tensor.numel() == 1 or id(tensor) in self._traced for tensor in tensors)
        return False

    def _as_nodes(self, arguments: Any) -> Any:
        def as_node(value: Any) -> Any:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            return self.node_of(value, _OPERAND_RULES) if is_number or isinstance(value, Tensor) else value

        return containers.map_leaves(arguments, as_node)

    def _record_operation(self, operation: Operation, args: tuple[Any, ...], result: Any) -> None:
        if operation.name in ("item", "__float__"):
            if isinstance(result, float):  # Whole numbers are shared objects, so their identity says nothing.
                self._traced[id(result)] = _Traced(result, operation.operands[0])
            return
        if not isinstance(result, Tensor) or any(word in operation.name for word in _RANDOM_WORDS):
            return
        inputs = list(containers.tensors(args))
        are_leaves_scalar = all(_is_scalar(node.value) for node in operation.operands if isinstance(node, Leaf))
        if are_leaves_scalar and result.numel() <= sum(tensor.numel() for tensor in inputs) and not result.is_complex():
            operation.stops_gradient = not result.requires_grad and any(tensor.requires_grad for tensor in inputs)
            self._remember(result, operation)

    def _remember(self, tensor: Tensor, node: Node) -> None:
        self._traced[id(tensor)] = _Traced(tensor, node, _compat.tensor_version(tensor), tensor.grad_fn)


def layers_to_hide(layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Return the layers whose insides no trace is to see.

    Torchmetrics are merged in their own way. Torch's attention layers would leave their fast path in eval mode, which
    treats padding differently, and are slow to trace in training. Those are traced only if they run the user's code.
    """
    hidden = list(libraries.metrics_among(layers).values())
    inside_hidden: set[nn.Module] = set()
    for layer in layers.values():
        if isinstance(layer, _ATTENTION_LAYERS) and layer not in inside_hidden:
            parts = list(layer.modules())
            if not layer.training or all(map(_runs_only_torchs_code, parts)):
                hidden.append(layer)
                inside_hidden.update(parts)
    return hidden


def untraced(layers: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Hide the insides of these layers from any trace in the block."""
    return _compat.intercept_calls(layers, _call_untraced)


def outside_trace() -> AbstractContextManager[Any]:
    """Hide a block from the trace that is active, if there is one."""
    if torch.compiler.is_compiling() or not isinstance(_compat.top_function_mode(), Trace):
        return nullcontext()
    return _compat.without_top_function_mode()


def _call_untraced(layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with outside_trace():
        return call(*args, **kwargs)


def _runs_only_torchs_code(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules") and not _compat.forward_hooks(layer)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and not value.is_complex())


def _reduction_leaf(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Leaf:
    """Return the leaf for a function that has made a scalar out of larger tensors, or out of none."""
    tensors = list(containers.tensors((args, kwargs)))
    value = result.clone()  # The step may go on to change its result in place.
    if not tensors:
        return Leaf(name, value, (Rule.ROW_MEAN, Rule.SUM) if value.is_floating_point() else _WHOLE_NUMBER_RULES)
    if name in _SUMS or kwargs.get("reduction") == "sum":
        return Leaf(name, value, (Rule.SUM, Rule.CONSTANT, Rule.ROW_MEAN))
    if name in _MAXIMA or name in _MINIMA:
        return Leaf(name, value, (Rule.MAX if name in _MAXIMA else Rule.MIN,))
    if name not in ("mean", "nanmean") and "reduction" not in kwargs:
        return Leaf(name, value, (Rule.CONSTANT, Rule.ROW_MEAN, Rule.SUM))

    rules = (Rule.MEAN, Rule.ROW_MEAN)
    if name == "ctc_loss":
        return Leaf(name, value, (Rule.ROW_MEAN,))
    if name == "nanmean":
        return Leaf(name, value, rules, (~tensors[0].isnan()).sum())
    if kwargs.get("reduction") == "batchmean":
        return Leaf(name, value, rules, len(tensors[0]))
    if "cross_entropy" in name or name == "nll_loss":
        classes = next((tensor for tensor in tensors if not tensor.is_floating_point()), None)
        if classes is not None:
            return Leaf(name, value, rules, _target_weight(classes, kwargs))
    return Leaf(name, value, rules, max(tensor.numel() for tensor in tensors[:2]))


def _target_weight(classes: Tensor, options: dict[str, Any]) -> Tensor:
    """Return what cross-entropy divides by: the class weights of the targets that are not ignored."""
    ignored = options.get("ignore_index")
    is_counted = classes != (-100 if ignored is None else ignored)
    class_weights: Tensor | None = options.get("weight")
    if class_weights is None:
        return is_counted.sum()
    return (class_weights.detach()[classes * is_counted].double() * is_counted).sum()
