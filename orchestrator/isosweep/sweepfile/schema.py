"""Defines `Sweep`, the model of a whole sweep file.

Its parameters are defined in `parameters`, and its other sections in `sections`.
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pathspec import GitIgnoreSpec
from pydantic import Field, StrictBool, field_validator, model_validator
from pydantic_core import to_jsonable_python

from isosweep.errors import suggest
from isosweep.recipes import BUILT_IN_RECIPES, function_path
from isosweep.sweepfile import command
from isosweep.sweepfile.budget import trials_for_data, trials_for_lowest
from isosweep.sweepfile.fields import Count, Section, Value, check_name, validation_error
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.program_steps import program_steps
from isosweep.sweepfile.recipe_needs import check_recipe_settings
from isosweep.sweepfile.sampling import Conditions, Grid, sample_random, sample_sobol
from isosweep.sweepfile.sampling import Params as Params
from isosweep.sweepfile.sections import FUNCTION, EarlyTerminate, Limits, Metric, Pruner, Repeat, Training

GUIDED_METHODS = ("bayes", "gp", "cmaes", "freeze_thaw")
"""The search methods that learn from earlier trials' results."""
MAX_PARAMETERS = 1000

_TRAINING_KEYS_WITH_NO_EFFECT = {"devices", "max_micro_batch", "require_exact", "checkpoint_every", "checkpoint_url"}
_MAX_PATHS = 100

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]
_Path = Annotated[_Text, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]+$")]


class Sweep(Section):
    """Describes a sweep with W&B's keys, plus those for recipes, pruning, repeats, limits, code and data."""

    name: Annotated[_Text, Field(min_length=1, description="The sweep's name. Default: FOLDER-FILE.")]
    description: _Text | None = None
    entity: _Text | None = Field(None, description="The W&B user or team that the runs belong to.")
    project: _Text | None = Field(None, description="The W&B project that the runs go to.")
    recipe: str | None = Field(None, description="What trials train, if no program: hubert, or module:function.")
    program: Annotated[str, Field(min_length=1)] | None = Field(None, description="The script that a trial runs.")
    command: list[Value] | None = Field(
        None, description=f"The command that starts a trial. Default: {', '.join(command.DEFAULT)}."
    )
    method: Literal["bayes", "random", "grid", "gp", "cmaes", "qmc", "freeze_thaw"]
    metric: Metric | None = None
    run_cap: Count | None = Field(None, description="How many trials to sample.")
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True, description="The seed of the search and a recipe.")] = 0
    parameters: Annotated[dict[str, Parameter], Field(min_length=1)]
    nesting: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """For each parameter that the file has inside a group, the keys that lead to it. The loader fills this in."""
    floats: dict[str, list[float]] = Field(default_factory=dict)
    """For each of a program's parameters, the whole numbers that are written as 1.0 is. The loader fills this in."""
    early_terminate: EarlyTerminate | None = None
    pruner: Pruner | None = None
    repeat: Repeat | None = None
    limits: Limits = Limits()
    training: Training = Training()
    ship_code: StrictBool = Field(False, description="Whether agents run a copy of the project, stored at the launch.")
    not_secret: Annotated[list[_Path], Field(max_length=_MAX_PATHS)] = Field(
        default_factory=list, description="Patterns, as in .gitignore, for files to ship that only look like secrets."
    )
    same_data: Annotated[list[_Path], Field(max_length=_MAX_PATHS)] = Field(
        default_factory=list, description="Files and folders that must be the same on every agent."
    )

    @cached_property
    def objective(self) -> Metric:
        """The metric, with its default `summary` filled in. A sweep without a metric gets one that nothing logs."""
        metric = self.metric or Metric.model_construct(name="")
        default_summary = "last" if self.recipe else "best"
        return metric.model_copy(update={"summary": metric.summary or default_summary})

    @cached_property
    def conditions(self) -> Conditions:
        """The parameters' `when` conditions."""
        return Conditions(self.parameters)

    @cached_property
    def grid(self) -> Grid | None:
        """Every combination of values that the sweep can try, whatever its method, or None if a range is continuous."""
        values_by_name = {}
        for name, parameter in self.parameters.items():
            values = parameter.grid() if self.method == "grid" else parameter.discrete_values()
            if not values:
                return None
            values_by_name[name] = values
        return Grid(values_by_name, self.conditions)

    @cached_property
    def varied_parameters(self) -> set[str]:
        """The names of the parameters that have more than one possible value."""
        varied = set()
        for name, parameter in self.parameters.items():
            values = parameter.grid() if self.method == "grid" else parameter.choices
            if len(values or set(parameter.extremes)) > 1:
                varied.add(name)
        return varied

    @cached_property
    def steps(self) -> Sequence[int]:
        """The iterations, counted from 0, whose values a trial reports to the controller. They make up its curve."""
        if self.has_known_length:
            return range(self.training.validations)
        bands = self.early_terminate.bands if self.early_terminate else ()
        return program_steps(tuple(bands))

    @property
    def trial_limit(self) -> int | None:
        """How many trials the sweep will start, or None if it runs until it is stopped."""
        return min(self.trial_limits.values(), default=None)

    @property
    def trial_limits(self) -> dict[str, int]:
        """The most trials that each of `run_cap`, the `grid` and a ladder's `full_trials` allows, where it applies."""
        limits = {}
        if self.run_cap is not None:
            limits["run_cap"] = self.run_cap
        if self.method == "grid" and self.grid is not None:
            limits["grid"] = trials_for_lowest(self.ladder, self.grid.count) if self.ladder else self.grid.count
        if self.ladder and self.limits.full_trials is not None:
            limits["full_trials"] = trials_for_data(self.ladder, self.limits.full_trials)
        return limits

    @property
    def ladder(self) -> list[float]:
        """The budgets of a recipe's ladder in ascending order, or none if all trials have the same."""
        rungs = self.training.budget.rungs if self.recipe and self.training.budget else []
        return rungs if len(rungs) > 1 else []

    @property
    def has_known_length(self) -> bool:
        """Whether the sweep file says how often a whole trial reports. A program's length shows only as it runs."""
        return self.recipe is not None

    @property
    def counts_updates(self) -> bool:
        """Whether every trial's progress is in optimizer updates. A program's may be in logged values."""
        return self.recipe is not None

    @property
    def saves_on_request(self) -> bool:
        """Whether every trial can save a checkpoint when it is told to pause. A program may have no way to."""
        return self.recipe is not None

    @property
    def saves_folders(self) -> bool:
        """Whether a trial's checkpoint is a zipped folder, as a program's is, and not one file of Lightning's."""
        return self.recipe is None

    @property
    def allows_self_test(self) -> bool:
        """Whether an agent may test itself by running a trial again. A program might overwrite that trial's files."""
        return self.recipe is not None

    @property
    def owns_wandb_runs(self) -> bool:
        """Whether isosweep alone fills each trial's W&B run. A program opens its own, and chooses its keys."""
        return self.recipe is not None

    @property
    def pauses_trials(self) -> bool:
        """Whether the search pauses trials. On a ladder, the cheap rungs take the place of that."""
        return self.method == "freeze_thaw" and not self.ladder

    def for_trial(self, rung: float | None = None, seed: int | None = None) -> "Sweep":
        """Return the sweep as one trial sees it: with a single budget, by default the top rung, and with that seed.

        Agents are sent this, so they need to know nothing of ladders and repeats.
        """
        training = self.training
        if training.budget is not None:
            budget = training.budget.single(rung or training.budget.rungs[-1])
            training = training.model_copy(update={"budget": budget})
        changes: dict[str, Any] = {"training": training, "repeat": None, "seed": self.seed if seed is None else seed}
        if self.ladder and self.method == "freeze_thaw":
            changes["method"] = "bayes"  # Without its ladder, freeze_thaw would refuse the sweep's pruner.
        return self.model_copy(update=changes)

    @property
    def keys_that_decide_results(self) -> dict[str, Any]:
        """The values of the keys, other than the parameters, on which a trial's result depends, by dotted name."""
        keys = self.model_dump(include={"recipe", "program", "command"})
        if self.recipe:
            keys["seed"] = self.seed
        keys |= {f"metric.{key}": value for key, value in self.objective if key != "target"}
        keys |= {f"training.{key}": value for key, value in self.training if key not in _TRAINING_KEYS_WITH_NO_EFFECT}
        return dict(to_jsonable_python(keys, exclude_none=True))

    @property
    def is_runnable(self) -> bool:
        """Whether the sweep says what a trial runs. W&B allows a file that does not."""
        has_complete_command = self.command and "${program}" not in self.command
        return bool(self.recipe or self.program or has_complete_command)

    @property
    def runs_pickled_function(self) -> bool:
        """Whether trials run a function that `isosweep.launch` was given."""
        return command.FUNCTION_MODULE in (self.recipe or self.program or "")

    @property
    def functions(self) -> list[str]:
        """The functions in files that a trial imports, as `module:function`: the recipe and any `lr_scaling` rule."""
        if not self.recipe:
            return []
        paths = (function_path(self.recipe), self.training.lr_scaling.rule)
        return [path for path in paths if ":" in path and not path.startswith(f"{command.FUNCTION_MODULE}:")]

    @property
    def modules(self) -> list[str]:
        """The modules that hold `functions`, and a recipe's callbacks other than Lightning's own."""
        modules = [path.partition(":")[0] for path in self.functions]
        if self.recipe and self.training.trainer is not None:
            modules += self.training.trainer.modules
        return modules

    @property
    def fingerprint(self) -> str:
        """A digest of the sweep, by which a launch knows that it continues a stored one.

        It leaves out defaults, so that a release which adds a key changes no sweep's fingerprint. It also leaves
        out `not_secret`, which like `.gitignore` only chooses the files of a launch.
        """
        spec = self.model_dump(mode="json", exclude_defaults=True, exclude={"parameters", "not_secret"})
        spec["parameters"] = {name: parameter.model_dump(mode="json") for name, parameter in self.parameters.items()}
        return hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()

    def sample(self, number: int) -> Params:
        """Return the grid cell, Sobol point or random draw with that number. A guided method gets a random draw."""
        if self.method == "grid" and self.grid:
            return self.grid[number]
        draw = sample_sobol if self.method == "qmc" else sample_random
        return self.conditions.active(draw(self.parameters, self.seed, number))

    def updates_of(self, params: Params, rung: float | None = None) -> int | None:
        """Return how many updates a whole trial makes, or None if only the trial knows: in a program, or by epochs."""
        return self.training.max_updates(params.get("notional_batch"), rung) if self.recipe else None

    def recipe_config(self, params: Params) -> dict[str, Any]:
        """Return a recipe's `config`: the parameters with dotted names nested, plus `seed` and `max_updates`.

        The trial has still to expand `${envvar:NAME}`, to scale `lr`, and to count the updates of a budget in epochs.
        """
        nested: dict[str, Any] = {}
        for name, value in params.items():
            _set_nested(nested, name.split("."), value)
        return {"seed": self.seed, **nested, "max_updates": self.updates_of(params)}

    def program_config(self, params: Params) -> dict[str, Any]:
        """Return a program's config as W&B's server gives it: sorted, with groups nested and dotted names flat."""
        return self.grouped(self.as_written(params))

    def as_written(self, params: Params) -> Params:
        """Return a program's parameters in order of name, with 1.0 as a float and 1e3 as an int."""
        written = {}
        for name in sorted(params):
            is_range = name in self.parameters and self.parameters[name].choices is None
            floats = self.floats.get(name, [])
            written[name] = params[name] if is_range else _whole_floats_to_ints(params[name], floats)
        return written

    def grouped(self, by_name: dict[str, Any], under: Sequence[str] = ()) -> dict[str, Any]:
        """Return values that are keyed by parameter name, nested in the groups that the file has.

        `under` are keys to put between each group and its members, such as `["parameters"]`.
        """
        nested: dict[str, Any] = {}
        for name, value in by_name.items():
            outermost, *inner_keys = self.nesting.get(name, [name])
            path = [outermost]
            for key in inner_keys:
                path += [*under, key]
            _set_nested(nested, path, value)
        return nested

    @field_validator("name")
    @classmethod
    def _check_sweep_name(cls, name: str) -> str:
        check_name(name)
        return name

    @field_validator("parameters", mode="before")
    @classmethod
    def _check_parameter_count(cls, parameters: Any) -> Any:
        if isinstance(parameters, dict) and len(parameters) > MAX_PARAMETERS:
            message = f"a sweep may have at most {MAX_PARAMETERS} parameters, and this has {len(parameters)}."
            raise validation_error(message)
        return parameters

    @field_validator("not_secret", "same_data", mode="before")
    @classmethod
    def _allow_one_path(cls, paths: Any) -> Any:
        return [paths] if isinstance(paths, str) else paths

    @field_validator("not_secret")
    @classmethod
    def _check_patterns(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                GitIgnoreSpec.from_lines([pattern])
            except (ValueError, re.error):
                raise validation_error(f"{pattern!r} is no pattern. Write it as in .gitignore: data/*.json") from None
        return [pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in patterns]

    @field_validator("recipe")
    @classmethod
    def _check_recipe_name(cls, recipe: str | None) -> str | None:
        if recipe is not None and recipe not in BUILT_IN_RECIPES and not FUNCTION.fullmatch(recipe):
            fix = suggest(recipe, [*BUILT_IN_RECIPES, "package.module:function"])
            raise validation_error(f"{recipe!r} is not a recipe. {fix}")
        return recipe

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        self._check_parameters()
        if self.early_terminate and self.pruner:
            raise validation_error("early_terminate prunes too. Keep one of the two.", "pruner")
        if self.pauses_trials and (self.early_terminate or self.pruner):
            key = "pruner" if self.pruner else "early_terminate"
            raise validation_error("freeze_thaw pauses poor trials itself. Remove this, or use method: bayes.", key)
        if self.metric is None:
            self._check_no_metric_is_needed()
        if self.recipe is not None:
            self._check_recipe_can_run(self.recipe)
        if self.ladder:
            self._check_every_rung_gets_a_trial()
        return self

    def _check_every_rung_gets_a_trial(self) -> None:
        rungs = self.ladder
        if self.run_cap is not None and self.run_cap < len(rungs):
            raise validation_error(f"each of the {len(rungs)} budgets needs a trial. Raise this.", "run_cap")
        if self.trial_limits.get("full_trials") == 0:
            needed = math.ceil(sum(rungs) / rungs[-1])
            message = f"this is too little for one trial at each budget. Raise it to at least {needed}."
            raise validation_error(message, "limits", "full_trials")

    def _check_parameters(self) -> None:
        for name, parameter in self.parameters.items():
            check_name(name, "parameters", name)
            if self.method == "grid" and parameter.grid() is None:
                raise validation_error("a grid needs a list. Give values, or use method: bayes.", "parameters", name)
            group = self.nesting[name][0] if name in self.nesting else None
            if group and group in self.parameters:
                raise validation_error(f"this is a group, which holds {name}. Set that instead.", "parameters", group)
        Conditions(self.parameters)  # Its constructor validates every `when`.

    def _check_no_metric_is_needed(self) -> None:
        message = "this needs a metric. Add one, as in `metric: {name: val_loss, goal: minimize}`."
        if self.method in GUIDED_METHODS:
            raise validation_error(message, "method")
        for key in ("early_terminate", "pruner", "repeat", "recipe"):
            if getattr(self, key):
                raise validation_error(message, key)

    def _check_recipe_can_run(self, recipe: str) -> None:
        if self.objective.pattern is not None:
            raise validation_error("only a program uses this. A recipe logs with self.log.", "metric", "pattern")
        if self.program is not None or self.command is not None:
            raise validation_error("a trial runs either a recipe, or a program or command. Keep one.", "recipe")
        check_recipe_settings(recipe, self.parameters, self.training, is_grid=self.method == "grid")


def _set_nested(nested: dict[str, Any], path: Sequence[str], value: Any) -> None:
    """Set `nested[path[0]][path[1]]...` to `value`, and make the dicts on the way."""
    for key in path[:-1]:
        nested = nested.setdefault(key, {})
    nested[path[-1]] = value


def _whole_floats_to_ints(value: Any, kept: Sequence[float]) -> Any:
    if isinstance(value, dict):
        return {key: _whole_floats_to_ints(item, kept) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_floats_to_ints(item, kept) for item in value]
    if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**53 and value not in kept:
        return int(value)
    return value
