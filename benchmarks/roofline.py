"""Estimates the time that CUDA operators would take, from their bytes and FLOPs, on the simulated device.

Each takes the longest of three times: to move its tensors, to do its arithmetic, and to start a kernel. Large ones are
not computed, so their results are arbitrary. The host's own time is left out.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


class Rates(NamedTuple):
    """Holds what a card reaches in practice, each second."""

    bytes: float
    flops_in_32_bits: float
    flops_in_16_bits: float


CARDS = {"A100": Rates(1.6e12, 17e12, 220e12), "H100": Rates(2.7e12, 45e12, 650e12)}
KERNEL_SECONDS = 3e-6
ATTENTION_SLOWDOWN = 2
"""Fused attention is taken to reach half the rate of a matrix product."""
MAX_COMPUTED_ELEMENTS = 2**16
OUT_OF_PLACE = {aten.addmm_: aten.addmm, aten.baddbmm_: aten.baddbmm}


class Roofline(TorchDispatchMode):
    """Adds up `seconds` by card. With `skips_draws`, random operators are left to whatever stands in for them."""

    def __init__(self, skips_draws=False):
        super().__init__()
        self.seconds = Counter()
        self.skips_draws = skips_draws

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        is_free = operator.is_view or "empty" in str(operator) or operator is aten._unsafe_view.default
        is_keyed = self.skips_draws and operator is aten.native_dropout.default
        if is_free or is_keyed or not any(tensor.is_cuda for tensor in inputs):
            return operator(*args, **kwargs)
        result = run_for_shapes(operator, args, kwargs)
        outputs = tensors_in(result)

        packet = OUT_OF_PLACE.get(operator.overloadpacket, operator.overloadpacket)
        flops = flop_registry[packet](*args, **kwargs, out_val=result) if packet in flop_registry else 0
        if "attention" in str(operator):
            flops *= ATTENTION_SLOWDOWN
        if operator is aten.convolution_backward.default:  # Torch's formula leaves out the groups.
            gradient, _, weight = args[:3]
            flops = 2 * gradient.numel() * weight[0].numel() * sum(args[-1][:2])
        if "out" in kwargs:
            inputs = tensors_in(args)
        if not outputs:  # An optimizer's kernel writes in place about as much as it reads.
            outputs = tensors_in(args[0])
        moved_bytes = sum(map(stored_bytes, [*inputs, *outputs]))
        for name, rates in CARDS.items():
            flop_rate = rates.flops_in_16_bits if inputs and inputs[0].element_size() == 2 else rates.flops_in_32_bits
            self.seconds[name] += max(moved_bytes / rates.bytes, flops / flop_rate, KERNEL_SECONDS)
        return result


def run_for_shapes(operator, args, kwargs):
    """Return tensors like the operator's results. They are computed only if they are small, or depend on values."""
    originals = {}

    def to_meta(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def to_device(meta):
        if id(meta) in originals:
            return originals[id(meta)]
        tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cuda")
        return tensor.zero_() if tensor.dtype == torch.int64 else tensor  # It may be used as an index.

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = "meta"
    try:
        result = operator(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):
        return operator(*args, **kwargs)
    if all(tensor.numel() <= MAX_COMPUTED_ELEMENTS for tensor in tensors_in((args, kwargs, result))):
        return operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, to_device, result)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def stored_bytes(tensor):
    """Return the tensor's size, with an axis that is broadcast counted once."""
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(lengths).numel() * tensor.element_size()
