"""What all parts of the schema share."""

import math
import re
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    WithJsonSchema,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from isosweep.errors import suggest
from isosweep.sweepfile import features


def validation_error(message: str, *below: str | int) -> PydanticCustomError:
    """A validation error that says its own fix. `below` leads from the value being validated to the key at fault."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "below": below})


def _number(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise validation_error(
            f"{value!r} is not a number. Write one without quotes or units, such as 32, 0.5 or 1e-4."
        )
    return value


def seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", value)):
        raise validation_error(f"{value!r} is not a duration. Write one such as 30s, 10m, 2h or 3d.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _plain(value: Any) -> Any:
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _plain(item)
    if isinstance(value, float) and not math.isfinite(value):
        raise validation_error(f'{value} cannot be stored as a number. Write it in quotes, as "{value}".')
    if isinstance(value, str) and "\0" in value:
        raise validation_error("text cannot hold a NUL character. Remove it.")
    return value


Value = Annotated[JsonValue, BeforeValidator(_plain), WithJsonSchema({})]
Number = Annotated[int | float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Duration = Annotated[Positive, BeforeValidator(seconds), WithJsonSchema({"type": ["number", "string"]})]
Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_number)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def _spelt_out(cls, values: Any) -> Any:
        """For a section that may be written more briefly."""
        return values

    @model_serializer(mode="wrap")
    def _as_written(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Leave out the newer keys that are not set. A return type would replace the section's schema in the API's."""
        unset = features.unset_new_keys(self)
        return {key: value for key, value in handler(self).items() if key not in unset}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values := cls._spelt_out(values), dict | cls):
            raise validation_error(
                f"expected keys and values here, not {values!r}. The keys are: {', '.join(cls.model_fields)}."
            )
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise validation_error(f"unknown key. {suggest(key, cls.model_fields)}", str(key))
        return values
