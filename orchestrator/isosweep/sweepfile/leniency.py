"""Keys and values that W&B lets pass. They are taken out before validation, most with a warning."""

from collections.abc import Iterable, Iterator
from typing import Any

from isosweep.errors import suggest
from isosweep.sweepfile.document import Location
from isosweep.sweepfile.metric import Metric
from isosweep.sweepfile.pruning import EarlyTerminate
from isosweep.sweepfile.schema import Sweep

TOP_KEYS = [key for key in Sweep.model_fields if key != "nesting"]
IDLE = {
    "": ("apiVersion", "kind", "controller", "settings", "$schema"),
    "metric": ("impute", "impute_while_running"),
}
"""W&B's keys that have no meaning here, by section."""
LAUNCH_KEYS = ("job", "image_uri", "scheduler")


def pardon(values: dict[str, Any], anchors: Iterable[str]) -> Iterator[tuple[Location, str]]:
    """`anchors` are the top-level keys that hold something for an alias, which is reason enough to be there."""
    for key in [key for key in values if key in LAUNCH_KEYS]:
        del values[key]
        yield (key,), "this is for W&B's own schedulers, and is ignored. Trials run wherever `sweep agent` does."
    yield from _unknown(values, (), TOP_KEYS, [*IDLE[""], *anchors])
    for key, model in (("metric", Metric), ("early_terminate", EarlyTerminate)):
        if isinstance(values.get(key), dict):
            yield from _unknown(values[key], (key,), list(model.model_fields), IDLE.get(key, ()))
    metric = values.get("metric")
    if isinstance(metric, dict) and metric.get("goal", "minimize") not in ("minimize", "maximize"):
        goal = metric.pop("goal")
        meant = next((word for word in ("maximize", "minimize") if str(goal).lower().startswith(word[:3])), goal)
        fix = suggest(meant, ("minimize", "maximize"))
        yield ("metric", "goal"), f"{goal!r} is not a goal, so the metric is minimized, as in W&B. {fix}"


def _unknown(
    section: dict[str, Any], where: Location, known: list[str], idle: Iterable[str]
) -> Iterator[tuple[Location, str]]:
    for key in [key for key in section if key not in known]:
        del section[key]
        if key not in idle:
            yield (*where, key), f"unknown key, which is ignored. {suggest(key, known)}"
