"""Runs a trained encoder on one clip, for the features that HuBERT's second iteration clusters.

It calls torch's own convolutions and norms. The faster ones of `extractor.py` round differently, which would move
frames that lie between two clusters, and so change the fingerprint of a sweep's labels.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from isobatch.recipes.hubert.network.model import SpeechEncoder


def layer_output(encoder: SpeechEncoder, samples: Tensor, layer_number: int) -> Tensor:
    """Return a layer's output as frames x width, with no masks and no dropout. Layers count from 1."""
    projection = encoder.encoder.feature_projection
    transformer = encoder.encoder.transformer
    features = _extract_features(encoder.feature_extractor, samples)
    x: Tensor = projection.projection(projection.layer_norm(features))
    positions = transformer.pos_conv_embed.conv(x.mT)[..., : x.size(1)]
    x = x + functional.gelu(positions).mT
    if transformer.norm_comes_first:
        x = transformer.layer_norm(x)
    for layer in list(transformer.layers)[:layer_number]:
        x = layer(x, bias=None, keys=None, wanted=None)
    return x[0]


def _extract_features(extractor: Any, samples: Tensor) -> Tensor:
    """Return the extractor's output as 1 x frames x channels."""
    x = samples[None, None]
    for layer in extractor.conv_layers:
        x = layer.conv(x)
        if isinstance(layer.layer_norm, nn.GroupNorm):
            x = layer.layer_norm(x)
        elif isinstance(layer.layer_norm, nn.LayerNorm):
            x = layer.layer_norm(x.mT).mT
        x = functional.gelu(x)
    return x.mT
