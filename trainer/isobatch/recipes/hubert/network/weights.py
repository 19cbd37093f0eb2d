"""Loads the encoder from a checkpoint, and exports it as a state dict for torchaudio."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from isobatch.errors import UsageError
from isobatch.files import atomic_write
from isobatch.recipes.hubert.config import PAPER_EXTRACTOR, SIZES, ModelConfig
from isobatch.recipes.hubert.network.layer import FEED_FORWARD_FACTOR
from isobatch.recipes.hubert.network.model import SpeechEncoder

CHECKPOINT_KEY = "hubert"
"""The entry of a checkpoint that holds the `ModelConfig`."""

_PROJECTION_WEIGHT = "encoder.feature_projection.projection.weight"
"""A weight that every encoder has, by which it is found in a checkpoint."""


def encoder_arguments(model: ModelConfig) -> dict[str, Any]:
    """Return the arguments for torchaudio's `wav2vec2_model`."""
    size = SIZES[model.size]
    width = model.embedding_width
    return {
        "extractor_mode": "layer_norm" if size.is_deep else "group_norm",
        "extractor_conv_layer_config": None if size.extractor == PAPER_EXTRACTOR else list(size.extractor),
        "extractor_conv_bias": False,
        "encoder_embed_dim": width,
        "encoder_projection_dropout": model.dropout,
        "encoder_pos_conv_kernel": size.position_kernel,
        "encoder_pos_conv_groups": size.position_groups,
        "encoder_num_layers": model.layer_count,
        "encoder_num_heads": model.head_count,
        "encoder_attention_dropout": model.attention_dropout,
        "encoder_ff_interm_features": FEED_FORWARD_FACTOR * width,
        "encoder_ff_interm_dropout": 0.0,
        "encoder_dropout": model.dropout,
        "encoder_layer_norm_first": size.is_deep,
        "encoder_layer_drop": model.layer_drop,
    }


def load_encoder(path: Path) -> tuple[SpeechEncoder, ModelConfig]:
    """Return the encoder in eval mode and not compiled, and its size.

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
        encoder = SpeechEncoder(config.model_copy(update={"compile": False}))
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
