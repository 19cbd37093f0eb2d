"""Defines the base class of a sweep file's sections, and the types of their values."""

import math
import re
import unicodedata
from typing import Annotated, Any, TypeGuard

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from isosweep.errors import suggest

CUSTOM_ERROR_TYPE = "mistake"
"""The type that pydantic reports for a `validation_error`."""
MAX_NAME = 200
"""The length, in characters, that the name of a sweep or a parameter may have."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Section(BaseModel):
    """Validates one mapping of a sweep file. It is immutable, and refuses keys that it does not know.

    A subclass's docstring and field descriptions go into the JSON Schema, so users read them in their editors.
    Its class and field names must not change: sweeps are stored and fingerprinted by them.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        """Return the section's keys and values. A section that has a shorter form overrides this."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        values = cls._expand_shorthand(values)
        if isinstance(values, cls):
            return values
        if not isinstance(values, dict):
            known = ", ".join(cls.model_fields)
            raise validation_error(f"expected keys and values here, not {values!r}. The keys are: {known}.")
        for key in values:
            if key not in cls.model_fields:
                raise validation_error(f"unknown key. {suggest(key, cls.model_fields)}", str(key))
        return values


def validation_error(message: str, *keys: str | int) -> PydanticCustomError:
    """Return an error for a validator to raise, whose `message` is shown as it is and should say the fix.

    `keys` lead from the value that is being validated to the key at fault.
    """
    return PydanticCustomError(CUSTOM_ERROR_TYPE, "{message}", {"message": message, "below": keys})


def check_name(name: str, *location: str) -> None:
    """Refuse a name that cannot be printed on one line, or is too long."""
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise validation_error("a name cannot hold line breaks or control characters. Remove them.", *location)
    # A second sweep of the same name is called NAME-2, so a dash and a number may come on top of the limit.
    without_number = name.rstrip("0123456789")
    if len(without_number) > MAX_NAME + 1 or len(name) > MAX_NAME + 20:
        raise validation_error(f"this name is too long. Keep it to {MAX_NAME} characters.", *location)


def seconds(value: Any) -> Any:
    """Convert a duration such as `10m` to seconds. Anything but text is returned as it is."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*) ?([smhd])", value)
    if match is None:
        raise validation_error(f"{value!r} is not a duration. Write one such as 30s, 10m, 2h or 3d.")
    amount, unit = match.groups()
    return float(amount) * _SECONDS_PER_UNIT[unit]


def is_number(value: object) -> TypeGuard[int | float]:
    """Return whether `value` is an int or a float. A bool is neither."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_number(value: Any) -> Any:
    """Refuse all but finite numbers. By itself, pydantic would convert text and booleans."""
    if is_number(value) and abs(value) < 1e308:
        return value
    raise validation_error(f"{value!r} is not a number. Write one without quotes or units, such as 32, 0.5 or 1e-4.")


def _check_storable(value: Any) -> Any:
    """Refuse, at any depth, what JSON or the database cannot hold."""
    if isinstance(value, dict):
        for item in value.values():
            _check_storable(item)
    elif isinstance(value, list):
        for item in value:
            _check_storable(item)
    elif isinstance(value, float) and not math.isfinite(value):
        raise validation_error(f'{value} cannot be stored as a number. Write it in quotes, as "{value}".')
    elif isinstance(value, str) and "\0" in value:
        raise validation_error("text cannot hold a NUL character. Remove it.")
    return value


Value = Annotated[JsonValue, BeforeValidator(_check_storable), WithJsonSchema({})]
"""Any JSON value that can be stored."""
Number = Annotated[int | float, BeforeValidator(_check_number)]
"""A finite number. An int stays an int."""
Positive = Annotated[float, Field(gt=0), BeforeValidator(_check_number)]
"""A finite float above 0."""
Duration = Annotated[Positive, BeforeValidator(seconds), WithJsonSchema({"type": ["number", "string"]})]
"""Seconds, written as a number or as text such as `10m`."""
Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_check_number)]
"""An integer above 0."""
