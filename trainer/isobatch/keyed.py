"""Dropout whose mask is a hash of (example, call, position), and so depends on neither split, padding nor device."""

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

from isobatch.errors import UsageError

M = TypeVar("M", bound=nn.Module)

_SEED = "_isobatch_dropout_seed"
_LOW = 0xFFFFFFFF
_plain_dropout = functional.dropout
_plain_attention = functional.scaled_dot_product_attention
_scopes: list["_Scope"] = []


def keyed_dropout(module: M, seed: int | None = None) -> M:
    """Make dropout in a batch-first module the same however `isobatch.Trainer` cuts the batch, and return the module.

    It covers `nn.Dropout`, `F.dropout` and attention dropout. `seed` defaults to torch's current seed.
    """
    setattr(module, _SEED, (torch.initial_seed() if seed is None else seed) & _LOW)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Dropout):
            layer.register_forward_pre_hook(partial(_name_next_call, name))
    return module


def seed_of(module: nn.Module) -> int | None:
    """The seed that `keyed_dropout` gave the module or a part of it; None if it was never called."""
    return next((vars(layer)[_SEED] for layer in module.modules() if _SEED in vars(layer)), None)


def mix(key: Any, value: Any) -> Any:
    """A 32-bit hash of two integers or int64 tensors. No product exceeds 63 bits, so every device agrees."""
    mixed = (key * 0x3C6EF35F + (value & _LOW) + 0x7F4A7C15) & _LOW
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        mixed = ((mixed ^ (mixed >> 15)) * multiplier) & _LOW
    return mixed ^ (mixed >> 15)


def keep_mask(keys: Tensor, shape: torch.Size, p: float) -> Tensor:
    """True with probability 1 - p. An element depends only on its row's key and its own coordinates."""
    lines = keys
    for length in shape[1:-1]:
        lines = mix(lines[..., None], torch.arange(length, device=keys.device))
    columns = mix(len(shape), torch.arange(shape[-1] if len(shape) > 1 else 1, device=keys.device))
    # Multiply-shift hashing: the high bits of a wrapped product of two odd numbers, one full-size operation.
    products = (lines[..., None] | 1).to(torch.int32) * (columns | 1).to(torch.int32)
    return torch.ge(products, min(round(p * 2**32), _LOW) - 2**31).view(shape)


@contextmanager
def examples(keys: Tensor) -> Iterator[None]:
    """Key dropout by `keys`, a 32-bit integer per row. Inside another such block, replace that block's keys."""
    if _scopes:
        _scopes[0].keys = keys
        yield
        return
    scope = _Scope(keys)
    _scopes.append(scope)
    # Replacing the functions reaches what a torch function mode cannot: the inside of nn.MultiheadAttention, and
    # layers that activation checkpointing runs again during backward.
    vars(functional).update(dropout=scope.dropout, scaled_dot_product_attention=scope.attention)
    try:
        yield
    finally:
        vars(functional).update(dropout=_plain_dropout, scaled_dot_product_attention=_plain_attention)
        _scopes.clear()


def _name_next_call(name: str, layer: nn.Module, inputs: Any) -> None:
    if _scopes:
        _scopes[0].site = name


class _Scope:
    """One micro-batch's dropout. Calls are numbered per layer, so a loop over time does not shift later layers."""

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self.site = ""
        self._calls: Counter[str] = Counter()
        self._salts: dict[int, int] = {}

    def dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        site, self.site = self.site, ""
        if not training or not 0 < p < 1 or not input.numel():
            return _plain_dropout(input, p, training, inplace)
        rows = len(self.keys)
        if not input.ndim or len(input) % rows:
            raise UsageError(
                f"Keyed dropout needs batch-first tensors, but {site or 'F.dropout'} got shape {tuple(input.shape)} "
                f"in a micro-batch of {rows} rows. Put the examples in the first dimension (batch_first=True)."
            )
        shape = input.shape if len(input) == rows else torch.Size([rows, len(input) // rows, *input.shape[1:]])
        keep = keep_mask(mix(self.keys.to(input.device), self._salt(site)), shape, p).view(input.shape)
        return (input.mul_(keep) if inplace else input * keep).mul_(1 / (1 - p))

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
        """The fused kernels draw their own dropout, so with dropout the attention is written out."""
        if not dropout_p:
            return _plain_attention(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
        if enable_gqa:
            key, value = (item.repeat_interleave(query.size(-3) // item.size(-3), -3) for item in (key, value))
        scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is None:
            return self.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
        bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
        blind = bias.isneginf().all(-1, keepdim=True)  # a query that may see nothing gives zeros, as in the kernels
        weights = scores.add_(bias.masked_fill(blind, 0.0)).softmax(-1)
        return (self.dropout(weights, dropout_p).to(value.dtype) @ value).masked_fill(blind, 0.0)

    def _salt(self, site: str) -> int:
        # Checkpointing restores the generator before it repeats a call, so the same ticket marks the same call.
        ticket = int(torch.randint(2**62, (), device="cpu"))
        if ticket not in self._salts:
            self._calls[site] += 1
            self._salts[ticket] = mix(zlib.crc32(site.encode()), self._calls[site])
        return self._salts[ticket]
