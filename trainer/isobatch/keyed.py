"""Makes each dropout mask a hash of the example, the call and the position, so no split, padding or device changes it.

A user's pickled module refers to `_name_next_call` and to the attribute that holds the seed, so both keep their names.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch import _compat
from isobatch.errors import UsageError

M = TypeVar("M", bound=nn.Module)

_SEED_ATTRIBUTE = "_isobatch_dropout_seed"
_LOW_32_BITS = 0xFFFFFFFF
_plain_dropout = functional.dropout
_plain_attention = functional.scaled_dot_product_attention
_active: list["_KeyedDropout"] = []
"""The dropout of the micro-batch that is running, or nothing."""


def keyed_dropout(module: M, seed: int | None = None) -> M:
    """Make dropout in a batch-first module the same however `isobatch.Trainer` cuts the batch, and return the module.

    It covers `nn.Dropout`, `F.dropout` and attention dropout. `seed` defaults to torch's current seed.
    """
    setattr(module, _SEED_ATTRIBUTE, (torch.initial_seed() if seed is None else seed) & _LOW_32_BITS)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Dropout):
            layer.register_forward_pre_hook(partial(_name_next_call, name))
    return module


def seed_of(module: nn.Module) -> int | None:
    """Return the seed that `keyed_dropout` gave the module or a part of it, or None if it was never called."""
    seeds = (vars(layer)[_SEED_ATTRIBUTE] for layer in module.modules() if _SEED_ATTRIBUTE in vars(layer))
    return next(seeds, None)


def mix(key: Any, value: Any) -> Any:
    """Return a 32-bit hash of two integers or int64 tensors. No product exceeds 63 bits, so every device agrees."""
    mixed = (key * 0x3C6EF35F + (value & _LOW_32_BITS) + 0x7F4A7C15) & _LOW_32_BITS
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        mixed = ((mixed ^ (mixed >> 15)) * multiplier) & _LOW_32_BITS
    return mixed ^ (mixed >> 15)


def keep_mask(keys: Tensor, shape: torch.Size, p: float) -> Tensor:
    """Return a mask that is True with probability 1 - p. An element depends only on its row's key and its position."""
    leading_hashes = keys  # There will be one for each position in all dimensions but the last.
    for length in shape[1:-1]:
        leading_hashes = mix(leading_hashes[..., None], torch.arange(length, device=keys.device))
    columns = shape[-1] if len(shape) > 1 else 1
    column_hashes = mix(len(shape), torch.arange(columns, device=keys.device))
    # This is multiply-shift hashing: the high bits of a wrapped product of two odd numbers are uniform. It takes only
    # one operation of the mask's full size.
    products = (leading_hashes[..., None] | 1).to(torch.int32) * (column_hashes | 1).to(torch.int32)
    threshold = min(round(p * 2**32), _LOW_32_BITS) - 2**31
    return torch.ge(products, threshold).view(shape)


@contextmanager
def examples(keys: Tensor) -> Iterator[None]:
    """Key dropout by `keys`, a 32-bit integer per row. Inside another such block, replace that block's keys."""
    if _active:
        _active[0].keys = keys
        yield
        return
    keyed = _KeyedDropout(keys)
    _active.append(keyed)
    # Replacing the functions reaches what a torch function mode cannot: the inside of nn.MultiheadAttention, and
    # layers that activation checkpointing runs again during backward.
    _compat.replace_dropout_functions(keyed.dropout, keyed.attention)
    try:
        yield
    finally:
        _compat.replace_dropout_functions(_plain_dropout, _plain_attention)
        _active.clear()


def _name_next_call(name: str, layer: nn.Module, inputs: Any) -> None:
    """Record the name of the `nn.Dropout` that is about to call `F.dropout`."""
    if _active:
        _active[0].next_layer_name = name


class _KeyedDropout:
    """Stands in for torch's dropout and attention functions during one micro-batch.

    Calls are numbered per layer, so a loop over time does not change the masks of later layers.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self.next_layer_name = ""
        """The `nn.Dropout` that makes the next call, or "" if that comes from other code."""
        self._calls: Counter[str] = Counter()
        self._salts: dict[int, int] = {}

    def dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Do what `F.dropout` does, with a keyed mask. Raises `UsageError` if the tensor cannot be batch-first."""
        layer_name = self.next_layer_name
        self.next_layer_name = ""
        if not training or not 0 < p < 1 or not input.numel():
            return _plain_dropout(input, p, training, inplace)
        rows = len(self.keys)
        if not input.ndim or len(input) % rows:
            raise UsageError(
                f"Keyed dropout needs batch-first tensors, but {layer_name or 'F.dropout'} got shape "
                f"{tuple(input.shape)} in a micro-batch of {rows} rows. "
                "Put the examples in the first dimension (batch_first=True)."
            )
        shape = input.shape
        if len(input) != rows:  # Another dimension, such as the attention heads, is folded into the first.
            shape = torch.Size([rows, len(input) // rows, *input.shape[1:]])
        keys = mix(self.keys.to(input.device), self._salt(layer_name))
        keep = keep_mask(keys, shape, p).view(input.shape)
        masked = input.mul_(keep) if inplace else input * keep
        return masked.mul_(1 / (1 - p))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Do what `F.scaled_dot_product_attention` does. With dropout it is written out, as kernels draw their own."""
        if not dropout_p:
            return _plain_attention(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
        if enable_gqa:
            heads = query.size(-3)
            key = key.repeat_interleave(heads // key.size(-3), -3)
            value = value.repeat_interleave(heads // value.size(-3), -3)
        if scale is None:
            scale = query.size(-1) ** -0.5
        scores = (query * scale) @ key.transpose(-2, -1)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is None:
            return self.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
        bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
        fully_masked = bias.isneginf().all(-1, keepdim=True)  # Such a query gives zeros, as it does in the kernels.
        weights = scores.add_(bias.masked_fill(fully_masked, 0.0)).softmax(-1)
        output = self.dropout(weights, dropout_p).to(value.dtype) @ value
        return output.masked_fill(fully_masked, 0.0)

    def _salt(self, layer_name: str) -> int:
        """Return a hash of the layer's name and the number of this call among the layer's."""
        # Activation checkpointing restores the generator before it repeats a call, so a repeat draws the same id.
        call_id = int(torch.randint(2**62, (), device="cpu"))
        if call_id not in self._salts:
            self._calls[layer_name] += 1
            self._salts[call_id] = mix(zlib.crc32(layer_name.encode()), self._calls[layer_name])
        return self._salts[call_id]
