"""torchaudio's HuBERT, run so that each row's result depends on no other row and on no padding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.models import hubert_pretrain_model
from torchaudio.models.wav2vec2.components import GradMultiply

from isobatch.keyed import mix
from isobatch.recipes.hubert.audio import HOP, WINDOW
from isobatch.recipes.hubert.config import HEADS, POSITION_GROUPS, WIDTHS, HubertConfig
from isobatch.recipes.hubert.data import SpeechBatch

_TEMPERATURE = 0.1

# Both extractors see 400 samples and move by 320. The small one takes longer first strides, which a CPU can afford.
_SIZES: dict[str, dict[str, Any]] = {
    "small": {
        "extractor_conv_layer_config": [(32, 80, 40), (32, 3, 2), (32, 2, 2), (32, 2, 2)],
        "encoder_pos_conv_kernel": 16,
        "encoder_num_layers": 2,
        "final_dim": 32,
    },
    "base": {
        "extractor_conv_layer_config": None,
        "encoder_pos_conv_kernel": 128,
        "encoder_num_layers": 12,
        "final_dim": 256,
    },
}


def stock_model(config: HubertConfig) -> Any:
    """torchaudio's `HuBERTPretrainModel`, so that its weights load wherever that class is used."""
    model, mask = config.model, config.mask
    size, width = dict(_SIZES[model.size]), model.embedding_width
    size["encoder_num_layers"] = model.layers or size["encoder_num_layers"]
    return hubert_pretrain_model(
        extractor_mode="group_norm",
        extractor_conv_bias=False,
        encoder_embed_dim=width,
        encoder_projection_dropout=model.dropout,
        encoder_pos_conv_groups=POSITION_GROUPS[model.size],
        encoder_num_heads=model.heads or HEADS[model.size],
        encoder_attention_dropout=model.attention_dropout,
        encoder_ff_interm_features=4 * width,
        encoder_ff_interm_dropout=0.0,
        encoder_dropout=model.dropout,
        encoder_layer_norm_first=False,
        encoder_layer_drop=model.layer_drop,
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
        num_classes=config.data.clusters,
        feature_grad_mult=0.1,
        **size,
    )


def initial_model(config: HubertConfig) -> Any:
    """The stock model. The small size starts from other weights, since it must learn in a few hundred updates."""
    model = stock_model(config)
    if config.model.size == "small":
        # The stock label embeddings are all positive, so their cosines start out alike, and take long to part.
        nn.init.normal_(model.logit_generator.label_embeddings, std=0.05)
        nn.init.normal_(model.mask_generator.mask_embedding, std=0.05)
        for layer in model.wav2vec2.encoder.transformer.layers.modules():
            if isinstance(layer, nn.Linear):  # the stock 0.02 suits a width of 768
                nn.init.normal_(layer.weight, std=0.02 * (WIDTHS["base"] / config.model.embedding_width) ** 0.5)
    return model


def real_frames(batch: SpeechBatch) -> Tensor:
    return torch.arange(batch.labels.size(1), device=batch.frames.device) < batch.frames[:, None]


def encode(model: Any, batch: SpeechBatch) -> tuple[Tensor, Tensor]:
    """The transformer's output for the masked input, and each row's mean squared feature."""
    real = real_frames(batch)
    features = GradMultiply.apply(_extract(model, batch), model.feature_grad_mult)
    penalty = (features.float().square().mean(-1) * real).sum(-1) / batch.frames
    x = model.wav2vec2.encoder.feature_projection(features)
    x = torch.where(batch.masked[..., None], model.mask_generator.mask_embedding.to(x.dtype), x)
    x = x * (real[..., None] & ~batch.masked_channels[:, None])
    transformer = model.wav2vec2.encoder.transformer
    x = transformer._preprocess(x)
    visible = real[:, None, None, :].expand(-1, 1, real.size(1), -1)
    for layer in _kept_layers(transformer, batch):
        x, _ = layer(x, visible)
    return x, penalty


def logits(model: Any, frames: Tensor) -> Tensor:
    """Cosine similarities to the label embeddings, as one matrix product."""
    generator = model.logit_generator
    projected = functional.normalize(generator.final_proj(frames).float(), dim=-1)
    with torch.autocast(frames.device.type, enabled=False):
        return projected @ functional.normalize(generator.label_embeddings.float(), dim=-1).T / _TEMPERATURE


def _extract(model: Any, batch: SpeechBatch) -> Tensor:
    first, *others = model.wav2vec2.feature_extractor.conv_layers
    lengths = ((batch.frames - 1) * HOP + WINDOW - first.kernel_size) // first.stride + 1
    x = functional.gelu(_norm_over_own_length(first.conv(batch.waveforms[:, None]), lengths, first.layer_norm))
    for layer in others:
        x, _ = layer(x, None)
    return x.transpose(1, 2)


def _norm_over_own_length(x: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """The first layer's GroupNorm, per row and channel over time, with the padding left out of its statistics."""
    dtype, x = x.dtype, x.float()
    weights = (torch.arange(x.size(-1), device=x.device) < lengths[:, None, None]) / lengths[:, None, None]
    centred = x - (x * weights).sum(-1, keepdim=True)
    variance = (centred.square() * weights).sum(-1, keepdim=True)
    scale = norm.weight[:, None] * torch.rsqrt(variance + norm.eps)
    return torch.addcmul(norm.bias[:, None], centred, scale).to(dtype)


def _kept_layers(transformer: Any, batch: SpeechBatch) -> list[Any]:
    """Layer drop is drawn once per update, so all its micro-batches and ranks train the same layers."""
    key = int(batch.update_keys[0]) if transformer.training and transformer.layer_drop else -1
    return [
        layer
        for n, layer in enumerate(transformer.layers)
        if key < 0 or mix(key, -1 - n) >= transformer.layer_drop * 2**32
    ]
