"""Defines the recipe's parameters. docs/hubert.md lists the defaults that are not the paper's."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0)]

PAPER_EXTRACTOR = ((512, 10, 5), (512, 3, 2), (512, 3, 2), (512, 3, 2), (512, 3, 2), (512, 2, 2), (512, 2, 2))
_SMALL_EXTRACTOR = ((32, 80, 40), (32, 3, 2), (32, 2, 2), (32, 2, 2))
"""Its first stride is longer than the paper's, so that a CPU can afford it."""


@dataclass(frozen=True)
class Size:
    """Holds the dimensions of one of the named models, and its default learning rate."""

    width: int
    layers: int
    heads: int
    final_width: int
    """The width of the label embeddings."""
    lr: float
    is_deep: bool = False
    """Whether the model has no dropout, and normalises before each block and in every layer of the extractor."""
    extractor: tuple[tuple[int, int, int], ...] = PAPER_EXTRACTOR
    """Each extractor layer's channels, kernel and stride. Together they see 400 samples and move by 320."""
    position_kernel: int = 128
    """The frames that the positional convolution sees."""
    position_groups: int = 16
    """The groups of the positional convolution."""


SIZES = {
    "small": Size(64, 2, 2, 32, 5e-4, extractor=_SMALL_EXTRACTOR, position_kernel=16, position_groups=4),
    "base": Size(768, 12, 12, 256, 5e-4),
    "large": Size(1024, 24, 16, 768, 1.5e-3, is_deep=True),
    "xlarge": Size(1280, 48, 16, 1024, 3e-3, is_deep=True),
}


class _Section(BaseModel):
    """Refuses unknown parameters, and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class DataConfig(_Section):
    """Says where the audio is, and how its labels are made. Some of these names go into the cache's folder names."""

    root: str | None = None
    """A folder of WAV or FLAC files, or where a manifest's files are. With neither, the corpus is synthetic."""
    manifest: str | None = None
    """The training .tsv of fairseq or torchaudio, or its folder."""
    labels: str | None = None
    """The manifest's label file or its folder, if that is not in the usual place."""
    teacher: str | None = None
    """A checkpoint, one of whose layers is clustered in place of MFCCs."""
    teacher_layer: Count | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the validation split, its masks and k-means. It is not the trial's, so trials stay comparable."""
    clusters: Annotated[int, Field(ge=2, lt=2**15)] | None = None
    fit_hours: Annotated[float, Field(gt=0)] = 6
    """How much of the training audio k-means sees."""
    min_seconds: Annotated[float, Field(ge=0.1)] = 0.1
    max_seconds: Annotated[float, Field(ge=1, le=600)] = 15.6
    workers: Annotated[int, Field(ge=0)] = 0
    cache: str | None = None

    @model_validator(mode="after")
    def _check_label_source(self) -> Self:
        if self.labels is not None and self.manifest is None:
            raise ValueError("data.labels has a line for each row of a manifest, so set data.manifest too")
        if self.labels is not None and self.teacher is not None:
            raise ValueError("labels come from data.labels or from data.teacher. Keep one")
        if self.teacher_layer is not None and self.teacher is None:
            raise ValueError("data.teacher_layer needs data.teacher, the checkpoint to take it from")
        return self


class ModelConfig(_Section):
    """Chooses the model. A dimension that is None is that of `size`. Checkpoints store these fields."""

    size: Literal["small", "base", "large", "xlarge"] = "small"
    width: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    final_width: Count | None = None
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.1
    layer_drop: Rate = 0.05
    compile: bool = False

    @property
    def embedding_width(self) -> int:
        """Return the transformer's width."""
        return self.width or SIZES[self.size].width

    @property
    def layer_count(self) -> int:
        """Return the number of transformer layers."""
        return self.layers or SIZES[self.size].layers

    @property
    def head_count(self) -> int:
        """Return the number of attention heads."""
        return self.heads or SIZES[self.size].heads

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_size(cls, values: Any) -> Any:
        """Turn dropout and layer drop off by default for the deep sizes."""
        size = SIZES.get(str(values.get("size"))) if isinstance(values, dict) else None
        if size is None or not size.is_deep:
            return values
        return {"dropout": 0, "attention_dropout": 0, "layer_drop": 0, **values}

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        width = self.embedding_width
        heads = self.head_count
        groups = SIZES[self.size].position_groups
        if width % heads or width % groups:
            raise ValueError(f"the width, {width}, must be a multiple of {groups} and of the number of heads, {heads}")
        return self


class MaskConfig(_Section):
    """Sets the masks over frames and over channels. Each has about `prob * size / length` spans."""

    prob: Annotated[float, Field(gt=0, le=1)] = 0.8
    length: Count = 10
    channel_prob: Rate = 0.0
    channel_length: Count = 10


class LossConfig(_Section):
    """Holds the weights of the terms that are added to the masked frames' loss."""

    unmasked_weight: Annotated[float, Field(ge=0)] = 0.0
    feature_penalty: Annotated[float, Field(ge=0)] = 10.0


class HubertConfig(_Section):
    """Holds the whole config that `build` gets."""

    notional_batch: Annotated[float, Field(ge=1)]
    """The seconds of audio in each update."""
    lr: Annotated[float, Field(gt=0)] | None = None
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.08
    """The share of the updates over which the rate rises to `lr`."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip_norm: Annotated[float, Field(gt=0)] = 10.0
    max_updates: Count
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    mask: MaskConfig = MaskConfig()
    loss: LossConfig = LossConfig()
