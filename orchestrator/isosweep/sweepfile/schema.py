"""The sweep file: W&B's keys, plus `recipe`, `seed`, `pruner`, `limits` and `training`."""

import hashlib
import json
import math
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from isosweep.errors import suggest
from isosweep.sweepfile import command, sampling, sections
from isosweep.sweepfile.fields import Count, Duration, Positive, Section, Value, validation_error
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.sampling import Conditions, Grid
from isosweep.sweepfile.sampling import Params as Params
from isosweep.sweepfile.sections import FUNCTION, EarlyTerminate, Metric, Pruner, Training

BUILT_IN_RECIPES = {"hubert": "isobatch.recipes.hubert:build"}
GUIDED = ("bayes", "gp", "cmaes")
MAX_PARAMETERS = 1000
MAX_NAME = 200

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]


def _check_name(name: str, *where: str) -> None:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise validation_error("a name cannot hold line breaks or control characters. Remove them.", *where)
    if len(name.rstrip("0123456789")) > MAX_NAME + 1 or len(name) > MAX_NAME + 20:  # NAME-2 is a name too
        raise validation_error(f"this name is too long. Keep it to {MAX_NAME} characters.", *where)


class Limits(Section):
    wall_time: Duration | None = Field(None, description="No trial is sampled this long after the first launch.")
    device_hours: Positive | None = Field(None, description="No trial is sampled once this many have been used.")
    trial_time: Duration | None = Field(None, description="A trial that runs for longer fails.")
    stall_time: Duration = Field(1800.0, description="A trial that shows no life for this long has hung.")


class Sweep(Section):
    name: Annotated[_Text, Field(min_length=1, description="Default: FOLDER-FILE.")]
    description: _Text | None = None
    entity: _Text | None = None
    project: _Text | None = None
    recipe: str | None = Field(None, description="hubert, or package.module:function. Instead of program.")
    program: Annotated[str, Field(min_length=1)] | None = Field(None, description="The script that a trial runs.")
    command: list[Value] | None = Field(None, description=f"Default: {', '.join(command.DEFAULT)}.")
    method: Literal["bayes", "random", "grid", "gp", "cmaes", "qmc"]
    metric: Metric | None = None
    run_cap: Count | None = Field(None, description="How many trials to sample.")
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True, description="Of the search, and a recipe's trials.")] = 0
    parameters: Annotated[dict[str, Parameter], Field(min_length=1)]
    nesting: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """Not a key of the file: for each parameter that it has inside a group, the keys that lead to it."""
    early_terminate: EarlyTerminate | None = None
    pruner: Pruner | None = None
    limits: Limits = Limits()
    training: Training = Training()

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        _check_name(name)
        return name

    @field_validator("parameters", mode="before")
    @classmethod
    def _few_enough(cls, parameters: Any) -> Any:
        if isinstance(parameters, dict) and len(parameters) > MAX_PARAMETERS:
            raise validation_error(
                f"a sweep may have at most {MAX_PARAMETERS} parameters, and this has {len(parameters)}."
            )
        return parameters

    @field_validator("recipe")
    @classmethod
    def _importable(cls, recipe: str | None) -> str | None:
        if recipe is not None and recipe not in BUILT_IN_RECIPES and not FUNCTION.fullmatch(recipe):
            raise validation_error(
                f"{recipe!r} is not a recipe. {suggest(recipe, [*BUILT_IN_RECIPES, 'package.module:function'])}"
            )
        return recipe

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, parameter in self.parameters.items():
            _check_name(name, "parameters", name)
            if self.method == "grid" and parameter.grid() is None:
                raise validation_error("a grid needs a list. Give values, or use method: bayes.", "parameters", name)
            if group := next((other for other in self.nesting.get(name, [])[:1] if other in self.parameters), None):
                raise validation_error(f"this is a group, which holds {name}. Set that instead.", "parameters", group)
        Conditions(self.parameters)
        if self.early_terminate and self.pruner:
            raise validation_error("early_terminate prunes too. Keep one of the two.", "pruner")
        users = {"method": self.method in GUIDED} | {
            k: getattr(self, k) for k in ("early_terminate", "pruner", "recipe")
        }
        if self.metric is None and (key := next((key for key, is_used in users.items() if is_used), None)):
            raise validation_error(
                "this needs a metric. Add one, as in `metric: {name: val_loss, goal: minimize}`.", key
            )
        if self.recipe is not None:
            self._check_for_recipe()
        return self

    def _check_for_recipe(self) -> None:
        if self.program is not None or self.command is not None:
            raise validation_error("a trial runs either a recipe, or a program or command. Keep one.", "recipe")
        for name in self.parameters:
            if group := next((other for other in self.parameters if name.startswith(f"{other}.")), None):
                message = f"{group} is a parameter too, so it cannot also hold {name}. Keep one."
                raise validation_error(message, "parameters", name)
            if name == "max_updates":
                raise validation_error(
                    "this comes from the budget. Set training.budget.updates instead.", "parameters", name
                )
        if self.training.budget is None:
            fix = "Add `training: {budget: {updates: 1000}}`, or pass --set training.budget.updates=1000."
            raise validation_error(f"a recipe needs this, to know how long to train. {fix}", "training", "budget")
        if self.training.budget.units is not None:
            self._require_positive("notional_batch", "a budget in units")
        if self.training.lr_scaling.rule != "none":
            self._require_positive("notional_batch", "lr_scaling")
            self._require_positive("lr", "lr_scaling")

    def _require_positive(self, name: str, user: str) -> None:
        if (parameter := self.parameters.get(name)) is None or parameter.when:
            raise validation_error(
                f"{user} needs a parameter named {name}, with no `when`. Add it.", "parameters", name
            )
        for value in parameter.choices or (parameter.grid() if self.method == "grid" else parameter.extremes) or ():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                rounding = " min rounds to 0 at this q: raise min or lower q." if parameter.is_quantised else ""
                raise validation_error(
                    f"this must be a number above 0, but it can be {value!r}.{rounding}", "parameters", name
                )

    @cached_property
    def objective(self) -> Metric:
        """The metric, with `summary` decided. A sweep that has none gets one that nothing logs."""
        metric = self.metric or Metric.model_construct(name="")
        return metric.model_copy(update={"summary": metric.summary or ("last" if self.recipe else "best")})

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.parameters)

    @cached_property
    def cells(self) -> Grid | None:
        """All the points that it can try; None if a parameter is continuous."""
        axes = {name: p.grid() if self.method == "grid" else p.points() for name, p in self.parameters.items()}
        return Grid({name: axis or () for name, axis in axes.items()}, self.conditions) if all(axes.values()) else None

    @cached_property
    def steps(self) -> Sequence[int]:
        """The iterations, from 0, whose values make a trial's curve."""
        if self.recipe is not None:
            return range(self.training.validations)
        return sections.reported_steps(tuple(self.early_terminate.bands if self.early_terminate else ()))

    @property
    def trial_limit(self) -> int | None:
        """How many trials the sweep will start; None if it runs until stopped."""
        cells = self.cells.count if self.method == "grid" and self.cells else None
        return min((limit for limit in (cells, self.run_cap) if limit is not None), default=None)

    @property
    def is_runnable(self) -> bool:
        """W&B allows a file that names nothing to run."""
        return bool(self.recipe or self.program or (self.command and "${program}" not in self.command))

    @property
    def functions(self) -> list[str]:
        """What a trial imports because this file names it, as `module:function`."""
        named = (BUILT_IN_RECIPES.get(self.recipe, self.recipe), self.training.lr_scaling.rule) if self.recipe else ()
        return [function for function in named if ":" in function]

    @property
    def modules(self) -> list[str]:
        return [function.partition(":")[0] for function in self.functions]

    @property
    def fingerprint(self) -> str:
        """It leaves out defaults, so that a release which adds a key changes no sweep's."""
        spec = self.model_dump(mode="json", exclude_defaults=True, exclude={"parameters"})
        spec["parameters"] = {name: parameter.model_dump(mode="json") for name, parameter in self.parameters.items()}
        return hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()

    def sample(self, number: int) -> Params:
        """The `number`-th grid cell, point of the Sobol sequence, or random draw."""
        if self.method == "grid" and self.cells:
            return self.cells[number]
        draw = sampling.sobol if self.method == "qmc" else sampling.independent
        return self.conditions.active(draw(self.parameters, self.seed, number))

    def recipe_config(self, params: Params) -> dict[str, Any]:
        """What the recipe's `build` gets, but for `${envvar:...}` and scaling: dotted names nested, budget and seed."""
        config = {"seed": self.seed} | _nested([(name.split("."), value) for name, value in params.items()])
        return {**config, "max_updates": self.training.max_updates(params.get("notional_batch"))}

    def program_config(self, params: Params) -> dict[str, Any]:
        """As W&B's server hands it over: sorted, groups nested, dotted names flat, and 2.0 as 2."""
        return self.grouped({name: _whole_as_int(params[name]) for name in sorted(params)})

    def grouped(self, by_name: dict[str, Any], under: Sequence[str] = ()) -> dict[str, Any]:
        """In the file's groups. `under` are keys to put inside each group."""
        paths = ([key for group in self.nesting.get(name, [name]) for key in (*under, group)] for name in by_name)
        return _nested([(path[len(under) :], value) for path, value in zip(paths, by_name.values(), strict=True)])


def _nested(entries: list[tuple[list[str], Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*groups, last), value in entries:
        section = tree
        for group in groups:
            section = section.setdefault(group, {})
        section[last] = value
    return tree


def _whole_as_int(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_as_int(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_as_int(item) for item in value]
    return int(value) if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**53 else value
