"""The recipe's parameters. Defaults other than the model's size are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0)]

WIDTHS = {"small": 64, "base": 768}
HEADS = {"small": 2, "base": 12}
POSITION_GROUPS = {"small": 4, "base": 16}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class DataConfig(_Section):
    root: str | None = None
    """A folder of WAV or FLAC files. None generates a synthetic corpus."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """For the validation split, its masks and k-means. Apart from the trial's seed, so that trials stay comparable."""
    clusters: Annotated[int, Field(ge=2, lt=2**15)] = 100
    max_seconds: Annotated[float, Field(ge=1)] = 15.6
    """Longer files are cut into equal clips."""
    workers: Annotated[int, Field(ge=0)] = 0
    cache: str | None = None
    """Where labels are kept. None is $ISOBATCH_CACHE, or else the user's cache folder."""


class ModelConfig(_Section):
    size: Literal["small", "base"] = "small"
    width: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.1
    layer_drop: Rate = 0.05

    @property
    def embedding_width(self) -> int:
        return self.width or WIDTHS[self.size]

    @model_validator(mode="after")
    def _width_divides(self) -> Self:
        width, heads, groups = self.embedding_width, self.heads or HEADS[self.size], POSITION_GROUPS[self.size]
        if width % heads or width % groups:
            raise ValueError(f"the width, {width}, must be a multiple of {groups} and of the number of heads, {heads}")
        return self


class MaskConfig(_Section):
    prob: Annotated[float, Field(gt=0, le=1)] = 0.8
    length: Count = 10
    channel_prob: Rate = 0.0
    channel_length: Count = 10


class LossConfig(_Section):
    unmasked_weight: Annotated[float, Field(ge=0)] = 0.0
    feature_penalty: Annotated[float, Field(ge=0)] = 10.0


class HubertConfig(_Section):
    notional_batch: Annotated[float, Field(ge=1)]
    lr: Annotated[float, Field(gt=0)] = 5e-4
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.08
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip_norm: Annotated[float, Field(gt=0)] = 10.0
    max_updates: Count
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    mask: MaskConfig = MaskConfig()
    loss: LossConfig = LossConfig()
