"""Words the advice for a program that has not logged the sweep's metric."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from isosweep.errors import suggest
from isosweep.script import frameworks
from isosweep.sweepfile.sections import Metric

_HOW_TO_LOG = {
    frameworks.LIGHTNING: "Log it with self.log in the LightningModule, or pass it to wandb.log or isosweep.report.",
    frameworks.HUGGING_FACE: (
        "Give the Trainer an eval_dataset and an eval_strategy, and name eval_loss or a key of compute_metrics with "
        "eval_ before it. Or pass it to wandb.log or isosweep.report."
    ),
    frameworks.LOOP: "Pass it to isosweep.report or wandb.log in the training loop, or set metric.pattern.",
}
"""The advice for a missing metric, by framework. A trainer's comes first, since its program may call modules too."""
_PATTERN_FOUND_NOTHING = "No line that it printed matches metric.pattern. Compare that with its lines in `sweep logs`."
_HOW_TO_LOG_ANYWHERE = (
    "Pass it to wandb.log or isosweep.report. If it does, let its Python keep the agent's PYTHONPATH. "
    "If it only prints it, set metric.pattern."
)


def fix_for_missing_metric(metric: Metric, logged: list[str], used: Collection[str], is_final: bool) -> str | None:
    """Return advice if the metric is not among the names that were `logged`, by a program that `used` those frameworks.

    Before the program's end, only another spelling of the metric gives any.
    """
    name = metric.name
    if not name or name in logged:
        return None
    if metric.pattern is not None:
        return _PATTERN_FOUND_NOTHING if is_final else None
    for logged_name in logged:
        if _letters_and_digits(logged_name) == _letters_and_digits(name):
            return f"Did you mean {logged_name!r}?"
    if not is_final:
        return None
    framework = next((each for each in _HOW_TO_LOG if each in used), None)
    if logged:
        suggestion = suggest(name, get_close_matches(name, logged, n=20, cutoff=0))
        # Hugging Face's trainer logs its training loss even if it never evaluates.
        lacks_evaluation = framework == frameworks.HUGGING_FACE and not any("eval" in key for key in logged)
        return f"{suggestion} {_HOW_TO_LOG[frameworks.HUGGING_FACE]}" if lacks_evaluation else suggestion
    return _HOW_TO_LOG_ANYWHERE if framework is None else _HOW_TO_LOG[framework]


def abridged(names: list[str]) -> str:
    """List the first few and the last few, since a script's own few keys tend to come before or after its many."""
    quoted = [repr(name[:60]) for name in names]
    if len(quoted) <= 10:
        return ", ".join(quoted)
    return f"{', '.join(quoted[:5])}, {', '.join(quoted[-5:])} and others"


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
