"""Draws the weights that training starts from.

For a given seed, they are those of torchaudio's `hubert_pretrain_model`, bit for bit, except in the small size. A
change to the order or the size of any draw changes every result.
"""

import torch
from torch import nn

from isobatch.recipes.hubert.config import SIZES, ModelConfig
from isobatch.recipes.hubert.network.model import ConvLayer, PretrainingModel, Transformer

_LINEAR_STD = 0.02
"""The standard deviation of the weights of the transformer's linear layers. It suits Base's width."""
_SMALL_EMBEDDING_STD = 0.05


def initial_model(config: ModelConfig, clusters: int) -> PretrainingModel:
    """Return a new model. Weights that are not drawn here keep what their module's constructor gave them."""
    model = PretrainingModel(config, clusters)
    for module in model.modules():
        if isinstance(module, ConvLayer):
            nn.init.kaiming_normal_(module.conv.weight)
    transformer = model.wav2vec2.encoder.transformer
    _skip_discarded_draws(transformer, config)
    _draw_linear_layers(transformer, _LINEAR_STD)
    nn.init.zeros_(transformer.pos_conv_embed.conv.get_parameter("bias"))
    if config.size == "small":
        _redraw_for_short_training(model, config)
    return model


def _skip_discarded_draws(transformer: Transformer, config: ModelConfig) -> None:
    """Advance the generator past the draws that torchaudio makes at this point, none of which stays in a weight."""
    torch.randn(transformer.pos_conv_embed.conv.weight.shape)
    attention_projections = 4 * config.layer_count
    for _ in range(attention_projections):
        torch.rand(config.embedding_width, config.embedding_width)


def _draw_linear_layers(transformer: Transformer, std: float) -> None:
    for module in transformer.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=std)
            nn.init.zeros_(module.bias)


def _redraw_for_short_training(model: PretrainingModel, config: ModelConfig) -> None:
    """Give the small size weights from which it learns in a few hundred updates."""
    # The usual label embeddings are all positive, so their cosines start out alike, and take long to part.
    nn.init.normal_(model.logit_generator.label_embeddings, std=_SMALL_EMBEDDING_STD)
    nn.init.normal_(model.mask_generator.mask_embedding, std=_SMALL_EMBEDDING_STD)
    width_ratio = SIZES["base"].width / config.embedding_width
    _draw_linear_layers(model.wav2vec2.encoder.transformer, _LINEAR_STD * width_ratio**0.5)
