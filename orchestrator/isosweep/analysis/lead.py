"""Judges whether the best trial's lead is more than noise, and gives the command that would find out."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Literal

from isosweep.analysis import noise
from isosweep.analysis.formatting import format_count, format_number
from isosweep.analysis.noise import Noise
from isosweep.analysis.recommend import LrPowerLaw
from isosweep.analysis.repeats import describe_repeats, seed_changed_nothing, tied_with_best
from isosweep.protocol.records import Leader, TrialWithCurve
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import MAX_REPEATED, Repeat

Verdict = Literal["clear", "noise", "unknown"]

_MAX_CONTENDERS = 5
_MAX_RELATIVE_LEAD = 100
"""The largest lead, as a multiple of the best value, that is also given as a percentage."""
_NOISE_SENTENCES = {
    "seeds": "Trials that differ only in their seed scatter by {}.",
    "fit": "Results scatter by {} around a smooth fit.",
    "reruns": "Trials with the same settings scatter by {}.",
    "curves": "The best curves jitter by {} at their end.",
}


@dataclass(frozen=True)
class Lead:
    """Says how far the best trial is ahead, and whether that could be chance."""

    verdict: Verdict
    sentences: list[str]
    repeat: Repeat | None = None
    """The repeats that would settle it, or None if there is no need for any."""
    best_in_mean: TrialWithCurve | None = None
    """A trial with the settings that are best in the mean over their trials, if the best trial has others."""


def judge_lead(sweep: Sweep, complete: Sequence[TrialWithCurve], law: LrPowerLaw | None = None) -> Lead:
    """Compare the best trial with those that have other settings. `complete` are of one rung, with the best first.

    Trials that differ only in their seed count as one, with their mean. A lead is clear only if an estimate that
    includes the effect of the seed says so, and no other estimate speaks against it.
    """
    sign = sweep.objective.sign
    best, *rivals = sorted(noise.group_by_settings(complete), key=lambda group: sign * _mean_value(group))
    lead = _compare(sweep, best, rivals, _estimate_noise(sweep, complete, law) if rivals else [])
    return lead if best[0] is complete[0] else replace(lead, best_in_mean=best[0])


def _compare(
    sweep: Sweep, best: list[TrialWithCurve], rivals: list[list[TrialWithCurve]], estimates: list[Noise]
) -> Lead:
    """Judge the lead of the best settings over the others, which are in order."""
    if not rivals:
        alone = "It is the only trial that completed." if len(best) == 1 else "No other settings have completed."
        return Lead("unknown", [alone])
    gaps = [abs(_mean_value(group) - _mean_value(best)) for group in rivals]
    sentences = list(_describe_gaps(best, rivals, gaps))

    decisive = max(estimates, key=lambda estimate: estimate.margin(1, 1), default=None)
    if decisive is not None:
        sentences.append(_NOISE_SENTENCES[decisive.source].format(_format_size(decisive.deviation, digits=2)))
    margins = [decisive.margin(_count_seeds(best), _count_seeds(group)) if decisive else 0 for group in rivals]
    contenders = sum(gap <= margin for gap, margin in zip(gaps, margins, strict=True))
    if contenders:
        sentences.append(f"By that measure, {format_count(contenders, 'other setting')} may be as good.")
        return Lead("noise", sentences, Repeat(top=min(1 + contenders, _MAX_CONTENDERS)))
    if any(not estimate.is_lower_bound for estimate in estimates):
        return Lead("clear", [*sentences, "Chance would seldom give so large a lead."])
    sentences.append("These trials do not show how far a new seed would move a result.")
    return Lead("unknown", sentences, Repeat(top=min(1 + len(rivals), Repeat().top)))


def judge_leaders(sweep: Sweep, leaders: Sequence[Leader]) -> Lead:
    """Say what the leaders' repeats have shown, and ask for twice the seeds if that is not enough."""
    sentences = list(describe_repeats(leaders, sweep.objective.name))
    if leaders[0].mean is None or len(leaders) == 1 or seed_changed_nothing(leaders):
        return Lead("unknown", sentences)
    if not tied_with_best(leaders):
        return Lead("clear", sentences)
    done = sweep.repeat or Repeat()
    more = Repeat(top=done.top, seeds=min(2 * done.seeds, MAX_REPEATED))
    return Lead("noise", sentences, more if more != done else None)


def repeat_command(sweep: Sweep, repeat: Repeat) -> str:
    """Return the command that runs those repeats."""
    flags = f"--top {repeat.top} --seeds {repeat.seeds}"
    name = shlex.quote(sweep.name)
    return f"sweep repeat {flags} -- {name}" if name.startswith("-") else f"sweep repeat {name} {flags}"


def _estimate_noise(sweep: Sweep, complete: Sequence[TrialWithCurve], law: LrPowerLaw | None) -> list[Noise]:
    """Return the most exact of the estimates that include the effect of the seed, and all of the lower bounds."""
    between_seeds = noise.noise_between_seeds(complete)
    whole = [between_seeds]
    if between_seeds is None or between_seeds.degrees_of_freedom == 1:
        whole.append(noise.noise_around_fit(sweep, complete))
        if law is not None and len({trial.value for trial in complete}) == len(complete):
            whole.append(Noise("fit", law.scatter, law.surface.degrees_of_freedom))
    most_exact = min(filter(None, whole), key=lambda estimate: estimate.margin(1, 1), default=None)
    return list(filter(None, [most_exact, noise.noise_between_reruns(complete), noise.noise_in_curves(complete)]))


def _describe_gaps(best: list[TrialWithCurve], rivals: list[list[TrialWithCurve]], gaps: list[float]) -> Iterator[str]:
    """Give sentences that compare the best settings with the others, which are in order."""
    size = abs(_mean_value(best))
    lead = gaps[0]
    amount = _format_size(lead, digits=4)
    if lead / _MAX_RELATIVE_LEAD < size:
        amount += f" ({lead / size:.1%})"
    rival = rivals[0][0].number
    if len(best) == len(rivals[0]) == 1:
        yield f"Trial {rival} is next, {amount} behind." if lead else f"Trial {rival} has the same value."
    else:
        yield f"In the mean over the trials that share them, the settings of trial {rival} are {amount} behind."
    if len(rivals) > 1:
        close_count = sum(gap <= size / 100 for gap in gaps)
        yield f"Of the {len(rivals):,} other settings that completed, {close_count or 'none'} came within 1%."


def _mean_value(group: Sequence[TrialWithCurve]) -> float:
    return float(mean(trial.value or 0 for trial in group))


def _count_seeds(group: Sequence[TrialWithCurve]) -> int:
    return len(noise.group_by_settings(group, with_seed=True))


def _format_size(size: float, digits: int) -> str:
    rounded = float(f"{size:.{digits}g}")
    return format_number(rounded) if math.isfinite(rounded) else "more than 1e+308"
