"""Finds the metrics that a trainer's settings name: what callbacks monitor, and what Hugging Face evaluates."""

import ast
from collections.abc import Iterator
from typing import Any

from isosweep.code.init.metrics.candidate import Candidate, Channel
from isosweep.code.init.metrics.logged import dict_keys
from isosweep.code.init.metrics.meaning import Stage, goal_of, stage_of
from isosweep.code.init.source.constants import texts_of, value_of
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name

_GOAL_BY_MODE = {"min": "minimize", "max": "maximize"}
_GOAL_BY_GREATER_IS_BETTER = {"true": "maximize", "false": "minimize"}
_HUGGING_FACE = "Hugging Face's Trainer"


def monitored_metrics(project: Project, config: dict[str, Any]) -> Iterator[Candidate]:
    """Yield what each callback monitors, in the config and in the source, with the goal that its `mode` gives."""
    for key, name in config.items():
        if key.rpartition(".")[2] == "monitor" and isinstance(name, str) and "${" not in name:
            yield _monitored(name, config.get(key.removesuffix("monitor") + "mode"), f"{key} in the config")
    for call in project.nodes(ast.Call):
        for name in texts_of(project, argument(call, "monitor"))[:1]:
            yield _monitored(name, value_of(project, argument(call, "mode")), project.place_of(call))


def hugging_face_metrics(project: Project, config: dict[str, Any]) -> Iterator[Candidate]:
    """Yield the trainer's losses, the keys of its `compute_metrics`, and the metric by which it picks a model."""
    trainers = [call for call in project.nodes(ast.Call) if last_name(call).endswith("Trainer")]
    is_in_config = any(str(value).endswith("Trainer") for value in config.values())
    if trainers or is_in_config:
        yield Candidate("train_loss", Stage.TRAINING, Channel.LOGGED, _HUGGING_FACE, "minimize")
    if not (is_in_config or any(map(_may_evaluate, trainers)) or (trainers and project.calls("evaluate"))):
        return
    strategy = _setting(project, config, "eval_strategy") or _setting(project, config, "evaluation_strategy")
    is_evaluated = strategy not in (None, "no") or bool(project.calls("evaluate"))
    condition = None if is_evaluated else "eval_strategy is steps or epoch"

    keys = [key for call in trainers for key in dict_keys(project, argument(call, "compute_metrics"))]
    for name in [f"eval_{key.removeprefix('eval_')}" for key in ("loss", *keys)]:
        yield Candidate(name, Stage.VALIDATION, Channel.LOGGED, _HUGGING_FACE, goal_of(name), condition=condition)
    if best := _setting(project, config, "metric_for_best_model"):
        name = f"eval_{str(best).removeprefix('eval_')}"
        stated_goal = _GOAL_BY_GREATER_IS_BETTER.get(str(_setting(project, config, "greater_is_better")).lower())
        goal = stated_goal or goal_of(name) or "maximize"
        origin = "metric_for_best_model"
        yield Candidate(name, Stage.VALIDATION, Channel.LOGGED, origin, goal, is_monitored=True, condition=condition)


def _monitored(name: str, mode: Any, origin: str) -> Candidate:
    goal = _GOAL_BY_MODE.get(str(mode)) or goal_of(name) or "minimize"
    return Candidate(name, stage_of(name), Channel.MONITORED, origin, goal, is_monitored=True)


def _may_evaluate(trainer: ast.Call) -> bool:
    passes_unnamed = any(keyword.arg is None for keyword in trainer.keywords)
    return passes_unnamed or argument(trainer, "eval_dataset", 4) is not None


def _setting(project: Project, config: dict[str, Any], name: str) -> Any:
    """Return a value of `TrainingArguments`, from the config or from a call in the source, or None."""
    in_config = [value for key, value in config.items() if key.rpartition(".")[2] == name]
    in_source = [value_of(project, argument(call, name)) for call in project.nodes(ast.Call)]
    return next((value for value in (*in_config, *in_source) if value is not None), None)
