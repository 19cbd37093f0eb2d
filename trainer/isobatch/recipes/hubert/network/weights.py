"""Builds torchaudio's `HuBERTPretrainModel`, loads its encoder from a checkpoint, and exports that encoder.

The recipe keeps its weights in that class, so that they load wherever it is used.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchaudio.models import hubert_pretrain_model

from isobatch.errors import UsageError
from isobatch.files import atomic_write
from isobatch.recipes.hubert.config import SIZES, MaskConfig, ModelConfig

CHECKPOINT_KEY = "hubert"
"""The entry of a checkpoint that holds the `ModelConfig`."""

_SMALL_EXTRACTOR = [(32, 80, 40), (32, 3, 2), (32, 2, 2), (32, 2, 2)]
"""The small extractor's channels, kernel and stride by layer. It sees 400 samples and moves by 320, as all do.

Its first stride is longer, so that a CPU can afford it.
"""
_PROJECTION_WEIGHT = "encoder.feature_projection.projection.weight"
"""A weight that every encoder has, by which it is found in a checkpoint."""


def encoder_arguments(model: ModelConfig) -> dict[str, Any]:
    """Return the arguments for torchaudio's `wav2vec2_model`."""
    size = SIZES[model.size]
    width = model.embedding_width
    is_small = model.size == "small"
    return {
        "extractor_mode": "layer_norm" if size.is_deep else "group_norm",
        "extractor_conv_layer_config": _SMALL_EXTRACTOR if is_small else None,
        "extractor_conv_bias": False,
        "encoder_embed_dim": width,
        "encoder_projection_dropout": model.dropout,
        "encoder_pos_conv_kernel": 16 if is_small else 128,
        "encoder_pos_conv_groups": size.position_groups,
        "encoder_num_layers": model.layer_count,
        "encoder_num_heads": model.head_count,
        "encoder_attention_dropout": model.attention_dropout,
        "encoder_ff_interm_features": 4 * width,
        "encoder_ff_interm_dropout": 0.0,
        "encoder_dropout": model.dropout,
        "encoder_layer_norm_first": size.is_deep,
        "encoder_layer_drop": model.layer_drop,
    }


def stock_model(model: ModelConfig, clusters: int) -> Any:
    """Return torchaudio's model as it comes. Its own masking has the paper's settings, and the recipe never uses it."""
    size = SIZES[model.size]
    mask = MaskConfig()
    return hubert_pretrain_model(
        **encoder_arguments(model),
        mask_prob=mask.prob,
        mask_selection="static",
        mask_other=0.0,
        mask_length=mask.length,
        no_mask_overlap=False,
        mask_min_space=1,
        mask_channel_prob=mask.channel_prob,
        mask_channel_selection="static",
        mask_channel_other=0.0,
        mask_channel_length=mask.channel_length,
        no_mask_channel_overlap=False,
        mask_channel_min_space=1,
        skip_masked=False,
        skip_nomask=False,
        num_classes=clusters,
        final_dim=model.final_width or size.final_width,
        feature_grad_mult=None if size.is_deep else 0.1,
    )


def initial_model(config: ModelConfig, clusters: int) -> Any:
    """Return the model that training starts from.

    The small size starts from other weights than the stock ones, since it must learn in a few hundred updates.
    """
    model = stock_model(config, clusters)
    if config.size == "small":
        # The stock label embeddings are all positive, so their cosines start out alike, and take long to part.
        nn.init.normal_(model.logit_generator.label_embeddings, std=0.05)
        nn.init.normal_(model.mask_generator.mask_embedding, std=0.05)
        linear_std = 0.02 * (SIZES["base"].width / config.embedding_width) ** 0.5  # The stock 0.02 suits Base's width.
        for layer in model.wav2vec2.encoder.transformer.layers.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=linear_std)
    return model


def load_encoder(path: Path) -> tuple[Any, ModelConfig]:
    """Return torchaudio's `Wav2Vec2Model` in eval mode, and its size.

    `path` is a checkpoint of this recipe or of torchaudio's, or a state dict. Anything else raises `UsageError`.
    """
    fix = "Give a checkpoint from `sweep best --checkpoint`, or a state dict of torchaudio's HuBERT."
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except (RuntimeError, pickle.UnpicklingError):
        raise UsageError(f"{path} is not a file of tensors and plain values. {fix}") from None
    weights = _encoder_weights(saved)
    if weights is None:
        raise UsageError(f"{path} holds no HuBERT encoder. {fix}")
    if CHECKPOINT_KEY in saved:
        config = ModelConfig.model_validate(saved[CHECKPOINT_KEY]["model"])
    else:
        config = _infer_config(weights)
    with torch.random.fork_rng(devices=[]):
        encoder = stock_model(config, clusters=2).wav2vec2
    without_output_head = {name: value for name, value in weights.items() if not name.startswith("aux.")}
    try:
        encoder.load_state_dict(without_output_head)
    except RuntimeError:
        raise UsageError(f"The encoder in {path} has none of HuBERT's sizes. {fix}") from None
    return encoder.eval(), config


def export(checkpoint: Path, target: Path) -> str:
    """Write a checkpoint's encoder to a new file as a state dict. Returns the call that makes a model to load it."""
    if target.exists():
        raise UsageError(f"{target} already exists, and was left as it is. Give the name of a new file.")
    encoder, config = load_encoder(checkpoint)
    try:
        with atomic_write(target) as file:
            torch.save(encoder.state_dict(), file)
    except (OSError, RuntimeError):
        raise UsageError(f"Cannot write {target}. Give a path in a folder with room.") from None
    return _constructor_call(config)


def _encoder_weights(saved: Any) -> dict[str, Any] | None:
    """Return the encoder's weights under their own names, wherever a file nests them, or None if it has none."""
    state_dict = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
    for key in map(str, state_dict):
        if key.endswith(_PROJECTION_WEIGHT):
            prefix = key.removesuffix(_PROJECTION_WEIGHT)
            return {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
    return None


def _infer_config(weights: dict[str, Any]) -> ModelConfig:
    """Return the size that has these weights' width, or else Base, with their number of layers."""
    size_by_width = {size.width: name for name, size in SIZES.items()}
    size_name = size_by_width.get(len(weights[_PROJECTION_WEIGHT]), "base")
    layer_numbers = set()
    for name in weights:
        if match := re.match(r"encoder\.transformer\.layers\.(\d+)", name):
            layer_numbers.add(match[1])
    return ModelConfig.model_validate({"size": size_name, "layers": len(layer_numbers) or None})


def _constructor_call(config: ModelConfig) -> str:
    """Return the Python code that makes torchaudio's encoder of this size."""
    size = SIZES[config.size]
    dimensions = (config.embedding_width, config.layer_count, config.head_count)
    if config.size != "small" and dimensions == (size.width, size.layers, size.heads):
        return f"torchaudio.models.hubert_{config.size}()"
    arguments = ", ".join(f"{name}={value!r}" for name, value in encoder_arguments(config).items())
    return f"torchaudio.models.wav2vec2_model({arguments}, aux_num_out=None)"
