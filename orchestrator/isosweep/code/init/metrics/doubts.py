"""Says what the user must check about the metric that was chosen."""

from collections.abc import Iterator

from isosweep.code.init.metrics.candidate import Candidate, Channel, Mixing, Timing
from isosweep.code.init.metrics.meaning import Stage


def metric_doubts(metrics: list[Candidate]) -> list[str]:
    """Return sentences on the first of the candidates."""
    if not metrics:
        return [
            "No metric was found, so the search is random. Name the one that the script logs under `metric`, or call "
            "`isosweep.report(val_loss=...)` in the script. Then use `method: bayes`."
        ]
    metric, *others = metrics
    doubts = [*_meaning_doubts(metric), *_value_doubts(metric), *metric.pattern_doubts]
    has_other_terms = any(other.is_loss_term and other.stage == metric.stage for other in others)
    if metric.is_loss_term and has_other_terms and not metric.is_monitored:
        doubts.append(f"{metric.name} seems to be one of several losses. Check that it is the one to optimise.")
    return doubts


def _meaning_doubts(metric: Candidate) -> Iterator[str]:
    name = metric.name
    if metric.goal is None:
        yield f"Nothing says whether less of {name} is better. If more is, write `goal: maximize`."
    if metric.stage == Stage.TRAINING:
        yield f"{name} seems to be measured on the training data, and no validation metric was found."
    if metric.stage == Stage.UNKNOWN and metric.channel != Channel.REPORTED:
        yield f"Nothing says on which data {name} is measured. Check that it is the one to optimise."


def _value_doubts(metric: Candidate) -> Iterator[str]:
    name = metric.name
    if metric.mixing is Mixing.UNORDERED:
        yield (
            f"The script gives {name} in the same way for different data, so a trial's value may come from the "
            "wrong data. Give each a name of its own, and run `sweep init` again."
        )
    if metric.timing is Timing.PER_BATCH:
        yield f"{name} is given for single batches, so a trial's value is its last one, and is noisy."
    if metric.timing is Timing.BEFORE_TRAINING:
        yield f"{name} seems to be measured before the training. Log one that is measured after it."
    if metric.condition:
        yield f"{name} is logged only if {metric.condition}. Make sure of that in `command`."
    if metric.channel == Channel.MONITORED:
        yield f"A callback monitors {name}, but no call that logs it was found. Check the name."
