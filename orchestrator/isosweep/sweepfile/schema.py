"""The sweep file: W&B's keys, plus `recipe`, `seed`, `limits` and `training`."""

import hashlib
import json
import math
import random
import unicodedata
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, StrictBool, field_validator, model_validator

from isosweep.errors import suggest
from isosweep.sweepfile.base import Count, Duration, Number, Positive, Section, mistake
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.training import FUNCTION, Training

Params = dict[str, JsonValue]
BUILT_IN_RECIPES = {"hubert": "isobatch.recipes.hubert:build"}
MAX_PARAMETERS = 1000
MAX_NAME = 200


def _check_name(name: str, *where: str) -> None:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise mistake("a name cannot hold line breaks or control characters. Remove them.", *where)
    if len(name.rstrip("0123456789")) > MAX_NAME + 1 or len(name) > MAX_NAME + 20:  # NAME-2 is a name too
        raise mistake(f"this name is too long. Keep it to {MAX_NAME} characters.", *where)


class Metric(Section):
    name: Annotated[str, Field(min_length=1)]
    goal: Literal["minimize", "maximize"] = "minimize"
    summary: Literal["last", "best"] = "last"
    target: Number | None = None

    @property
    def sign(self) -> int:
        """Multiply a value by this to make lower better."""
        return 1 if self.goal == "minimize" else -1


class EarlyTerminate(Section):
    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Count | None = None
    eta: Annotated[float, Field(gt=1, le=1000)] = 3
    strict: StrictBool = True

    @model_validator(mode="after")
    def _has_bands(self) -> Self:
        if self.max_iter is not None and self.s is None:
            raise mistake("max_iter needs s, the number of bands. Add s, or give min_iter alone.", "s")
        if not self.bands:
            raise mistake("add min_iter, the first validation at which a trial may be stopped, as in min_iter: 2.")
        return self

    @property
    def bands(self) -> list[int]:
        """The counts of validations at which trials are compared."""
        if self.max_iter is not None:
            bands = [int(self.max_iter / self.eta**k) for k in range(1, min(self.s or 0, 100) + 1)]
        else:
            bands = [int((self.min_iter or 0) * self.eta**k) for k in range(100)]
        return sorted(set(bands) - {0})


class Limits(Section):
    wall_time: Duration | None = None
    device_hours: Positive | None = None
    trial_time: Duration | None = None
    stall_time: Duration = 1800.0


class Sweep(Section):
    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    description: str | None = None
    entity: str | None = None
    project: str | None = None
    recipe: str
    method: Literal["bayes", "random", "grid"]
    metric: Metric
    run_cap: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    parameters: Annotated[dict[str, Parameter], Field(min_length=1)]
    early_terminate: EarlyTerminate | None = None
    limits: Limits = Limits()
    training: Training

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        _check_name(name)
        return name

    @field_validator("parameters", mode="before")
    @classmethod
    def _few_enough(cls, parameters: Any) -> Any:
        if isinstance(parameters, dict) and len(parameters) > MAX_PARAMETERS:
            raise mistake(f"a sweep may have at most {MAX_PARAMETERS} parameters, and this has {len(parameters)}.")
        return parameters

    @field_validator("recipe")
    @classmethod
    def _importable(cls, recipe: str) -> str:
        if recipe not in BUILT_IN_RECIPES and not FUNCTION.fullmatch(recipe):
            raise mistake(
                f"{recipe!r} is not a recipe. {suggest(recipe, [*BUILT_IN_RECIPES, 'package.module:function'])}"
            )
        return recipe

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, parameter in self.parameters.items():
            _check_name(name, "parameters", name)
            group = next((other for other in self.parameters if name.startswith(f"{other}.")), None)
            if group is not None:
                raise mistake(
                    f"{group} is a parameter too, so it cannot also hold {name}. Keep one.", "parameters", name
                )
            if name == "max_updates":
                raise mistake("this comes from the budget. Set training.budget.updates instead.", "parameters", name)
            if self.method == "grid" and parameter.grid() is None:
                raise mistake("a grid needs a list. Give values, or use method: bayes.", "parameters", name)
        if self.training.budget.units is not None:
            self._require_positive("notional_batch", "a budget in units")
        if self.training.lr_scaling.rule != "none":
            self._require_positive("notional_batch", "lr_scaling")
            self._require_positive("lr", "lr_scaling")
        return self

    def _require_positive(self, name: str, user: str) -> None:
        if (parameter := self.parameters.get(name)) is None:
            raise mistake(f"{user} needs a parameter named {name}. Add it.", "parameters", name)
        for value in parameter.choices or (parameter.grid() if self.method == "grid" else parameter.extremes) or ():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                rounding = " min rounds to 0 at this q: raise min or lower q." if parameter.is_quantised else ""
                raise mistake(f"this must be a number above 0, but it can be {value!r}.{rounding}", "parameters", name)

    @cached_property
    def _axes(self) -> dict[str, list[JsonValue]]:
        return {name: self.parameters[name].grid() or [] for name in sorted(self.parameters)}

    @property
    def trial_limit(self) -> int | None:
        """How many trials the sweep will start; None if it runs until stopped."""
        cells = math.prod(map(len, self._axes.values())) if self.method == "grid" else None
        return min((limit for limit in (cells, self.run_cap) if limit is not None), default=None)

    @property
    def functions(self) -> list[str]:
        """What a trial imports because this file names it, as `module:function`."""
        named = (BUILT_IN_RECIPES.get(self.recipe, self.recipe), self.training.lr_scaling.rule)
        return [function for function in named if ":" in function]

    @property
    def modules(self) -> list[str]:
        return [function.partition(":")[0] for function in self.functions]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()

    def sample(self, number: int) -> Params:
        """Trial `number`'s grid cell or random draw. Pinning one parameter changes no other's draw."""
        if self.method != "grid":
            return {name: p.draw(random.Random(f"{self.seed}/{number}/{name}")) for name, p in self.parameters.items()}
        cell = {}
        for name, values in reversed(self._axes.items()):
            number, index = divmod(number, len(values))
            cell[name] = values[index]
        return {name: cell[name] for name in self.parameters}

    def recipe_config(self, params: Params) -> dict[str, Any]:
        """What the recipe's `build` gets, but for `${envvar:...}` and scaling: dotted names nested, budget and seed."""
        config: dict[str, Any] = {"seed": self.seed}
        for name, value in params.items():
            *groups, last = name.split(".")
            section = config
            for group in groups:
                section = section.setdefault(group, {})
            section[last] = value
        return {**config, "max_updates": self.training.max_updates(params.get("notional_batch"))}
