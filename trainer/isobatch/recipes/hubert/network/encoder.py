"""From a batch on the host to the logits of chosen frames.

Whatever steers the computation is read on the host, so nothing here waits for the device.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchaudio.models.wav2vec2.components import EncoderLayer, GradMultiply

from isobatch.keyed import mix
from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.network import attention as dropout
from isobatch.recipes.hubert.network.attention import attend
from isobatch.recipes.hubert.network.extractor import extract, is_autocast

_TEMPERATURE = 0.1
_SITES = 4
"""Of dropout, in each layer: two for attention's weights, its output, and the feed-forward's."""


@dataclass(frozen=True)
class _Mask:
    rows: Tensor
    columns: Tensor
    threshold: float
    scale: float


def _mask(keys: Tensor | None, site: int, x: Tensor, p: float) -> _Mask | None:
    if keys is None or not p:
        return None
    return _Mask(keys, dropout.column_keys(site, x.size(-1), x.device), dropout.threshold(p), 1 / (1 - p))


def _dropped(x: Tensor, mask: _Mask | None, onto: Tensor | None = None) -> Tensor:
    if mask is None:
        return x if onto is None else onto + x
    kept: Tensor = dropout.Drop.apply(x, mask.rows, mask.columns, mask.threshold)
    return kept * mask.scale if onto is None else torch.add(onto, kept, alpha=mask.scale)


class Layer(EncoderLayer):  # type: ignore[misc]
    """It is called as a module, so that the trainer can recompute it when memory is short."""

    site: int
    is_compiled: bool

    def forward(self, x: Tensor, bias: Tensor | None, keys: Tensor | None, wanted: Tensor | None) -> Tensor:
        """With `wanted`, only those frames come out, and only they go through what follows attention."""
        attention, inner = self.attention, self.layer_norm(x) if self.layer_norm_first else x
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (projection(inner).unflatten(-1, (attention.num_heads, -1)) for projection in projections)
        attended = attend(q, k, v, bias, keys, self.site, attention.dropout).reshape(-1, x.size(-1))
        flat, keys = x.flatten(0, 1), None if keys is None else keys.flatten()
        if wanted is not None:
            flat, attended = flat.index_select(0, wanted), attended.index_select(0, wanted)
            keys = None if keys is None else keys[wanted]
        masks = (_mask(keys, self.site + site, x, self.dropout.p) for site in (2, 3))
        flat = (_compiled() if self.is_compiled else _per_frame)(self, flat, attended, *masks)
        return flat.view(x.shape) if wanted is None else flat


def _per_frame(layer: Any, x: Tensor, attended: Tensor, first: _Mask | None, second: _Mask | None) -> Tensor:
    x, block = _dropped(layer.attention.out_proj(attended), first, onto=x), layer.feed_forward
    inner = layer.final_layer_norm(x) if layer.layer_norm_first else (x := layer.layer_norm(x))
    x = _dropped(block.output_dense(functional.gelu(block.intermediate_dense(inner))), second, onto=x)
    return x if layer.layer_norm_first else layer.final_layer_norm(x)


@cache
def _compiled() -> Any:
    return torch.compile(_per_frame, dynamic=True)


def adopt(model: Any, is_compiled: bool) -> Any:
    """Make a stock model's layers ours, in place. Its weights keep their names."""
    for index, layer in enumerate(model.wav2vec2.encoder.transformer.layers):
        layer.__class__, layer.site, layer.is_compiled = Layer, _SITES * (index + 1), is_compiled
    return model


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned a micro-batch at a time, since the whole batch is never copied."""
    return (
        tensor.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
    )


def encode(model: Any, batch: SpeechBatch, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The transformer's output at the `wanted` places among all rows' frames, and each row's mean squared feature."""
    encoder, device, real = model.wav2vec2.encoder, wanted.device, batch.real
    projection, transformer, frames = encoder.feature_projection, encoder.transformer, moved(batch.frames, device)
    padding = None if real.all() else moved(~real, device)
    keys = moved(dropout.frame_keys(batch.keys, real.size(1)), device) if model.training else None
    features = extract(model.wav2vec2.feature_extractor, moved(batch.waveforms, device), frames)
    if model.feature_grad_mult is not None:
        features = GradMultiply.apply(features, model.feature_grad_mult)
    squares = features.to(torch.promote_types(features.dtype, torch.float32)).square().mean(-1)
    penalty = (squares if padding is None else squares.masked_fill(padding, 0)).sum(-1) / frames
    x = projection.projection(projection.layer_norm(features))
    x = _dropped(x, _mask(keys, 0, x, projection.dropout.p))
    x = torch.where(moved(batch.masked, device)[..., None], model.mask_generator.mask_embedding.to(x.dtype), x)
    if padding is not None or batch.masked_channels.any():
        x = x * (moved(real, device)[..., None] & moved(~batch.masked_channels, device)[:, None])
    x = x + _positions(transformer.pos_conv_embed.conv, x)
    x = transformer.layer_norm(x) if transformer.layer_norm_first else x
    x = _dropped(x, _mask(keys, 1, x, transformer.dropout.p))
    bias = None if padding is None else torch.where(padding, -math.inf, 0.0)
    layers = _kept_layers(transformer, batch)
    for layer in layers:
        x = layer(x, bias, keys, wanted if layer is layers[-1] else None)
    x = x if layers else x.flatten(0, 1).index_select(0, wanted)
    return x if transformer.layer_norm_first else transformer.layer_norm(x), penalty


def logits(model: Any, frames: Tensor) -> Tensor:
    """Cosine similarities to the label embeddings, as one matrix product."""
    generator = model.logit_generator
    exact = torch.promote_types(generator.label_embeddings.dtype, torch.float32)
    projected = functional.normalize(generator.final_proj(frames).to(exact), dim=-1)
    labels = functional.normalize(generator.label_embeddings.to(exact), dim=-1) / _TEMPERATURE
    with torch.autocast(frames.device.type, enabled=False) if is_autocast(frames) else nullcontext():
        return projected @ labels.T


def _positions(conv: Any, x: Tensor) -> Tensor:
    """As a 2-D convolution, which can take the channels last, as they are."""
    image = x[:, None].permute(0, 3, 1, 2)
    found = functional.conv2d(image, conv.weight[:, :, None], conv.bias, padding=(0, *conv.padding), groups=conv.groups)
    return functional.gelu(found[:, :, 0, : x.size(1)].mT)


def _kept_layers(transformer: Any, batch: SpeechBatch) -> list[Any]:
    """Layer drop is drawn once per update, so all its micro-batches and ranks train the same layers."""
    key = int(batch.update_keys[0]) if transformer.training and transformer.layer_drop else -1
    return [
        layer
        for n, layer in enumerate(transformer.layers)
        if key < 0 or mix(key, -1 - n) >= transformer.layer_drop * 2**32
    ]
