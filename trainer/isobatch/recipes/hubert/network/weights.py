"""The encoder in a checkpoint: loading it, and writing it out for torchaudio."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import SIZES, ModelConfig
from isobatch.recipes.hubert.network.stock import encoder_arguments, stock_model

SECTION = "hubert"
"""Of our checkpoints, which holds the model's parameters."""

_PROJECTION = "encoder.feature_projection.projection.weight"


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
