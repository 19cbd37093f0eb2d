"""Finds a module's widest output layer, such as a language model's, and computes it in chunks if it is too large.

Cutting the call does not help there, since the parts' logits would be joined, and so would their gradient.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from isobatch import _compat
from isobatch.calls.call import Call
from isobatch.calls.large_output.linear import linear_in_chunks
from isobatch.calls.state import CallState
from isobatch.layers.splitter import RunStepAgain
from isobatch.memory import Memory, total_bytes, trained
from isobatch.patching import replaced
from isobatch.step.observer import Observer

_COPIES_OF_OUTPUT = 5
"""How many tensors of the output's size a loop holds at once: the last output, a softmax and their gradients."""
_COPIES_OF_WEIGHTS = 3
"""The gradients, and Adam's two moments."""
_MIN_ROOM_SHARE = 0.1


class WidestLayer:
    """Looks after that layer during one pass of a call."""

    def __init__(self, call: Call, state: CallState, memory: Memory, observer: Observer) -> None:
        self._state = state
        self._observer = observer
        self._layer = _find_output_layer(call.layers)
        if self._layer is not None:
            weight_bytes = total_bytes(call.parameters) + _COPIES_OF_WEIGHTS * total_bytes(trained(call.parameters))
            capacity = memory.capacity()
            self._max_bytes = int(max(capacity - weight_bytes, _MIN_ROOM_SHARE * capacity) / _COPIES_OF_OUTPUT)

    def active(self) -> AbstractContextManager[None]:
        """Compute the layer in chunks in the block, if need be. It raises `RunStepAgain` if parts are in the way."""
        return nullcontext() if self._layer is None else replaced(self._layer, "forward", self._forward)

    def must_be_called_outside_parts(self, layer: nn.Module) -> bool:
        """Return whether that layer holds the widest one, whose output is too large to be joined."""
        return self._state.chunks_output and any(each is self._layer for each in layer.modules())

    def _forward(self, input: Tensor) -> Tensor:
        layer = self._layer
        assert layer is not None
        if not (torch.compiler.is_compiling() or _compat.is_in_backward() or input.is_nested):
            share = self._observer.share_of_rows
            bytes_per_value = max(32, self._state.bits) // 8  # A loss under autocast works in 32 bits.
            whole_bytes = input.shape[:-1].numel() * layer.out_features * bytes_per_value / share
            if whole_bytes > self._max_bytes and not self._state.chunks_output:
                self._state.chunks_output = True
                if share < 1:
                    raise RunStepAgain
            if self._state.chunks_output and share == 1:
                return linear_in_chunks(input, layer.weight, layer.bias, self._max_bytes)
        return nn.functional.linear(input, layer.weight, layer.bias)


def _find_output_layer(layers: Mapping[str, nn.Module]) -> nn.Linear | None:
    """Return the linear layer that widens its input, and that comes last or has an output for each embedding."""
    with_weights = [layer for layer in layers.values() if _compat.own_parameters([layer])]
    vocabularies = {layer.num_embeddings for layer in with_weights if isinstance(layer, nn.Embedding)}
    candidates = [
        layer
        for layer in with_weights
        if isinstance(layer, nn.Linear) and (layer is with_weights[-1] or layer.out_features in vocabularies)
    ]
    widest = max(reversed(candidates), key=lambda layer: layer.out_features, default=None)
    if widest is None or widest.out_features < 2 * widest.in_features:
        return None
    return widest if type(widest).forward is nn.Linear.forward and "forward" not in vars(widest) else None
