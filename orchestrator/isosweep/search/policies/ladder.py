"""Chooses each new trial's rung on a ladder of budgets, and the parameters of those above the lowest rung.

The rungs are filled from the lowest up. The sweep's method searches the lowest. Above it, one Gaussian process models
the last losses of all rungs, over the parameters and the logarithm of the budget, so that the best parameters may move
from rung to rung. Each trial gets the best point of one draw from that model, which spreads the trials around the best.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from isosweep.search.curve_model import CurveModel, LossScale, Points, fit_kernel
from isosweep.search.final_values import final_values
from isosweep.search.policies.base import Choice, SlowStep
from isosweep.search.policies.sampler import SamplerPolicy, SamplerStep
from isosweep.search.samplers import Suggestion
from isosweep.search.state import Timestamp
from isosweep.search.unit_cube import Array, UnitCube
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.budget import share_trials
from isosweep.sweepfile.sampling import sample_sobol
from isosweep.sweepfile.schema import Params, Sweep

log = logging.getLogger("isosweep")

_ROUND_TRIALS_PER_RUNG = 5
"""A sweep whose length is not known climbs the ladder again and again, in rounds of this many trials for each rung."""
_CANDIDATES = 512
_SHORTLIST_SHARE = 0.1
"""Only this share of the candidates, those with the best predicted losses, may get a dear trial."""
_MAX_POINTS = 240
"""How many losses the model sees. Its time grows as the cube of this."""
_MIN_DISTANCE = 0.12
"""How far a trial keeps from the others of its rung in the unit cube, while there is room."""


class LadderPolicy(SamplerPolicy):
    """Gives each free slot a new trial on the rung whose turn it is."""

    def choose(self, may_take: Callable[[StoredTrial], bool], done: SamplerStep | None, now: Timestamp) -> Choice:
        spec, trials = self._sweep.spec, self._sweep.trials
        rung = _next_rung(spec, trials) if self._sweep.wants_more_trials(now) else None
        if rung is None:
            return None
        if not _is_chosen_by_model(spec, trials, rung):
            return self._sample(done, draw=sum(trial.budget == rung and not trial.is_extra for trial in trials))
        if done and done.result and done.result.budget == rung:
            return done.result
        originals = [trial for trial in trials if trial.repeat_of is None]
        return SlowStep(partial(_suggest, spec, originals, rung))


def _next_rung(sweep: Sweep, trials: Sequence[StoredTrial]) -> float | None:
    """Return the budget of the next trial to sample, or None while it must wait for results from the rung below.

    It waits until at least half of that rung's trials have ended.
    """
    rungs = sweep.ladder
    sampled = [trial for trial in trials if not trial.is_extra]
    counts = Counter(trial.budget for trial in sampled)
    quotas = share_trials(rungs, _trials_at_end_of_round(sweep, len(sampled)))
    index = next((index for index, rung in enumerate(rungs) if counts[rung] < quotas[index]), len(rungs) - 1)
    if index > 0:
        below = [trial for trial in sampled if trial.budget == rungs[index - 1]]
        if 2 * sum(trial.has_ended for trial in below) < len(below):
            return None
    return rungs[index]


def _is_chosen_by_model(sweep: Sweep, trials: Sequence[StoredTrial], rung: float) -> bool:
    """Return whether the model chooses a rung's next trial. `freeze_thaw` uses it on the lowest rung too."""
    if rung > sweep.ladder[0]:
        return True
    opening_trials = 2 * (UnitCube(sweep).parameter_count + 2)
    return sweep.method == "freeze_thaw" and len(trials) >= opening_trials


def _trials_at_end_of_round(sweep: Sweep, sampled: int) -> int:
    """Return how many trials the sweep will have sampled when it has next climbed to the top."""
    limit = sweep.trial_limit
    may_end_early = sweep.limits.wall_time or sweep.limits.device_hours or sweep.objective.target is not None
    if limit is not None and not may_end_early:
        return limit
    round_size = _ROUND_TRIALS_PER_RUNG * len(sweep.ladder)
    end = (sampled // round_size + 1) * round_size
    return end if limit is None else min(end, limit)


def _suggest(sweep: Sweep, trials: list[StoredTrial], rung: float) -> Suggestion:
    cube = UnitCube(sweep)
    on_rung = [cube.position(trial.params) for trial in trials if trial.budget == rung]
    candidates, positions = _distant_candidates(_candidates(sweep, trials), cube, on_rung)
    rng = np.random.default_rng([sweep.seed, len(trials)])
    index = int(rng.integers(len(candidates)))
    try:
        with threadpool_limits(limits=1, user_api="blas"):  # The matrices are small, and trials need the cores.
            model = _fit(sweep, trials, rung, cube)
            if model is not None:
                index = _best_candidate(model, positions, rng if on_rung else None)
    except Exception:  # A numerical failure would come again at every request, and stop all of the sweeps.
        log.exception("The model of the rungs failed, so this trial's parameters are drawn at random.")
    return Suggestion(candidates[index], "ladder", budget=rung)


def _candidates(sweep: Sweep, trials: list[StoredTrial]) -> list[Params]:
    """Return the parameters that have been tried, and new ones: a grid's cells, or else Sobol points."""
    tried = [trial.params for trial in trials[-_CANDIDATES:]]
    if sweep.method == "grid" and sweep.grid is not None:
        stride = math.ceil(sweep.grid.count / _CANDIDATES)
        return tried + [sweep.grid[number] for number in range(0, sweep.grid.count, stride)]
    draws = (sample_sobol(sweep.parameters, sweep.seed, number) for number in range(_CANDIDATES))
    return tried + [sweep.conditions.active(drawn) for drawn in draws]


def _distant_candidates(candidates: list[Params], cube: UnitCube, taken: list[Array]) -> tuple[list[Params], Array]:
    """Return the distinct candidates that keep their distance from the positions that are taken, with theirs."""
    positions, rows = np.unique([cube.position(params) for params in candidates], axis=0, return_index=True)
    if taken:
        distances = cdist(positions, taken).min(axis=1)
        is_distant = distances >= min(_MIN_DISTANCE, distances.max())
        positions, rows = positions[is_distant], rows[is_distant]
    return [candidates[row] for row in rows], positions


def _fit(sweep: Sweep, trials: list[StoredTrial], rung: float, cube: UnitCube) -> CurveModel | None:
    """Return a model in which this rung is the end of each curve, or None if no trial has given a value."""
    points = []
    for budget in sweep.ladder:
        on_rung = [trial for trial in trials if trial.budget == budget]
        best_first = sorted(_excess_losses(sweep, on_rung), key=lambda pair: pair[1])
        points.append([(trial, loss, budget) for trial, loss in best_first[: _MAX_POINTS // len(sweep.ladder)]])
    seen_trials, losses, budgets = list(zip(*chain(*points), strict=True)) or ((), (), ())
    if not any(map(math.isfinite, losses)):
        return None
    positions = np.array([cube.position(trial.params) for trial in seen_trials])
    seen = Points(positions, np.log(np.array(budgets) / rung))
    scaled = LossScale(np.array(losses))(np.array(losses))
    return CurveModel(fit_kernel(seen, scaled), seen, scaled)


def _excess_losses(sweep: Sweep, trials: list[StoredTrial]) -> list[tuple[StoredTrial, float]]:
    """Return how far each of one rung's trials is behind its best. That is infinite if its parameters made it fail."""
    losses = {number: value * sweep.objective.sign for number, value in final_values(trials).items()}
    lowest = min(losses.values(), default=0)
    scored = [(trial, losses[trial.number] - lowest) for trial in trials if trial.number in losses]
    return scored + [(trial, math.inf) for trial in trials if trial.failed_by_params]


def _best_candidate(model: CurveModel, positions: Array, rng: np.random.Generator | None) -> int:
    """Return the index of the position that is lowest in one draw from the model, or with no `rng` in its mean."""
    mean, _ = model.predict(positions)
    if rng is None:
        return int(mean.argmin())
    shortlist = np.argsort(mean, kind="stable")[: math.ceil(_SHORTLIST_SHARE * len(mean))]
    draw = model.sample(positions[shortlist], 1, rng)[0]
    return int(shortlist[draw.argmin()])
