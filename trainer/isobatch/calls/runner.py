"""Runs one pass of a module's call: whole or with its layers in parts, with keyed draws, and with offloading."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat, batch_norm, keyed, rng
from isobatch.calls.call import Call
from isobatch.calls.memory_watch import MemoryWatch
from isobatch.calls.state import CallState, new_layer_splitter
from isobatch.calls.widest_layer import WidestLayer
from isobatch.layers.splitter import LayerSplitter, PartLimits, RunStepAgain
from isobatch.options import SplitOptions
from isobatch.randomness.draws import MadeDraws
from isobatch.step.observer import Observer
from isobatch.step.trace import layers_to_hide, untraced
from isobatch.step.values import Tolerance


@dataclass
class Pass:
    """Holds what one run of a call gave and did."""

    output: Any = None
    splitter: LayerSplitter | None = None
    """The splitter of its layers, if they were allowed to run in parts."""
    made_draws: MadeDraws = field(default_factory=dict)
    has_drawn: bool = False
    group_statistics: dict[batch_norm.Call, batch_norm.GroupStatistics] = field(default_factory=dict)
    saved_bytes: int = 0
    """What autograd keeps of it, if that was measured."""
    recomputed_bytes: int = 0
    """The most that a part, or a checkpoint of the module's own, will make again in the backward pass."""
    has_offloaded: bool = False
    written_inputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each input that the module would have changed in place, with the copy that it changed instead."""
    deferred: list[Callable[[], object]] = field(default_factory=list)
    """What is to be done if this pass is the one that counts."""

    @property
    def needed_bytes(self) -> int:
        """Return about how much the backward pass needs to have kept. It keeps half of what it makes again."""
        return max(self.saved_bytes, self.recomputed_bytes // 2)

    @property
    def cut_layers(self) -> set[str]:
        """Return the names of the layers that ran in parts."""
        return set() if self.splitter is None else self.splitter.cut_layers


class CallRunner:
    """Runs passes of one call."""

    def __init__(self, call: Call, state: CallState, watch: MemoryWatch, options: SplitOptions) -> None:
        self.call = call
        self.state = state
        self.watch = watch
        self.options = options
        self.randomness = options.randomness if keyed.seed_of(call.module) is None else "exact"
        self.deferred: list[Callable[[], object]] = []
        """What the running pass has put off. A layer that adds to it is not cut."""

    def run(self, limits: PartLimits | None, is_in_checkpoint: bool = False) -> Pass:
        """Run the call whole, or within these limits. Raises `RunStepAgain` if it has learnt how to do better."""
        call = self.call
        result = Pass()
        self.deferred.clear()
        offloader = self.watch.offloader
        saved_before, stored_before = offloader.saved_bytes, offloader.stored_bytes
        self.watch.take_recomputed_bytes()
        with ExitStack() as stack:
            if self.randomness != "native":
                stack.enter_context(rng.seeded_torch(call.device, call.key, call.key))
            gpu_state = _gpu_generator_state(call.device)
            observer = self.observer(result)
            stack.enter_context(observer.active())
            widest = None
            if self.watch.is_on and self.options.split != "never" and not is_in_checkpoint:
                if call.has_gradients and self.state.can_offload:
                    stack.enter_context(offloader.saving())
                widest = WidestLayer(call, self.state, self.watch.memory, observer)
                stack.enter_context(widest.active())
            if limits is not None:
                result.splitter = self._split_layers(stack, limits, observer, widest)
            result.output = self._call_module(result)
            has_fused_draws = self.state.has_fused_draws and bool(result.cut_layers)
            has_gpu_draws = has_fused_draws or _gpu_generator_state(call.device) != gpu_state
            has_host_draws = bool(result.made_draws) or observer.has_used_host_generator or call.sets_up_layers
            result.has_drawn = self.randomness != "native" and (has_host_draws or has_gpu_draws)
        result.deferred = list(self.deferred)
        result.saved_bytes = offloader.saved_bytes - saved_before
        result.recomputed_bytes = self.watch.take_recomputed_bytes()
        result.has_offloaded = offloader.stored_bytes > stored_before
        return result

    def observer(self, result: Pass) -> Observer:
        """Return the object that keys the draws, and groups the BatchNorm, of that pass."""
        return Observer(
            self.call.layers,
            self.call.device,
            self.randomness,
            self.options.batch_norm_group,
            result.group_statistics,
            on_fused_draw=partial(setattr, self.state, "has_fused_draws", True),
            made_draws=result.made_draws,
        )

    def _call_module(self, result: Pass) -> Any:
        """Call the module. A change in place of an input that needs a gradient cannot be undone, so it gets copies."""
        call = self.call
        function = partial(_compat.call_with_hooks, call.module)
        if self.state.writes_arguments is False:
            return function(*call.args, **call.kwargs)
        copies: list[tuple[Tensor, Tensor]] = []

        def copy(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is None or type(tensor) is not Tensor or not call.has_gradients:
                return tensor
            copies.append((tensor, tensor.clone()))
            return copies[-1][1]

        args, kwargs = call.arguments_with(copy)
        output = function(*args, **kwargs)
        result.written_inputs = [pair for pair in copies if _compat.tensor_version(pair[1]) > 0]
        return output

    def _split_layers(
        self, stack: ExitStack, limits: PartLimits, observer: Observer, widest: WidestLayer | None
    ) -> LayerSplitter:
        splitter = self.state.layer_splitter.for_one_call()
        splitter.may_cut = partial(self._may_cut, _compat.innermost_pack_hook(), widest)
        stack.callback(setattr, splitter, "may_cut", None)  # The graph keeps the splitter, and must not keep the call.
        stack.enter_context(untraced(layers_to_hide(self.call.layers)))
        tolerance = Tolerance.of(self.state.bits)
        stack.enter_context(splitter.active(self.call.rows(self.state), limits, tolerance, observer, self.deferred))
        return splitter

    def _may_cut(self, own_pack_hook: object, widest: WidestLayer | None, layer: nn.Module) -> bool:
        """Return whether a layer may run in parts. One that the module's own checkpoint will run again may not."""
        if _compat.innermost_pack_hook() is not own_pack_hook or _compat.is_inside_custom_function():
            return False
        if _compat.has_backward_hooks(layer):  # They must see the whole batch's gradient, once.
            return False
        if self.state.bits > 16 and torch.is_autocast_enabled(self.call.device.type):
            self.state.bits = 16  # The checks so far have taken rounding for a difference.
            self.state.layer_splitter = new_layer_splitter(self.state.outside)
            raise RunStepAgain
        return widest is None or not widest.must_be_called_outside_parts(layer)


def _gpu_generator_state(device: torch.device) -> list[int] | None:
    return torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
