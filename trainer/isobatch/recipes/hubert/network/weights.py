"""The encoder in a checkpoint: loading it, and writing it out for torchaudio.

torchaudio's `HuBERTPretrainModel`, which holds our weights so that they load wherever that class is used.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchaudio.models import hubert_pretrain_model

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import SIZES, MaskConfig, ModelConfig

# It sees 400 samples and moves by 320, as the others do. It takes longer first strides, which a CPU can afford.
_SMALL_EXTRACTOR = [(32, 80, 40), (32, 3, 2), (32, 2, 2), (32, 2, 2)]
SECTION = "hubert"
"""Of our checkpoints, which holds the model's parameters."""

_PROJECTION = "encoder.feature_projection.projection.weight"


def encoder_arguments(model: ModelConfig) -> dict[str, Any]:
    """For torchaudio's `wav2vec2_model`."""
    size, width, is_small = SIZES[model.size], model.embedding_width, model.size == "small"
    return {
        "extractor_mode": "layer_norm" if size.is_deep else "group_norm",
        "extractor_conv_layer_config": _SMALL_EXTRACTOR if is_small else None,
        "extractor_conv_bias": False,
        "encoder_embed_dim": width,
        "encoder_projection_dropout": model.dropout,
        "encoder_pos_conv_kernel": 16 if is_small else 128,
        "encoder_pos_conv_groups": size.position_groups,
        "encoder_num_layers": model.layers or size.layers,
        "encoder_num_heads": model.heads or size.heads,
        "encoder_attention_dropout": model.attention_dropout,
        "encoder_ff_interm_features": 4 * width,
        "encoder_ff_interm_dropout": 0.0,
        "encoder_dropout": model.dropout,
        "encoder_layer_norm_first": size.is_deep,
        "encoder_layer_drop": model.layer_drop,
    }


def stock_model(model: ModelConfig, clusters: int) -> Any:
    """Its own masking is never used, and has the paper's settings."""
    size, mask = SIZES[model.size], MaskConfig()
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
    """The small size starts from other weights than the stock ones, since it must learn in a few hundred updates."""
    model = stock_model(config, clusters)
    if config.size == "small":
        # The stock label embeddings are all positive, so their cosines start out alike, and take long to part.
        nn.init.normal_(model.logit_generator.label_embeddings, std=0.05)
        nn.init.normal_(model.mask_generator.mask_embedding, std=0.05)
        for layer in model.wav2vec2.encoder.transformer.layers.modules():
            if isinstance(layer, nn.Linear):  # the stock 0.02 suits a width of 768
                nn.init.normal_(layer.weight, std=0.02 * (SIZES["base"].width / config.embedding_width) ** 0.5)
    return model


def load_encoder(path: Path) -> tuple[Any, ModelConfig]:
    """torchaudio's `Wav2Vec2Model`, from a checkpoint of ours or of torchaudio's recipe, or from a state dict."""
    fix = "Give a checkpoint from `sweep best --checkpoint`, or a state dict of torchaudio's HuBERT."
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except (RuntimeError, pickle.UnpicklingError):
        raise UsageError(f"{path} is not a file of tensors and plain values. {fix}") from None
    weights = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
    prefix = next((name.removesuffix(_PROJECTION) for name in map(str, weights) if name.endswith(_PROJECTION)), None)
    if prefix is None:
        raise UsageError(f"{path} holds no HuBERT encoder. {fix}")
    weights = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    config = ModelConfig.model_validate(saved[SECTION]["model"]) if SECTION in saved else _inferred(weights)
    with torch.random.fork_rng(devices=[]):
        encoder = stock_model(config, 2).wav2vec2
    try:
        encoder.load_state_dict({name: value for name, value in weights.items() if not name.startswith("aux.")})
    except RuntimeError:
        raise UsageError(f"The encoder in {path} has none of HuBERT's sizes. {fix}") from None
    return encoder.eval(), config


def export(checkpoint: Path, target: Path) -> str:
    """Returns the call that makes a model to load it into."""
    if target.exists():
        raise UsageError(f"{target} already exists, and was left as it is. Give the name of a new file.")
    (encoder, config), draft = load_encoder(checkpoint), target.with_name(f"{target.name}.part")
    try:
        with draft.open("wb") as file:
            torch.save(encoder.state_dict(), file)
        draft.replace(target)
    except (OSError, RuntimeError):
        draft.unlink(missing_ok=True)
        raise UsageError(f"Cannot write {target}. Give a path in a folder with room.") from None
    size = SIZES[config.size]
    own = (config.embedding_width, config.layers or size.layers, config.heads or size.heads)
    if config.size == "small" or own != (size.width, size.layers, size.heads):
        arguments = ", ".join(f"{name}={value!r}" for name, value in encoder_arguments(config).items())
        return f"torchaudio.models.wav2vec2_model({arguments}, aux_num_out=None)"
    return f"torchaudio.models.hubert_{config.size}()"


def _inferred(weights: dict[str, Any]) -> ModelConfig:
    size = next((name for name, size in SIZES.items() if size.width == len(weights[_PROJECTION])), "base")
    layers = {found[1] for name in weights if (found := re.match(r"encoder\.transformer\.layers\.(\d+)", name))}
    return ModelConfig.model_validate({"size": size, "layers": len(layers) or None})
