"""Runs the transformer, from a batch on the host to the logits of chosen frames.

Whatever steers the computation is read on the host, so nothing here waits for the device. `model` is always
torchaudio's `HuBERTPretrainModel`, after `convert_layers`.
"""

import math
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isobatch import _compat
from isobatch.keyed import mix
from isobatch.recipes.hubert.batch import NO_LAYER_DROP, SpeechBatch
from isobatch.recipes.hubert.network import dropout
from isobatch.recipes.hubert.network.attention import attend
from isobatch.recipes.hubert.network.dropout import DropoutMask
from isobatch.recipes.hubert.network.extractor import extract_features, is_autocast
from isobatch.transfer import to_device

EncoderLayer: Any = _compat.wav2vec2_encoder_layer()

_TEMPERATURE = 0.1

# The numbers of the dropout sites decide the masks, so a change to them changes every result.
_PROJECTION_SITE = 0
_TRANSFORMER_INPUT_SITE = 1
_SITES_PER_LAYER = 4
"""A layer's sites are two for attention's weights, one for attention's output and one for the feed-forward's."""


def encode(model: Any, batch: SpeechBatch, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the transformer's output at the `wanted` frames, and each row's mean squared feature.

    `wanted` is on the model's device, and indexes all rows' frames laid end to end, padding included.
    """
    device = wanted.device
    projection = model.wav2vec2.encoder.feature_projection
    transformer = model.wav2vec2.encoder.transformer
    is_real = batch.is_real
    frames = to_device(batch.frames, device)
    padding = None if is_real.all() else to_device(~is_real, device)
    keys = to_device(dropout.frame_keys(batch.keys, is_real.size(1)), device) if model.training else None

    features = extract_features(model.wav2vec2.feature_extractor, to_device(batch.waveforms, device), frames)
    if model.feature_grad_mult is not None:
        features = _compat.scale_gradient(features, model.feature_grad_mult)
    penalty = _mean_squares(features, padding, frames)

    x = projection.projection(projection.layer_norm(features))
    x = dropout.apply(x, dropout.make_mask(keys, _PROJECTION_SITE, x, projection.dropout.p))
    x = torch.where(to_device(batch.masked, device)[..., None], model.mask_generator.mask_embedding.to(x.dtype), x)
    if padding is not None or batch.masked_channels.any():
        x = x * (to_device(is_real, device)[..., None] & to_device(~batch.masked_channels, device)[:, None])

    # torchaudio's flag is the opposite of its layers': it is set if this norm comes before the layers, as in Base.
    norm_comes_first = transformer.layer_norm_first
    x = x + _position_embeddings(transformer.pos_conv_embed.conv, x)
    if norm_comes_first:
        x = transformer.layer_norm(x)
    x = dropout.apply(x, dropout.make_mask(keys, _TRANSFORMER_INPUT_SITE, x, transformer.dropout.p))
    bias = None if padding is None else torch.where(padding, -math.inf, 0.0)
    layers = _layers_to_run(transformer, batch)
    for layer in layers:
        x = layer(x, bias, keys, wanted if layer is layers[-1] else None)
    if not layers:
        x = x.flatten(0, 1).index_select(0, wanted)
    if not norm_comes_first:
        x = transformer.layer_norm(x)
    return x, penalty


def logits(model: Any, frames: Tensor) -> Tensor:
    """Return the frames' cosine similarities to the label embeddings, over the temperature, in float32 or wider."""
    generator = model.logit_generator
    dtype = torch.promote_types(generator.label_embeddings.dtype, torch.float32)
    projected = functional.normalize(generator.final_proj(frames).to(dtype), dim=-1)
    embeddings = functional.normalize(generator.label_embeddings.to(dtype), dim=-1) / _TEMPERATURE
    with torch.autocast(frames.device.type, enabled=False) if is_autocast(frames) else nullcontext():
        return projected @ embeddings.T


def convert_layers(model: Any, is_compiled: bool) -> Any:
    """Turn a stock model's layers into `Layer`s, in place, and return it. Its weights keep their names."""
    for index, layer in enumerate(model.wav2vec2.encoder.transformer.layers):
        layer.__class__ = Layer
        layer.first_site = _SITES_PER_LAYER * (index + 1)
        layer.is_compiled = is_compiled
    return model


class Layer(EncoderLayer):  # type: ignore[misc]
    """Runs one transformer layer with keyed dropout.

    It is called as a module, so that the trainer can recompute it when memory is short.
    """

    first_site: int
    is_compiled: bool
    keys_all_dropout = False
    """Whether attention's dropout is keyed even in 16 bits on a GPU, where the fused kernels are much faster."""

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
        feed_forward_mask = dropout.make_mask(keys, self.first_site + 3, x, self.dropout.p)
        after_attention = _compiled_after_attention() if self.is_compiled else _after_attention
        frames = after_attention(self, frames, attended, attention_mask, feed_forward_mask)
        return frames.view(x.shape) if wanted is None else frames


def _after_attention(
    layer: Any, x: Tensor, attended: Tensor, attention_mask: DropoutMask | None, feed_forward_mask: DropoutMask | None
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


def _mean_squares(features: Tensor, padding: Tensor | None, frames: Tensor) -> Tensor:
    """Return each row's mean squared feature, with its padding left out."""
    squares = features.to(torch.promote_types(features.dtype, torch.float32)).square().mean(-1)
    if padding is not None:
        squares = squares.masked_fill(padding, 0)
    return squares.sum(-1) / frames


def _position_embeddings(conv: Any, x: Tensor) -> Tensor:
    """Run the positional convolution as a 2-D one, which can take the channels last, as they already are."""
    image = x[:, None].permute(0, 3, 1, 2)
    weight = conv.weight[:, :, None]
    output = functional.conv2d(image, weight, conv.bias, padding=(0, *conv.padding), groups=conv.groups)
    return functional.gelu(output[:, :, 0, : x.size(1)].mT)


def _layers_to_run(transformer: Any, batch: SpeechBatch) -> list[Any]:
    """Apply layer drop. It is drawn once per update, so all its micro-batches and ranks train the same layers."""
    layers = list(transformer.layers)
    if not (transformer.training and transformer.layer_drop):
        return layers
    update_key = int(batch.update_keys[0])
    if update_key == NO_LAYER_DROP:
        return layers
    threshold = transformer.layer_drop * 2**32
    return [layer for index, layer in enumerate(layers) if mix(update_key, -1 - index) >= threshold]
