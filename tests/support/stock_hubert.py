"""Builds torchaudio's HuBERT, which is the reference for the recipe's tests and benchmarks."""

from torchaudio.models import hubert_pretrain_model

from isobatch.recipes.hubert.config import SIZES
from isobatch.recipes.hubert.network.weights import encoder_arguments

MASKING = {
    "mask_prob": 0.8,
    "mask_selection": "static",
    "mask_other": 0.0,
    "mask_length": 10,
    "no_mask_overlap": False,
    "mask_min_space": 1,
    "mask_channel_prob": 0.0,
    "mask_channel_selection": "static",
    "mask_channel_other": 0.0,
    "mask_channel_length": 10,
    "no_mask_channel_overlap": False,
    "mask_channel_min_space": 1,
    "skip_masked": False,
    "skip_nomask": False,
}
"""The paper's settings."""


def stock_model(config, clusters):
    """Return torchaudio's model in the size of a `ModelConfig`."""
    size = SIZES[config.size]
    return hubert_pretrain_model(
        **encoder_arguments(config),
        **MASKING,
        num_classes=clusters,
        final_dim=config.final_width or size.final_width,
        feature_grad_mult=None if size.is_deep else 0.1,
    )
