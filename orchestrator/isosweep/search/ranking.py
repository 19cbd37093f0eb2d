"""Ranks a sweep's unfinished trials against a new one, by what training each to its end may gain.

The model in `curve_model` draws many possible sets of last losses. In each draw, a loss has a utility that is 1 for the
lowest and falls off quickly above it. A trial's gain is the mean utility that it adds to that of the trials which are
complete or running. `isosweep.search.policies.freeze_thaw` acts on the ranking.
"""

import heapq
import logging
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from isosweep.search.curve_model import CurveModel, Kernel, LossScale, Points, fit_kernel
from isosweep.search.data_shares import DataShares
from isosweep.search.large_values import compress
from isosweep.search.samplers import Suggestion
from isosweep.search.unit_cube import Array, UnitCube
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.sampling import sample_sobol
from isosweep.sweepfile.schema import Params, Sweep

log = logging.getLogger("isosweep")

_MAX_OPENING_TRIALS = 10
_MIN_CANDIDATES = 512
_CANDIDATES_PER_TRIAL = 4
_SHORTLIST = 96
"""How many of the candidates for a new trial are drawn jointly."""
_MAX_POINTS = 240
"""How many losses the model sees. Its time grows as the cube of this."""
_REFIT_GROWTH = 1.25
"""The kernel is fitted again once the number of reports has grown by this factor."""
_WHOLE_CURVES = 2
"""How many of the longest curves the model sees in full."""
_DRAWS = 256
_MIN_DISTANCE = 0.09
"""How far a new trial keeps from the others in the unit cube. Nearer than that, it would mostly repeat one."""
_TRIALS_AT_MIN_DISTANCE = 30
"""The number of trials past which a new trial may come nearer to the others than `_MIN_DISTANCE`."""
_TOLERANCE = 0.3
"""How far above the lowest loss, in standard deviations of all losses, the utility has fallen to 1/e."""
_COST_EXPONENT = 0.5
"""A score is the gain over the data still needed, to this power. It is below 1 since a poor trial is not finished."""
_AHEAD_SHARE = 0.25
"""A trial is ahead if it is among this share of the best, of those that have seen as much data."""
_MIN_TRIALS_TO_BE_AHEAD = 3
_AHEAD_FACTOR = 4
"""The score of a trial that is ahead counts this many times, since the model underrates a small lead that will grow."""


@dataclass(frozen=True)
class Prospect:
    """Holds what is expected of an unfinished trial."""

    score: float = 0
    """How much the trial deserves a slot. A higher score is better."""
    loss: float = math.inf
    """The trial's predicted last loss, on the model's own scale."""
    chance: float = 1
    """The probability that the trial would end as the best of those so far."""
    is_ahead: bool = False
    """Whether successive halving would let the trial go on, whatever the model predicts."""


@dataclass(frozen=True)
class Ranking:
    """Compares the unfinished trials, by number, with the best new one."""

    basis: Hashable
    """A key that is equal for two rankings that were made from the same curves and the same running trials."""
    prospects: dict[int, Prospect] = field(default_factory=dict)
    best_complete_loss: float = math.inf
    """The loss of the best complete trial, on the same scale as the prospects' losses."""
    new: Suggestion | None = None
    """The best new trial, or None if there is no candidate and its parameters are to be drawn at random."""
    new_score: float = math.inf

    def prospect(self, trial: StoredTrial) -> Prospect:
        """Return what is expected of a trial, which may be later than the ranking."""
        return self.prospects.get(trial.number, Prospect())


@dataclass(frozen=True)
class _Curve:
    """Holds what the model is shown of one trial."""

    number: int
    position: Array
    state: str
    is_running: bool
    is_ahead: bool
    shares: list[float]
    losses: list[float]
    """The loss at each of the `shares`. It is infinite where the trial's parameters made it fail."""


class Ranker:
    """Makes the rankings for one sweep. Only one of the functions that `prepare` returns may run at a time."""

    def __init__(self, sweep: Sweep, shares: DataShares) -> None:
        self._sweep = sweep
        self._shares = shares
        self._cube = UnitCube(sweep)
        self._candidates = _Candidates(sweep, self._cube)
        self._positions: list[Array] = []
        self._changes = 0
        self._kernel: Kernel | None = None
        self._reports_at_fit = 0
        self._thread_pools = ThreadpoolController()

    def observe(self, previous: StoredTrial | None, trial: StoredTrial) -> None:
        """Record that a trial is new or has changed. New trials must come in the order of their numbers."""
        if previous is None:
            self._positions.append(self._cube.position(trial.params))
        if previous is None or len(trial.curve) != len(previous.curve) or trial.has_ended != previous.has_ended:
            self._changes += 1

    def basis(self, running: Collection[int]) -> Hashable:
        """Return the `basis` that a ranking would have now."""
        return self._changes, frozenset(running)

    def prepare(self, trials: Sequence[StoredTrial], running: Collection[int]) -> Callable[[], Ranking]:
        """Return a function that ranks the trials as they are now. It is the slow part, and needs no lock.

        `running` are the numbers of the trials that are expected to train on, and so need no other trial like them.
        """
        sign = self._sweep.objective.sign
        reported = [trial for trial in trials if trial.curve]
        leading = heapq.nsmallest(
            _WHOLE_CURVES, reported, key=lambda trial: (-self._shares.seen_by(trial), trial.curve[-1] * sign)
        )
        whole = {trial.number for trial in leading}
        ahead = _trials_ahead(reported, sign)
        curves = [
            self._curve(trial, trial.number in running, trial.number in ahead, trial.number in whole)
            for trial in trials
        ]
        report_count = sum(len(trial.curve) for trial in trials)
        return partial(self._rank_or_give_up, curves, report_count, self.basis(running))

    def _curve(self, trial: StoredTrial, is_running: bool, is_ahead: bool, is_whole: bool) -> _Curve:
        """Return a trial's first value, its latest and one between them, or if `is_whole` those of all its reviews.

        The whole curves let the model compare any other trial with them at the same amount of data.
        """
        metric = self._sweep.objective
        count = len(trial.curve)
        shown = {1, round(math.sqrt(count)), count} if count else set()
        if is_whole:
            shown.update(filter(self._shares.is_review, range(1, count)))
        loss_by_share = {}
        for reports in sorted(shown):
            values = trial.curve[:reports] if metric.summary == "best" else trial.curve[reports - 1 : reports]
            loss_by_share[self._shares.after(reports)] = min(value * metric.sign for value in values)
        if trial.state == "complete":
            loss_by_share[1] = math.inf if trial.value is None else trial.value * metric.sign
        elif trial.failed_by_params:
            loss_by_share[self._shares.seen_by(trial)] = loss_by_share[1] = math.inf
        state = trial.state if trial.has_ended else "unfinished"
        position = self._positions[trial.number]
        shares, losses = list(loss_by_share), [compress(loss) for loss in loss_by_share.values()]
        return _Curve(trial.number, position, state, is_running, is_ahead, shares, losses)

    def _rank_or_give_up(self, curves: list[_Curve], report_count: int, basis: Hashable) -> Ranking:
        try:
            # The matrices are small, and more threads only wait for each other while trials keep the cores busy.
            with self._thread_pools.limit(limits=1, user_api="blas"):
                return self._rank(curves, report_count, basis)
        except Exception:  # A numerical failure would come again at every request, and stop all of the sweeps.
            log.exception("The model of the learning curves failed, so the next trial is drawn at random.")
            return Ranking(basis, new_score=0)

    def _rank(self, curves: list[_Curve], report_count: int, basis: Hashable) -> Ranking:
        params, positions = self._candidates.untried([curve.position for curve in curves])
        first_untried = Suggestion(params[0], "qmc") if params else None
        shown = _select_curves(curves)
        if not any(math.isfinite(loss) for curve in shown for loss in curve.losses):
            return Ranking(basis, new=first_untried)

        model, scale = self._fit(shown, report_count)
        shortlist = _shortlist(model, positions, curves)
        unfinished = [curve for curve in shown if curve.state == "unfinished"]
        drawn_positions = np.vstack([*(curve.position for curve in unfinished), positions[shortlist]])
        rng = np.random.default_rng([self._sweep.seed, len(curves), report_count])
        draws = model.sample(drawn_positions, _DRAWS, rng) if len(drawn_positions) else np.empty((_DRAWS, 0))

        complete_losses = [curve.losses[-1] for curve in curves if curve.state == "complete"]
        best_complete = float(scale(np.array([min(complete_losses)]))[0]) if complete_losses else math.inf
        gains = _gains(draws, best_complete, [curve.is_running for curve in unfinished])
        prospects = _prospects(unfinished, draws, gains, best_complete)

        is_opening = len(curves) < min(self._cube.parameter_count + 2, _MAX_OPENING_TRIALS)
        if first_untried is None or is_opening:
            return Ranking(basis, prospects, best_complete, first_untried, math.inf if first_untried else 0)
        new_gains = gains[len(unfinished) :]
        new = Suggestion(params[shortlist[new_gains.argmax()]], "freeze_thaw")
        return Ranking(basis, prospects, best_complete, new, float(new_gains.max()))

    def _fit(self, curves: list[_Curve], report_count: int) -> tuple[CurveModel, LossScale]:
        positions = np.array([curve.position for curve in curves for _ in curve.shares])
        seen = Points(positions, np.log([share for curve in curves for share in curve.shares]))
        losses = np.array([loss for curve in curves for loss in curve.losses])
        scale = LossScale(losses)
        if self._kernel is None or report_count >= _REFIT_GROWTH * self._reports_at_fit:
            self._kernel = fit_kernel(seen, scale(losses))
            self._reports_at_fit = report_count
        return CurveModel(self._kernel, seen, scale(losses)), scale


class _Candidates:
    """Holds the parameters that a new trial may get: the centre of the ranges, and then Sobol points."""

    def __init__(self, sweep: Sweep, cube: UnitCube) -> None:
        self._sweep = sweep
        self._cube = cube
        self._drawn = 0
        self._by_position: dict[bytes, tuple[Params, Array]] = {}
        self._add({name: parameter.value_at(0.5) for name, parameter in sweep.parameters.items()})

    def untried(self, tried_positions: Sequence[Array]) -> tuple[list[Params], Array]:
        """Return the candidates that no trial has had, in order, and their positions."""
        while self._drawn < max(_MIN_CANDIDATES, _CANDIDATES_PER_TRIAL * len(tried_positions)):
            self._add(sample_sobol(self._sweep.parameters, self._sweep.seed, self._drawn))
            self._drawn += 1
        tried = {position.tobytes() for position in tried_positions}
        untried = [candidate for key, candidate in self._by_position.items() if key not in tried]
        if not untried:
            return [], np.empty((0, len(tried_positions[0])))
        return [params for params, _ in untried], np.array([position for _, position in untried])

    def _add(self, drawn: Params) -> None:
        params = self._sweep.conditions.active(drawn)
        position = self._cube.position(params)
        self._by_position.setdefault(position.tobytes(), (params, position))


def _trials_ahead(trials: list[StoredTrial], sign: int) -> set[int]:
    """Return the numbers of the unfinished trials whose latest value is among the best at that report."""
    unfinished = [trial for trial in trials if not trial.has_ended]
    losses_by_length = {
        length: sorted(trial.curve[length - 1] * sign for trial in trials if len(trial.curve) >= length)
        for length in {len(trial.curve) for trial in unfinished}
    }
    ahead = set()
    for trial in unfinished:
        losses = losses_by_length[len(trial.curve)]
        if len(losses) >= _MIN_TRIALS_TO_BE_AHEAD and trial.curve[-1] * sign <= losses[int(_AHEAD_SHARE * len(losses))]:
            ahead.add(trial.number)
    return ahead


def _select_curves(curves: list[_Curve]) -> list[_Curve]:
    """Return the curves that fit in the model: the unfinished ones, and then the best and the latest in turn."""
    unfinished = [curve for curve in reversed(curves) if curve.state == "unfinished"]
    unfinished.sort(key=lambda curve: curve.is_running)  # A trial that waits must be ranked. A running one need not.
    ended = [curve for curve in reversed(curves) if curve.state != "unfinished" and curve.losses]
    best = sorted(ended, key=lambda curve: curve.losses[-1])
    selected = {}
    point_count = 0
    for curve in chain(unfinished, *zip(best, ended, strict=True)):
        if curve.number not in selected and point_count < _MAX_POINTS:
            selected[curve.number] = curve
            point_count += max(1, len(curve.losses))
    return list(selected.values())


def _shortlist(model: CurveModel, positions: Array, curves: list[_Curve]) -> list[int]:
    """Return the indices of the positions that may end lowest. Those next to a trial count only if all are."""
    distances = cdist(positions, [curve.position for curve in curves]).min(axis=1)
    min_distance = _MIN_DISTANCE * math.sqrt(min(1, _TRIALS_AT_MIN_DISTANCE / len(curves)))
    mean, deviation = model.predict(positions)
    ranked: list[int] = np.argsort(mean - 2 * deviation, kind="stable").tolist()
    distant = [index for index in ranked if distances[index] >= min_distance]
    return (distant or ranked)[:_SHORTLIST]


def _gains(draws: Array, best_complete: float, is_running: list[bool]) -> Array:
    """Return the gain of each column of the draws. `is_running` is about their first columns."""
    lowest = draws.min(axis=1, initial=best_complete, keepdims=True)
    secured = draws[:, np.flatnonzero(is_running)].min(axis=1, initial=best_complete, keepdims=True)
    added_utility = np.exp((lowest - draws) / _TOLERANCE) - np.exp((lowest - secured) / _TOLERANCE)
    gains: Array = np.maximum(added_utility, 0).mean(axis=0)
    return gains


def _prospects(unfinished: list[_Curve], draws: Array, gains: Array, best_complete: float) -> dict[int, Prospect]:
    """Return the prospect of each unfinished trial. The first columns of `draws` and `gains` are theirs."""
    best_started = draws[:, : len(unfinished)].min(axis=1, initial=best_complete)
    prospects = {}
    for column, curve in enumerate(unfinished):
        remaining = max(1 - max(curve.shares, default=0), 0.01)
        factor = _AHEAD_FACTOR if curve.is_ahead else 1
        prospects[curve.number] = Prospect(
            score=float(factor * gains[column] / remaining**_COST_EXPONENT),
            loss=float(draws[:, column].mean()),
            chance=float((draws[:, column] <= best_started).mean()),
            is_ahead=curve.is_ahead,
        )
    return prospects
