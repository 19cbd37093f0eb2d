"""Defines one transformer layer: its weights, and its forward pass with keyed dropout."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch.recipes.hubert.config import SIZES, ModelConfig
from isobatch.recipes.hubert.network import dropout
from isobatch.recipes.hubert.network.attention import attend
from isobatch.recipes.hubert.network.dropout import DropoutMask

FEED_FORWARD_FACTOR = 4
"""How many times wider than the transformer its feed-forward layers are."""

# The numbers of the dropout sites decide the masks, so a change to them changes every result.
_SITES_PER_LAYER = 4
"""A layer's sites are two for attention's weights, one for attention's output and one for the feed-forward's."""


class Attention(nn.Module):
    """Holds the projections of self-attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.embedding_width
        self.num_heads = config.head_count
        self.dropout = config.attention_dropout
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.q_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)


class FeedForward(nn.Module):
    """Holds the two linear layers that follow attention. HuBERT drops nothing out between them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.embedding_width
        self.intermediate_dense = nn.Linear(width, FEED_FORWARD_FACTOR * width)
        self.intermediate_dropout = nn.Identity()
        self.output_dense = nn.Linear(FEED_FORWARD_FACTOR * width, width)
        self.output_dropout = nn.Dropout(config.dropout)


class Layer(nn.Module):
    """Runs the transformer layer at `index`, counting from 0.

    It is called as a module, so that the trainer can recompute it when memory is short.
    """

    keys_all_dropout = False
    """Whether attention's dropout is keyed even in 16 bits on a GPU, where the fused kernels are much faster."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.first_site = _SITES_PER_LAYER * (index + 1)
        self.is_compiled = config.compile
        self.layer_norm_first = SIZES[config.size].is_deep
        self.attention = Attention(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layer_norm = nn.LayerNorm(config.embedding_width)
        self.feed_forward = FeedForward(config)
        self.final_layer_norm = nn.LayerNorm(config.embedding_width)

    def forward(self, x: Tensor, bias: Tensor | None, keys: Tensor | None, wanted: Tensor | None) -> Tensor:
        """Return the layer's output. With `wanted`, only those frames go through what follows attention."""
        attention = self.attention
        attention_input = self.layer_norm(x) if self.layer_norm_first else x
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (projection(attention_input).unflatten(-1, (attention.num_heads, -1)) for projection in projections)
        is_fused = q.is_cuda and q.dtype.itemsize == 2 and not self.keys_all_dropout
        attended = attend(q, k, v, bias, keys, self.first_site, attention.dropout, is_fused).reshape(-1, x.size(-1))
        frames = x.flatten(0, 1)
        if keys is not None:
            keys = keys.flatten()
        if wanted is not None:
            frames = frames.index_select(0, wanted)
            attended = attended.index_select(0, wanted)
            if keys is not None:
                keys = keys[wanted]
        attention_mask = dropout.make_mask(keys, self.first_site + 2, x, self.dropout.p)
        feed_forward_mask = dropout.make_mask(keys, self.first_site + 3, x, self.feed_forward.output_dropout.p)
        after_attention = _compiled_after_attention() if self.is_compiled else _after_attention
        frames = after_attention(self, frames, attended, attention_mask, feed_forward_mask)
        return frames.view(x.shape) if wanted is None else frames


def _after_attention(
    layer: Layer, x: Tensor, attended: Tensor, attention_mask: DropoutMask | None, feed_forward_mask: DropoutMask | None
) -> Tensor:
    """Run the part of a layer that treats each frame alone: attention's output projection, then the feed-forward."""
    feed_forward = layer.feed_forward
    x = dropout.apply(layer.attention.out_proj(attended), attention_mask, residual=x)
    if layer.layer_norm_first:
        hidden = layer.final_layer_norm(x)
    else:
        x = layer.layer_norm(x)
        hidden = x
    hidden = functional.gelu(feed_forward.intermediate_dense(hidden))
    x = dropout.apply(feed_forward.output_dense(hidden), feed_forward_mask, residual=x)
    return x if layer.layer_norm_first else layer.final_layer_norm(x)


@cache
def _compiled_after_attention() -> Any:
    return torch.compile(_after_attention, dynamic=True)
