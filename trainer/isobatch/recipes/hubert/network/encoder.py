"""Runs the transformer, from a batch on the host to the logits of chosen frames.

Whatever steers the computation is read on the host, so nothing here waits for the device.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isobatch.keyed import mix
from isobatch.recipes.hubert.batch import NO_LAYER_DROP, SpeechBatch
from isobatch.recipes.hubert.network import dropout
from isobatch.recipes.hubert.network.extractor import extract_features, is_autocast
from isobatch.recipes.hubert.network.model import PretrainingModel, Transformer
from isobatch.transfer import to_device

_TEMPERATURE = 0.1

# The numbers of the dropout sites decide the masks, so a change to them changes every result.
_PROJECTION_SITE = 0
_TRANSFORMER_INPUT_SITE = 1


def encode(model: PretrainingModel, batch: SpeechBatch, wanted: Tensor) -> tuple[Tensor, Tensor]:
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
        features = _ScaleGradient.apply(features, model.feature_grad_mult)
    penalty = _mean_squares(features, padding, frames)

    x = projection.projection(projection.layer_norm(features))
    x = dropout.apply(x, dropout.make_mask(keys, _PROJECTION_SITE, x, projection.dropout.p))
    x = torch.where(to_device(batch.masked, device)[..., None], model.mask_generator.mask_embedding.to(x.dtype), x)
    if padding is not None or batch.masked_channels.any():
        x = x * (to_device(is_real, device)[..., None] & to_device(~batch.masked_channels, device)[:, None])

    x = x + _position_embeddings(transformer.pos_conv_embed.conv, x)
    if transformer.norm_comes_first:
        x = transformer.layer_norm(x)
    x = dropout.apply(x, dropout.make_mask(keys, _TRANSFORMER_INPUT_SITE, x, transformer.dropout.p))
    bias = None if padding is None else torch.where(padding, -math.inf, 0.0)
    layers = _layers_to_run(transformer, batch)
    for layer in layers:
        x = layer(x, bias, keys, wanted if layer is layers[-1] else None)
    if not layers:
        x = x.flatten(0, 1).index_select(0, wanted)
    if not transformer.norm_comes_first:
        x = transformer.layer_norm(x)
    return x, penalty


def logits(model: PretrainingModel, frames: Tensor) -> Tensor:
    """Return the frames' cosine similarities to the label embeddings, over the temperature, in float32 or wider."""
    generator = model.logit_generator
    dtype = torch.promote_types(generator.label_embeddings.dtype, torch.float32)
    projected = functional.normalize(generator.final_proj(frames).to(dtype), dim=-1)
    embeddings = functional.normalize(generator.label_embeddings.to(dtype), dim=-1) / _TEMPERATURE
    with torch.autocast(frames.device.type, enabled=False) if is_autocast(frames) else nullcontext():
        return projected @ embeddings.T


class _ScaleGradient(torch.autograd.Function):
    """Returns its input as it is, and multiplies the gradient by a factor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.factor * grad_output, None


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


def _layers_to_run(transformer: Transformer, batch: SpeechBatch) -> list[Any]:
    """Apply layer drop. It is drawn once per update, so all its micro-batches and ranks train the same layers."""
    layers = list(transformer.layers)
    if not (transformer.training and transformer.layer_drop):
        return layers
    update_key = int(batch.update_keys[0])
    if update_key == NO_LAYER_DROP:
        return layers
    threshold = transformer.layer_drop * 2**32
    return [layer for index, layer in enumerate(layers) if mix(update_key, -1 - index) >= threshold]
