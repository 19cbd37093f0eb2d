"""Gathers a script's metrics from every source, and puts the best one for a sweep first."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from isosweep.code.frameworks import Framework
from isosweep.code.init.metrics.candidate import Candidate, Mixing, Timing
from isosweep.code.init.metrics.logged import logged_metrics
from isosweep.code.init.metrics.meaning import Stage
from isosweep.code.init.metrics.printed import printed_metrics
from isosweep.code.init.metrics.trainers import hugging_face_metrics, monitored_metrics
from isosweep.code.init.source.project import Project
from isosweep.code.init.words import words_of

_BOOKKEEPING = frozenset({"epoch", "step", "iter", "iteration", "lr", "rate", "time", "norm", "speed", "memory"})


def ranked_metrics(project: Project, framework: Framework | None, config: dict[str, Any]) -> list[Candidate]:
    """Return the candidates with the best first, and each logged name once. `config` holds the script's settings."""
    logged = list(logged_metrics(project, framework))
    if framework is Framework.HUGGING_FACE:
        logged += hugging_face_metrics(project, config)
    if framework is Framework.LIGHTNING:  # Its stages are told apart when the trial runs.
        logged = _with_monitors(logged, list(monitored_metrics(project, config)))
    else:
        logged = _with_collisions(logged)
    logged = [metric for metric in logged if not _is_bookkeeping(metric)]

    # A printed value must not be counted together with a logged one.
    names = {metric.name for metric in logged}
    printed = [
        replace(metric, name=f"printed_{metric.name}") if metric.name in names else metric
        for metric in _with_collisions(list(printed_metrics(project)))
    ]
    distinct: dict[tuple[str, str], Candidate] = {}
    for metric in sorted(logged + printed, key=lambda metric: metric.rank):
        distinct.setdefault((metric.name, metric.origin if metric.pattern else ""), metric)
    return list(distinct.values())


def _is_bookkeeping(metric: Candidate) -> bool:
    """Return whether a value is a counter, a time or the like. A callback may monitor the step, to keep the latest."""
    words = words_of(metric.name)
    is_counter = bool(words) and {"global", "step", "epoch"}.issuperset(words)
    return is_counter or (metric.goal is None and not _BOOKKEEPING.isdisjoint(words))


def _with_collisions(metrics: list[Candidate]) -> list[Candidate]:
    """Mark the metrics whose name or line is also given elsewhere, for other data or for single batches."""
    kinds = defaultdict(set)
    for metric in metrics:
        kinds[metric.pattern or metric.name].add((metric.stage, metric.timing is Timing.PER_BATCH))
    return [
        replace(metric, mixing=Mixing.UNORDERED) if len(kinds[metric.pattern or metric.name]) > 1 else metric
        for metric in metrics
    ]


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
