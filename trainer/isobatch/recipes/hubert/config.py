"""The recipe's parameters. docs/hubert.md lists the defaults that are not the paper's."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0)]


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    final_width: int
    lr: float
    is_deep: bool = False
    """Large and X-Large normalise before each block and in every layer of the extractor, and have no dropout."""
    position_groups: int = 16


SIZES = {
    "small": Size(64, 2, 2, 32, 5e-4, position_groups=4),
    "base": Size(768, 12, 12, 256, 5e-4),
    "large": Size(1024, 24, 16, 768, 1.5e-3, is_deep=True),
    "xlarge": Size(1280, 48, 16, 1024, 3e-3, is_deep=True),
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class DataConfig(_Section):
    root: str | None = None
    """A folder of WAV or FLAC files, or where a manifest's files are. With neither, the corpus is synthetic."""
    manifest: str | None = None
    labels: str | None = None
    teacher: str | None = None
    teacher_layer: Count | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """For the validation split, its masks and k-means. Apart from the trial's seed, so that trials stay comparable."""
    clusters: Annotated[int, Field(ge=2, lt=2**15)] | None = None
    fit_hours: Annotated[float, Field(gt=0)] = 6
    min_seconds: Annotated[float, Field(ge=0.1)] = 0.1
    max_seconds: Annotated[float, Field(ge=1, le=600)] = 15.6
    workers: Annotated[int, Field(ge=0)] = 0
    cache: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.labels is not None and self.manifest is None:
            raise ValueError("data.labels has a line for each row of a manifest, so set data.manifest too")
        if self.labels is not None and self.teacher is not None:
            raise ValueError("labels come from data.labels or from data.teacher. Keep one")
        if self.teacher_layer is not None and self.teacher is None:
            raise ValueError("data.teacher_layer needs data.teacher, the checkpoint to take it from")
        return self


class ModelConfig(_Section):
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
        return self.width or SIZES[self.size].width

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_size(cls, values: Any) -> Any:
        is_deep = isinstance(values, dict) and SIZES.get(str(values.get("size")), SIZES["base"]).is_deep
        return {"dropout": 0, "attention_dropout": 0, "layer_drop": 0, **values} if is_deep else values

    @model_validator(mode="after")
    def _width_divides(self) -> Self:
        size = SIZES[self.size]
        width, heads, groups = self.embedding_width, self.heads or size.heads, size.position_groups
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
    lr: Annotated[float, Field(gt=0)] | None = None
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.08
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip_norm: Annotated[float, Field(gt=0)] = 10.0
    max_updates: Count
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    mask: MaskConfig = MaskConfig()
    loss: LossConfig = LossConfig()
