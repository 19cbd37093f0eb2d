"""Defines the modules that hold HuBERT's weights.

`encoder.py` computes with them. It draws its own dropout, and takes only the rate from a `Dropout` module.

The attributes have the names and the order of those in torchaudio's `HuBERTPretrainModel`, so that either loads the
other's weights. Both must stay: checkpoints store weights by name and the optimizer's state by position, and the order
in which modules are made decides their initial weights.
"""

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from isobatch.recipes.hubert.config import SIZES, ModelConfig
from isobatch.recipes.hubert.network.layer import Layer


class PretrainingModel(nn.Module):
    """Holds the encoder, and the weights that only pre-training needs."""

    def __init__(self, config: ModelConfig, clusters: int) -> None:
        super().__init__()
        self.feature_grad_mult = None if SIZES[config.size].is_deep else 0.1
        """What the gradient is multiplied by as it enters the extractor."""
        self.wav2vec2 = SpeechEncoder(config)
        self.mask_generator = MaskEmbedding(config)
        self.logit_generator = PredictionHead(config, clusters)


class SpeechEncoder(nn.Module):
    """Holds all that lies between a waveform and the transformer's output. This is the part that is exported."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.feature_extractor = FeatureExtractor(config)
        self.encoder = ContextNetwork(config)


class FeatureExtractor(nn.Module):
    """Holds the convolutions that turn samples into frames."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = SIZES[config.size]
        self.conv_layers = nn.ModuleList()
        input_channels = 1
        for index, (channels, kernel, stride) in enumerate(size.extractor):
            norm: nn.Module | None = None
            if size.is_deep:
                norm = nn.LayerNorm(channels)
            elif index == 0:
                norm = nn.GroupNorm(channels, channels)
            conv = nn.Conv1d(input_channels, channels, kernel, stride, bias=False)
            self.conv_layers.append(ConvLayer(conv, norm))
            input_channels = channels


class ConvLayer(nn.Module):
    """Holds one of the extractor's convolutions, and the norm that follows it, if there is one."""

    def __init__(self, conv: nn.Conv1d, norm: nn.Module | None) -> None:
        super().__init__()
        self.layer_norm = norm
        self.conv = conv


class ContextNetwork(nn.Module):
    """Holds the transformer, and the projection of the extractor's features to its width."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.feature_projection = FeatureProjection(config)
        self.transformer = Transformer(config)


class FeatureProjection(nn.Module):
    """Holds the norm and the linear layer that lead from the extractor's channels to the transformer's width."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        channels, _, _ = SIZES[config.size].extractor[-1]
        self.layer_norm = nn.LayerNorm(channels)
        self.projection = nn.Linear(channels, config.embedding_width)
        self.dropout = nn.Dropout(config.dropout)


class Transformer(nn.Module):
    """Holds the positional convolution and the layers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layer_drop = config.layer_drop
        self.norm_comes_first = not SIZES[config.size].is_deep
        """Whether `layer_norm` is applied before the layers, and not after them."""
        self.pos_conv_embed = PositionEmbedding(config)
        self.layer_norm = nn.LayerNorm(config.embedding_width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layer_count))


class PositionEmbedding(nn.Module):
    """Holds the convolution over frames from which the transformer learns their order."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = SIZES[config.size]
        width = config.embedding_width
        kernel = size.position_kernel
        conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=size.position_groups)
        self.conv = weight_norm(conv, dim=2)


class MaskEmbedding(nn.Module):
    """Holds the vector that takes the place of each masked frame."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.mask_embedding = nn.Parameter(torch.rand(config.embedding_width))


class PredictionHead(nn.Module):
    """Holds an embedding for each label, and the projection of a frame that is compared with them."""

    def __init__(self, config: ModelConfig, clusters: int) -> None:
        super().__init__()
        final_width = config.final_width or SIZES[config.size].final_width
        self.label_embeddings = nn.Parameter(torch.rand(clusters, final_width))
        self.final_proj = nn.Linear(config.embedding_width, final_width)
