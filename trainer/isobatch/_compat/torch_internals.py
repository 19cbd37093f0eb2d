"""Uses the private names of torch's modules, tensors, optimizers and autograd."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, partialmethod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from isobatch import patching

buffer_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
"""Return the dict in which a layer keeps its own buffers. Changing the dict changes the layer."""


_EARLY = 2**62
"""A number above that of any operation. Of those that are ready, autograd runs the one with the highest."""


def own_parameters(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Return each layer's own parameters, a shared one once per layer. This is much faster than `parameters()`."""
    return [parameter for layer in layers for parameter in layer._parameters.values() if parameter is not None]


def persistent_buffers(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's own buffers that its state dict holds."""
    buffers = dict(layer.named_buffers(recurse=False))
    return {name: buffer for name, buffer in buffers.items() if name not in layer._non_persistent_buffers_set}


def is_batch_norm(layer: object) -> bool:
    """Return whether the layer is any kind of BatchNorm."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


parameter_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
"""Return the dict in which a layer keeps its own parameters."""


submodule_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
"""Return the dict in which a layer keeps its submodules."""

hook_dicts: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
"""Return the dicts in which a layer keeps the hooks of its forward and backward passes."""


def count_hooks(layer: nn.Module) -> int:
    """Return how many hooks a layer and its own parameters have, without those that transformers adds as it needs."""
    on_parameters = [parameter._backward_hooks or () for parameter in layer.parameters(recurse=False)]
    hooks = [hook for by_id in (*hook_dicts(layer), *on_parameters) for hook in dict(by_id).values()]
    return sum(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def restore_pruning_hooks(layer: nn.Module) -> None:
    """Let a layer that has the weights and masks of `torch.nn.utils.prune`, but not its hooks, apply those masks."""
    from torch.nn.utils import prune

    hooks = [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, prune.BasePruningMethod)]
    for name, _ in layer.named_buffers(recurse=False):
        pruned = name.removesuffix("_mask")
        if hasattr(layer, f"{pruned}_orig") and not any(hook._tensor_name == pruned for hook in hooks):
            hook = prune.Identity()
            hook._tensor_name = pruned
            layer.register_forward_pre_hook(hook)


@contextmanager
def following_replaced_weights(rnn: nn.RNNBase) -> Iterator[None]:
    """Make an RNN use the parameters that have just been put in its `parameter_dict`, for the length of a block."""
    weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    references = [None if weight is None else weakref.ref(weight) for weight in weights]
    with patching.replaced(rnn, "_flat_weights", weights), patching.replaced(rnn, "_flat_weight_refs", references):
        yield


def global_hook_dicts() -> tuple[dict[int, Any], ...]:
    """Return the dicts of the hooks that run for every layer."""
    source = nn.modules.module
    forward = (source._global_forward_pre_hooks, source._global_forward_hooks)
    return *forward, source._global_backward_pre_hooks, source._global_backward_hooks


gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
"""Return the dict of what `register_hook` has added to a tensor, or None if it was never called."""


def forward_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the layer's `forward`."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    """Return whether a hook is given the gradient of the module, or of one of its layers."""
    all_dicts = [global_hook_dicts(), *map(hook_dicts, module.modules())]
    return any(before or after for _, _, before, after in all_dicts)


class _InterceptedCall(partial[Any]):
    """Stands for a layer's call. A deep copy or a pickle of the layer gets the plain call in its place."""

    def __reduce__(self) -> Any:
        layer = self.args[0]
        return partial, (type(layer)._call_impl, layer)


@contextmanager
def intercept_calls(layers: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make `layer(*args)` run `wrapper(layer, call, *args)` in the block. `call` runs the layer with its hooks."""
    replaced = []
    for layer in layers:
        name = _call_name(layer)
        replaced.append((vars(layer), name, vars(layer).get(name)))
        vars(layer)[name] = _InterceptedCall(wrapper, layer, getattr(layer, name))
    try:
        yield
    finally:
        for attributes, name, previous in replaced:
            attributes.pop(name, None)
            if previous is not None:
                attributes[name] = previous


def call_with_hooks(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Do what torch's own `Module.__call__` does, even if that has been replaced. It heeds `intercept_calls`."""
    name = _call_name(layer)
    return getattr(layer, name)(*args, **kwargs)


def _call_name(layer: nn.Module) -> str:
    return "_call_impl" if layer._compiled_call_impl is None else "_compiled_call_impl"


def calling_layer(names_by_id: Mapping[int, str]) -> str:
    """Return the name of the innermost of these layers that is being called, or "" if there is none."""
    return _innermost_layer(sys._getframe(), names_by_id)


def calling_layer_outside_compiled_code(names_by_id: Mapping[int, str]) -> str:
    """Do as `calling_layer`, but pass over the layers that code which was given to `torch.compile` has called.

    Those show on the stack only where torch runs that code uncompiled, as it does once it has recompiled too often.
    """
    frame: Any = sys._getframe(1)
    start = frame
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            start = frame
        frame = frame.f_back
    return _innermost_layer(start, names_by_id)


def _innermost_layer(frame: Any, names_by_id: Mapping[int, str]) -> str:
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            name = names_by_id.get(id(frame.f_locals["self"]))
            if name is not None:
                return name
        frame = frame.f_back
    return ""


def is_in_backward() -> bool:
    """Return whether autograd is running, as it is when activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def is_inside_checkpoint() -> bool:
    """Return whether something, such as an activation checkpoint, is watching the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def innermost_pack_hook() -> object:
    """Return the function that is given the tensors that autograd saves, or None if there is none."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def innermost_checkpoint() -> object:
    """Return a value that stands for the activation checkpoint whose forward pass is running, or None."""
    hook = innermost_pack_hook()
    return hook if getattr(hook, "__module__", "") == "torch.utils.checkpoint" and not is_in_backward() else None


def is_inside_custom_function() -> bool:
    """Return whether the `forward` of an autograd function, such as a reentrant checkpoint, is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_inside_transform() -> bool:
    """Return whether one of `torch.func`'s transforms, such as `vmap`, is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def intercept_backward(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make each backward pass in a block run `wrapper(run, *args)`, however `backward` or `grad` was imported."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    return patching.replaced(torch.autograd, "_engine_run_backward", partial(wrapper, run))


def run_early_in_backward(outputs: Iterable[Any]) -> None:
    """Make the operations behind these tensors run as soon as they can in a backward pass, before any newer ones."""
    waiting: list[Any] = [each.grad_fn for each in outputs if isinstance(each, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node._sequence_nr() < _EARLY:
            node._set_sequence_nr(node._sequence_nr() + _EARLY)
            waiting += [earlier for earlier, _ in node.next_functions]


def top_dispatch_mode() -> object:
    """Return the innermost `TorchDispatchMode` that is active, or None."""
    return torch.utils._python_dispatch._get_current_dispatch_mode()


def saved_tensors_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> AbstractContextManager[Any]:
    """Return torch's context of that name, marked so that a selective checkpoint inside it ignores it.

    From torch 2.16, such a checkpoint refuses a user's hooks unless it is told what to do about them.
    """
    marked_pack: Any = partial(pack)
    marked_pack._checkpoint_internal = True
    marked_pack._user_hooks = None
    return torch.autograd.graph.saved_tensors_hooks(marked_pack, unpack)


def top_function_mode() -> object:
    """Return the innermost `TorchFunctionMode` that is active, or None."""
    return torch.overrides._get_current_function_mode()


def without_top_function_mode() -> AbstractContextManager[Any]:
    """Switch the innermost `TorchFunctionMode` off for a block."""
    return torch.overrides._pop_mode_temporarily()


def without_torch_functions() -> AbstractContextManager[Any]:
    """Hide a block from every `TorchFunctionMode`."""
    guard: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return guard


def process_group_of_one() -> Any:
    """Return a gloo group that holds only this process. No other rank takes part in making it."""
    distributed: Any = torch.distributed
    store = distributed.HashStore()
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads = 1
    backend = distributed.ProcessGroupGloo(store, 0, 1, options)
    group = distributed.ProcessGroup(store, 0, 1)
    group._set_default_backend(group.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), group.BackendType.GLOO, backend)
    return group


_GROUP_METHODS = ("size", "rank", "barrier", "broadcast", "all", "gather", "reduce", "scatter")
"""The beginnings of the names of a process group's collectives, which differ between torch's versions."""


@contextmanager
def intercept_process_groups(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make each collective of any process group, and its size and rank, run `wrapper(method, group, *args)`."""
    group_class = torch.distributed.ProcessGroup
    originals = {
        name: value for name, value in vars(group_class).items() if name.lstrip("_").startswith(_GROUP_METHODS)
    }
    for name in originals:
        setattr(group_class, name, partialmethod(_call_wrapper, wrapper, getattr(group_class, name)))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(group_class, name, original)


def _call_wrapper(group: Any, wrapper: Callable[..., Any], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(method, group, *args, **kwargs)


def replacing_functional(name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function of `torch.nn.functional` for a block. Torch's layers look it up there at each call."""
    return patching.replaced(nn.functional, name, function)


def tensor_version(tensor: Tensor) -> int:
    """Return a number that grows with each change in place. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


has_storage: Callable[[Tensor], bool] = torch._C._has_storage
"""Return False for a tensor that only wraps another, as those inside `torch.func`'s transforms do."""


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return how many tensors share the storage."""
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count - 1  # The Python object is counted too.


def argument_named(operator: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the value that a call of one of the dispatcher's operators gives an argument, or None if it has none."""
    for place, argument in enumerate(operator._schema.arguments):
        if argument.name == name:
            return args[place] if place < len(args) else kwargs.get(name, argument.default_value)
    return None


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values that a sparse tensor stores. Unlike `values()`, this does not need it to be coalesced."""
    return tensor._values()


def tensor_norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's 2-norm, from one fused operation. The list must not be empty."""
    return torch._foreach_norm(tensors)


def set_loss_scale(scaler: Any, scale: float) -> None:
    """Set a `GradScaler`'s scale, and restart its count of the updates until the scale grows."""
    scaler.load_state_dict({**scaler.state_dict(), "scale": scale, "_growth_tracker": 0})


def copy_optimizer_without_hooks(optimizer: Optimizer) -> Optimizer:
    """Return a shallow copy, which shares `state` and `param_groups` until the caller replaces them."""
    copy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        vars(copy)[name] = OrderedDict() if "hooks" in name else value
    return copy


def schedule_functions(scheduler: object) -> list[Any]:
    """Return the list in which a `LambdaLR` keeps each group's function, or an empty list for another scheduler."""
    return getattr(scheduler, "lr_lambdas", None) or []


def pin_batch(batch: Any) -> Any:
    """Return the batch with its tensors in pinned memory, as a DataLoader would."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """Allocate `size` bytes directly in shared memory. `share_memory_()` would allocate them twice and copy."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(size)
    return storage


def softmax_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Return the input's gradient for a softmax over the last dimension, from its output and the output's gradient."""
    result: Tensor = torch.ops.aten._softmax_backward_data(gradient, output, -1, output.dtype)
    return result


def threshold_backward(values: Tensor, compared: Tensor, threshold: float) -> Tensor:
    """Return `values` with 0 wherever `compared` is at or below the threshold, in one operation and with no mask."""
    result: Tensor = torch.ops.aten.threshold_backward(values, compared, threshold)
    return result


def gelu_backward_(gradient: Tensor, x: Tensor) -> Tensor:
    """Turn the gradient of `gelu(x)` into that of `x` in place, and return it."""
    result: Tensor = torch.ops.aten.gelu_backward.grad_input(gradient, x, grad_input=gradient)
    return result
