"""Estimates by how much chance moves a trial's value, from whatever a sweep's complete trials show of that.

Each function takes the complete trials of one rung with the best first, and returns None if they show nothing.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from scipy import special

from isosweep.analysis.params import has_log_scale, varied_params
from isosweep.analysis.response_surface import Array
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.parameters import value_key
from isosweep.sweepfile.schema import Sweep

_MAX_GROUPS = 5
"""How many of the best settings are looked at. Poor settings are often far noisier than good ones."""
_MAX_CURVES = 3
_MIN_FREEDOM = 3
_MIN_FIT_TRIALS = 8
_MAX_FIT_TRIALS = 256
_FAR_BEHIND = 4
"""How many times the median gap to the best trial is far behind. Noise alone seldom gets there."""
_MAX_CATEGORIES = 12
_MIN_CURVE_LENGTH = 6
_MAX_CURVE_END = 20
_LARGEST = 1e100
"""The largest multiple of the best value that is taken as it is, so that its square is finite."""


@dataclass(frozen=True)
class Noise:
    """Holds an estimate of the standard deviation of one trial's value."""

    source: Literal["seeds", "fit", "reruns", "curves"]
    deviation: float
    degrees_of_freedom: int

    @property
    def is_lower_bound(self) -> bool:
        """Whether the estimate may leave out what a new seed does. It then cannot show that a lead is real."""
        return self.source in ("reruns", "curves")

    def margin(self, first_count: int, second_count: int) -> float:
        """Return the difference that chance exceeds one time in twenty, between two means of that many trials."""
        quantile = 2.0 if self.is_lower_bound else float(special.stdtrit(self.degrees_of_freedom, 0.975))
        return quantile * self.deviation * math.sqrt(1 / first_count + 1 / second_count)


def group_by_settings(trials: Sequence[TrialWithCurve], with_seed: bool = False) -> list[list[TrialWithCurve]]:
    """Return the trials in groups that have the same parameters, in the order of each group's first trial."""
    groups: dict[Hashable, list[TrialWithCurve]] = defaultdict(list)
    for trial in trials:
        settings = [(name, value_key(value)) for name, value in trial.params.items() if with_seed or name != "seed"]
        groups[frozenset(settings)].append(trial)
    return list(groups.values())


def noise_between_seeds(trials: Sequence[TrialWithCurve]) -> Noise | None:
    """Return the spread among trials that differ only in their seed."""
    one_for_each_seed = [group[0] for group in group_by_settings(trials, with_seed=True)]
    return _pooled("seeds", group_by_settings(one_for_each_seed), _unit(trials))


def noise_between_reruns(trials: Sequence[TrialWithCurve]) -> Noise | None:
    """Return the spread among trials that have the very same parameters, and so perhaps the same seed."""
    return _pooled("reruns", group_by_settings(trials, with_seed=True), _unit(trials))


def noise_in_curves(trials: Sequence[TrialWithCurve]) -> Noise | None:
    """Return the jitter at the end of the best curves. Third differences take a curve's own slope and bend out."""
    unit = _unit(trials)
    differences: list[float] = []
    for trial in trials[:_MAX_CURVES]:
        if len(trial.curve) >= _MIN_CURVE_LENGTH:
            length = min(max(len(trial.curve) // 2, 4), _MAX_CURVE_END)
            differences += np.diff(_in_units(trial.curve[-length:], unit), n=3).tolist()
    if not any(differences):
        return None
    # One spike moves the mean size less than it would the mean square.
    spread = float(np.mean(np.abs(differences))) * math.sqrt(math.pi / 2)
    deviation = spread / math.sqrt(20)  # The weights 1, 3, 3 and 1 multiply a variance by 20.
    return Noise("curves", deviation * unit, len(differences))


def noise_around_fit(sweep: Sweep, trials: Sequence[TrialWithCurve]) -> Noise | None:
    """Return the scatter of the other trials around a polynomial fit, near the best one.

    What the fit misses counts as noise, so this errs on the high side.
    """
    first_by_value: dict[float | None, TrialWithCurve] = {}
    for group in group_by_settings(trials, with_seed=True):
        first_by_value.setdefault(group[0].value, group[0])  # An unused parameter repeats values, and fits exactly.
    unit = _unit(trials)
    distinct = list(first_by_value.values())
    return _tightest_fit(sweep, _without_far_worse(distinct, unit), unit) or _tightest_fit(sweep, distinct, unit)


def _tightest_fit(sweep: Sweep, distinct: list[TrialWithCurve], unit: float) -> Noise | None:
    """Fit ever fewer of the trials that are nearest to the first, and return the scatter that is bounded best."""
    positions = _positions(sweep, distinct)
    distances = np.linalg.norm(positions - positions[0], axis=1)
    # Ties go by the trials' numbers, since taking the better of two values would hide some of the scatter.
    order = np.lexsort(([trial.number for trial in distinct], distances))
    nearest = order[order != 0][:_MAX_FIT_TRIALS]
    values = _in_units([trial.value or 0 for trial in distinct], unit)

    fits = []
    while len(nearest) > _MIN_FREEDOM and (fit := _scatter(positions[nearest], values[nearest], unit)):
        fits.append(fit)
        nearest = nearest[: len(nearest) * 2 // 3]
    return min(fits, key=_upper_bound, default=None)


def _without_far_worse(trials: list[TrialWithCurve], unit: float) -> list[TrialWithCurve]:
    """Leave out the trials that are much further behind than most, such as those that nearly diverged."""
    values = _in_units([trial.value or 0 for trial in trials], unit)
    gaps = np.abs(values - values[0])
    count = len(trials)
    while (kept := int(np.sum(gaps <= _FAR_BEHIND * np.median(gaps[:count])))) < count:
        count = kept
    return trials[: max(count, len(trials) // 2, _MIN_FIT_TRIALS)]


def _pooled(source: Literal["seeds", "reruns"], groups: list[list[TrialWithCurve]], unit: float) -> Noise | None:
    """Return the standard deviation within the best groups. One whose values are all equal shows nothing of chance."""
    samples = [_in_units([trial.value or 0 for trial in group], unit) for group in groups]
    samples = [sample for sample in samples if np.ptp(sample) > 0][:_MAX_GROUPS]
    if not samples:
        return None
    squares = sum(float(np.var(sample)) * len(sample) for sample in samples)
    freedom = sum(len(sample) - 1 for sample in samples)
    return Noise(source, math.sqrt(squares / freedom) * unit, freedom)


def _scatter(positions: Array, values: Array, unit: float) -> Noise | None:
    """Fit the values with a parabola for each column, and with products and cubes if there are enough values."""
    count, width = positions.shape
    design = np.column_stack([np.ones(count), positions, positions**2])
    if design.shape[1] + math.comb(width, 2) <= count - _MIN_FREEDOM - 2:
        design = np.column_stack([design, *(first * second for first, second in combinations(positions.T, 2))])
    if design.shape[1] + width <= count - _MIN_FREEDOM - 2:
        design = np.column_stack([design, positions**3])
    coefficients, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
    freedom = count - int(rank)
    if freedom < _MIN_FREEDOM:
        return None
    residuals = values - design @ coefficients
    return Noise("fit", float(np.linalg.norm(residuals)) / math.sqrt(freedom) * unit, freedom)


def _upper_bound(noise: Noise) -> float:
    """Return the standard deviation that the true one is below, with a confidence of 99.5%."""
    freedom = noise.degrees_of_freedom
    return noise.deviation * math.sqrt(freedom / float(special.chdtri(freedom, 0.995)))


def _positions(sweep: Sweep, trials: Sequence[TrialRecord]) -> Array:
    """Return a row for each trial, with a column from 0 to 1 for each number and for each category but the first."""
    columns = [np.zeros(len(trials))]
    for name in varied_params(trials):
        values = [trial.params.get(name) for trial in trials]
        numbers = [value for value in values if is_number(value)]
        if name == "seed":
            continue
        if len(numbers) + values.count(None) < len(values):
            labels = np.array([repr(value) for value in values])
            columns += [(labels == label).astype(float) for label in np.unique(labels)[1:_MAX_CATEGORIES]]
        elif numbers:
            column = np.array([value if is_number(value) else min(numbers) for value in values], float)
            is_log = name in sweep.parameters and has_log_scale(sweep.parameters[name], numbers)
            column = np.log(column) if is_log else np.clip(column, -_LARGEST, _LARGEST)
            columns.append((column - column.min()) / (np.ptp(column) or 1))
    return np.column_stack(columns[1:] or columns)


def _unit(trials: Sequence[TrialRecord]) -> float:
    """Return the size of the best value that is not 0."""
    return next((abs(trial.value) for trial in trials if trial.value), 1.0)


def _in_units(values: Sequence[float], unit: float) -> Array:
    return np.clip([value / unit for value in values], -_LARGEST, _LARGEST)
