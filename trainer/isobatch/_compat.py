"""Holds every use of a private or undocumented name of torch, Lightning, torchmetrics, torchaudio or transformers.

Each has a case in tests/trainer/test_compat.py, which says what a new release of a library has broken. Only torch is
imported at the top, so that importing this module loads no other library.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from torchmetrics import Metric

# torch

buffer_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
"""Return the dict in which a layer keeps its own buffers. Changing the dict changes the layer."""


def own_parameters(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Return each layer's own parameters, a shared one once per layer. This is much faster than `parameters()`."""
    return [parameter for layer in layers for parameter in layer._parameters.values() if parameter is not None]


def is_batch_norm(layer: object) -> bool:
    """Return whether the layer is any kind of BatchNorm."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


parameter_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
"""Return the dict in which a layer keeps its own parameters."""


def forward_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the layer's `forward`."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


@contextmanager
def intercept_calls(layers: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make `layer(*args)` run `wrapper(layer, call, *args)` in the block. `call` runs the layer with its hooks."""
    replaced = []
    for layer in layers:
        name = "_call_impl" if layer._compiled_call_impl is None else "_compiled_call_impl"
        replaced.append((vars(layer), name, vars(layer).get(name)))
        vars(layer)[name] = partial(wrapper, layer, getattr(layer, name))
    try:
        yield
    finally:
        for attributes, name, previous in replaced:
            attributes.pop(name, None)
            if previous is not None:
                attributes[name] = previous


def calling_layer(names_by_id: Mapping[int, str]) -> str:
    """Return the name of the innermost of these layers that is being called, or "" if there is none."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            name = names_by_id.get(id(frame.f_locals["self"]))
            if name is not None:
                return name
        frame = frame.f_back
    return ""


caller_frame: Callable[[int], Any] = sys._getframe
"""Return the frame that many calls above the present one."""


def is_in_backward() -> bool:
    """Return whether autograd is running, as it is when activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def is_inside_checkpoint() -> bool:
    """Return whether something, such as an activation checkpoint, is watching the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def top_function_mode() -> object:
    """Return the innermost `TorchFunctionMode` that is active, or None."""
    return torch.overrides._get_current_function_mode()


def without_top_function_mode() -> AbstractContextManager[Any]:
    """Switch the innermost `TorchFunctionMode` off for a block."""
    return torch.overrides._pop_mode_temporarily()


_RANDOM_KEY_NAME = "Fake"
"""A dispatch key that has no kernels, lies below autograd, and is no backend's.

A backend's key, such as CustomRNGKeyId, would make other operators run their generic kernels in place of the device's.
"""
_RANDOM_KEY: Any = torch._C._parse_dispatch_key(_RANDOM_KEY_NAME)
_RANDOM_KEY_SET = torch._C.DispatchKeySet(_RANDOM_KEY)
_thread_state = threading.local()
_libraries: list[torch.library.Library] = []
"""A library's kernels last only as long as it does."""


def random_operators() -> list[Any]:
    """Return the operators that torch tags as random, and that have a kernel of their own for the CPU or for CUDA."""
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in ("CPU", "CUDA"))
        if full_name.startswith("aten::") and has_kernel:
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                operators.append(operator)
    return operators


def register_random_operators(operators: Iterable[Any], run: Callable[..., Any]) -> None:
    """Make the operators call `run(operator, args, kwargs)` inside `intercepting_random_operators`. Call it once.

    Unlike a dispatch mode, this costs the other operators nothing, since they fall through the key.
    """

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        _thread_state.is_in_kernel = True
        try:
            with torch._C._ExcludeDispatchKeyGuard(_RANDOM_KEY_SET), torch._C.DisableTorchFunction():
                return run(operator, args, kwargs)
        finally:
            _thread_state.is_in_kernel = False

    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _RANDOM_KEY_NAME)
    kernels = torch.library.Library("aten", "IMPL")
    for operator in operators:
        kernels.impl(operator, partial(kernel, operator), _RANDOM_KEY_NAME)
    _libraries.extend([fallback, kernels])


def intercepting_random_operators() -> AbstractContextManager[Any]:
    """Send a block's random operators, and those of its backward passes, to `register_random_operators`' function."""
    guard: AbstractContextManager[Any] = torch._C._IncludeDispatchKeyGuard(_RANDOM_KEY)
    return guard


def reaching_random_kernels() -> AbstractContextManager[Any]:
    """Keep intercepting the operators that a dispatch mode's call, such as `rand`, makes in turn.

    In torch 2.11 the key lies above the modes, and so is switched off inside them.
    """
    if getattr(_thread_state, "is_in_kernel", False):
        return nullcontext()
    guard: AbstractContextManager[Any] = torch._C._SetExcludeDispatchKeyGuard(_RANDOM_KEY, False)
    return guard


@contextmanager
def replacing_functional(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of `torch.nn.functional` for a block. Torch's layers look it up there at each call."""
    previous = getattr(nn.functional, name)
    setattr(nn.functional, name, function)
    try:
        yield
    finally:
        setattr(nn.functional, name, previous)


def tensor_version(tensor: Tensor) -> int:
    """Return a number that grows with each change in place. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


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


# Lightning: modules and loaders


def attached_trainer(module: "LightningModule") -> "Trainer | None":
    """Return the module's trainer, or None where `module.trainer` would raise an error."""
    return module._trainer


def clear_current_hook(module: "LightningModule") -> None:
    """Make the module forget which hook is running, which Lightning does not do when a hook raises."""
    module._current_fx_name = None


def run_before_batch_transfer(module: "LightningModule", batch: Any) -> Any:
    """Pass the batch through the `on_before_batch_transfer` of the data module or module, and return the result."""
    return module._on_before_batch_transfer(batch)


def is_overridden(hook: str, holder: object) -> bool:
    """Return whether a module or data module has its own version of the named hook."""
    from lightning.pytorch.utilities import model_helpers

    return model_helpers.is_overridden(hook, holder)


def takes_batch_idx(step: Callable[..., Any]) -> bool:
    """Return whether Lightning would pass `batch_idx` to this `training_step`."""
    from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

    return is_param_in_hook_signature(step, "batch_idx", min_args=2)


def takes_dataloader_iter(step: Callable[..., Any]) -> bool:
    """Return whether Lightning would pass this step the loader's iterator instead of a batch."""
    from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """Call `set_epoch` on the samplers on which Lightning calls it when an epoch starts."""
    from lightning.fabric.utilities.data import _set_sampler_epoch

    _set_sampler_epoch(loader, epoch)


def cycles_shorter_loaders(trainer: Any) -> bool:
    """Return whether a training loader that ends before the others starts again within the epoch."""
    return bool(trainer.fit_loop._combined_loader._mode == "max_size_cycle")


# Lightning: the trainer


def change_strategy_class(strategy: object, subclass: type) -> None:
    """Make a strategy an instance of a subclass in place, so that the trainer and its launcher go on using it."""
    strategy.__class__ = subclass


def disable_distributed_sampler(trainer: "Trainer") -> None:
    """Stop a trainer that already exists from giving loaders a `DistributedSampler`."""
    trainer._accelerator_connector.use_distributed_sampler = False


def disable_signal_handlers(trainer: Any) -> None:
    """Stop this trainer from installing its handlers for SIGTERM and for Slurm's requeue signal."""
    trainer._signal_connector.register_signal_handlers = lambda: None


def batches_processed(trainer: Any) -> int:
    """Return the training batches of all epochs so far. In `on_train_batch_end`, the present one is counted."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def batches_completed(trainer: "Trainer") -> int:
    """Return the training batches of all epochs whose `on_train_batch_end` has run."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def batches_completed_in_epoch(trainer: "Trainer") -> int:
    """Return the training batches of this epoch whose `on_train_batch_end` has run."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


# Lightning: checkpoints


def dump_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """Return the dict that `trainer.save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_module_and_callbacks(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Load the state of the data module, the module, the callbacks and the precision plugin, in that order."""
    with _checkpoint_connector(trainer, checkpoint) as connector:
        connector.restore_datamodule()
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()


def restore_optimizers_and_schedulers(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Load the state of the optimizers and of their schedulers."""
    with _checkpoint_connector(trainer, checkpoint) as connector:
        connector.restore_optimizers_and_schedulers()


@contextmanager
def _checkpoint_connector(trainer: "Trainer", checkpoint: dict[str, Any]) -> Iterator[Any]:
    """Yield the object that restores a trainer, with the checkpoint in place as if it had read it from a file."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    try:
        yield connector
    finally:
        connector._loaded_checkpoint = {}


def restore_callback_metrics(trainer: "Trainer", metrics: dict[str, Tensor]) -> None:
    """Add the values to `trainer.callback_metrics`."""
    trainer._logger_connector._callback_metrics.update(metrics)


def restore_fit_loop(trainer: Any, checkpoint: dict[str, Any], batch: int) -> None:
    """Make `fit` start the checkpoint's epoch as a new one, with `batch` as the index of its first batch.

    Lightning's own way to restart in mid-epoch would skip the hooks that start an epoch.
    """
    loop = trainer.fit_loop
    loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    loop.restarting = False
    batches = loop.epoch_loop.batch_progress
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current, batches.total):
        _set_progress(tracker, tracker.completed)

    def reset_once() -> None:
        del loop.epoch_loop.reset
        loop.epoch_loop.reset()
        _set_progress(batches.current, batch)

    loop.epoch_loop.reset = reset_once


def _set_progress(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def epoch_totals(trainer: Any) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Return the running total of each `self.log(..., on_epoch=True)` in training, and its weight if it is a mean."""
    totals = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.has_reset:
            totals[key] = (result.value, getattr(result, "cumulated_batch_size", None))
    return totals


def add_epoch_totals(trainer: Any, saved: dict[str, Any]) -> None:
    """Add what `epoch_totals` returned to the running totals, and remove from `saved` the entries that were added.

    Lightning makes a running total when its name is first logged, so the other entries must wait for a later call.
    """
    results = trainer.fit_loop.epoch_loop._results
    for key in saved.keys() & results.keys():
        result = results[key]
        value, weight = saved.pop(key)
        value = value.to(result.value.device)
        if result.meta.is_mean_reduction:
            result.value = result.value + value
            result.cumulated_batch_size = result.cumulated_batch_size + weight.to(value.device)
        elif not result.meta.is_sum_reduction:
            result.value = result.meta.reduce_fx(result.value, value)
        elif trainer.is_global_zero:
            result.value = result.value + value


# torchmetrics


def set_forward_result(metric: "Metric", result: Any) -> None:
    """Replace the result of the metric's latest call, which is what Lightning logs for the step."""
    metric._forward_cache = result


def set_metric_state(metric: "Metric", state: dict[str, Any], update_count: int) -> None:
    """Give the metric a saved `metric_state` and `update_count`."""
    vars(metric).update(state, _update_count=update_count)


def merge_metric_state(metric: "Metric", state: dict[str, Any]) -> None:
    """Merge another `metric_state` into the metric's own. The public `merge_state` refuses many metrics."""
    metric._reduce_states(state)


# torchaudio


def wav2vec2_encoder_layer() -> Any:
    """Return the class of a transformer layer in torchaudio's wav2vec 2.0 and HuBERT models."""
    from torchaudio.models.wav2vec2.components import EncoderLayer

    return EncoderLayer


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return a tensor equal to `x`, whose gradient is multiplied by `factor` on its way back to `x`."""
    from torchaudio.models.wav2vec2.components import GradMultiply

    result: Tensor = GradMultiply.apply(x, factor)
    return result


# transformers


def copy_encodings(source: object, target: Any, rows: Iterable[int]) -> None:
    """If `source` is a tokenizer's output, give `target` what `word_ids()` and its kin read for those rows."""
    encodings = getattr(source, "_encodings", None)
    if encodings:
        target._encodings = [encodings[row] for row in rows]


def enable_layer_checkpointing(layer: Any, run: Callable[..., Any]) -> None:
    """Make a layer of a Hugging Face model call `run(forward, *args)` instead of `forward(*args)` in training."""
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = run


def disable_layer_checkpointing(layer: Any) -> None:
    """Undo `enable_layer_checkpointing`."""
    layer.gradient_checkpointing = False
    del layer._gradient_checkpointing_func
