"""Gathers a script's metrics from every source, and puts the best one for a sweep first."""

from dataclasses import replace
from typing import Any

from isosweep.code.frameworks import Framework
from isosweep.code.init.metrics.candidate import Candidate, Stage
from isosweep.code.init.metrics.logged import logged_metrics
from isosweep.code.init.metrics.printed import printed_metrics
from isosweep.code.init.metrics.trainers import hugging_face_metrics, monitored_metrics
from isosweep.code.init.source.project import Project
from isosweep.code.init.words import words_of

_BOOKKEEPING = frozenset({"epoch", "step", "iter", "iteration", "lr", "rate", "time", "norm", "speed", "memory"})


def ranked_metrics(project: Project, framework: Framework | None, config: dict[str, Any]) -> list[Candidate]:
    """Return the candidates with the best first, and each name once. `config` holds the script's settings."""
    logged = list(logged_metrics(project, framework))
    if framework is Framework.HUGGING_FACE:
        logged += hugging_face_metrics(project, config)
    if framework is Framework.LIGHTNING:
        logged = _with_monitors(logged, list(monitored_metrics(project, config)))
    logged = [metric for metric in logged if metric.goal or _BOOKKEEPING.isdisjoint(words_of(metric.name))]

    # A printed value must not be counted together with a logged one.
    names = {metric.name for metric in logged}
    printed = [
        replace(metric, name=f"printed_{metric.name}") if metric.name in names else metric
        for metric in printed_metrics(project)
    ]
    by_name: dict[str, Candidate] = {}
    for metric in sorted(logged + printed, key=lambda metric: metric.rank):
        by_name.setdefault(metric.name, metric)
    return list(by_name.values())


def _with_monitors(logged: list[Candidate], monitors: list[Candidate]) -> list[Candidate]:
    """Return the logged metrics with the goals of the callbacks that monitor them, and then the monitored ones."""
    goals = {monitor.name: monitor.goal for monitor in reversed(monitors)}
    marked = []
    for metric in logged:
        if metric.name in goals:
            stage = Stage.VALIDATION if metric.stage == Stage.UNKNOWN else metric.stage
            metric = replace(metric, goal=goals[metric.name], stage=stage, is_monitored=True)
        marked.append(metric)
    return marked + monitors
