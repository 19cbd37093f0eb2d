"""What to try next and what to stop, decided from a copy of the sweep's trials in memory.

Keeping a search from trying a discrete point twice.
"""

import copy
import logging
import math
import random
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nsmallest
from typing import Any

import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, GPSampler, RandomSampler, TPESampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from isosweep.search.pruners import make_pruner
from isosweep.search.study import Space
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile import sampling
from isosweep.sweepfile.parameters import Parameter, identity
from isosweep.sweepfile.schema import GUIDED, Params, Sweep

_REDRAWS = 32
_CHANGES = (1, 2, 4, 16)
"""How many parameters are drawn again, in each round."""
log = logging.getLogger("isosweep")

STARTUP_RESULTS = 3
"""Results that a guided search waits for. Optuna's own 10 would leave a sweep of 10 trials unguided."""
_SHOWN = {"bayes": (100, 400), "gp": (50, 100), "cmaes": (0, 2000)}
"""How many of the best and of the latest trials a sampler sees. Its time grows with their number."""
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


class DuplicateFilter:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tried: set[Hashable] = set()
        self._is_spent = False

    def note(self, params: Params) -> None:
        self._tried.add(_key(params))

    def untried(self, params: Params, number: int) -> Params:
        """`params`, or a point that no trial has had. Once there is none, points are repeated."""
        if self._is_spent or _key(params) not in self._tried:
            return params
        rng, is_guided = random.Random(f"{self._sweep.seed}/{number}"), self._sweep.method in GUIDED
        varied = [name for name in params if self._sweep.parameters[name].kind != "constant"]
        for count in _CHANGES if is_guided else [len(varied)]:  # a guided search had a reason, so little is changed
            redrawn = (self._redrawn(params, rng.sample(varied, min(count, len(varied))), rng) for _ in range(_REDRAWS))
            if fresh := [other for other in redrawn if _key(other) not in self._tried]:
                return min(fresh, key=lambda other: self._distance(params, other)) if is_guided else fresh[0]
        return self._next_cell(rng) or params

    def _redrawn(self, params: Params, names: list[str], rng: random.Random) -> Params:
        """A parameter that this switches on is drawn too."""
        drawn = {
            name: params[name] if name in params and name not in names else parameter.at(rng.random())
            for name, parameter in self._sweep.parameters.items()
        }
        return self._sweep.conditions.active(drawn)

    def _distance(self, one: Params, other: Params) -> float:
        def apart(parameter: Parameter, first: Any, second: Any) -> float:
            if parameter.choices is None:
                return abs(parameter.quantile_of(first) - parameter.quantile_of(second))
            return identity(first) != identity(second)

        return sum(apart(self._sweep.parameters[name], one[name], other[name]) for name in one if name in other)

    def _next_cell(self, rng: random.Random) -> Params | None:
        if (cells := self._sweep.cells) is None:
            return None
        start = rng.randrange(cells.count)
        for index in range(start, start + cells.count):
            if _key(cells[index]) not in self._tried:
                return cells[index]
        self._is_spent = True
        return None


def _key(params: Params) -> Hashable:
    return frozenset((name, identity(value)) for name, value in params.items())


@dataclass(frozen=True)
class Suggestion:
    params: Params
    sampler: str
    memo: dict[str, Any] = field(default_factory=dict)


class _HistoryStorage(InMemoryStorage):
    """A storage whose study has the given history, and which collects what Optuna notes on the trial at hand."""

    def __init__(self, history: Sequence[FrozenTrial]) -> None:
        super().__init__()
        self._history = history
        self.memo: dict[str, Any] = {}

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._history if states is None or trial.state in states]

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return BaseStorage.get_best_trial(self, study_id)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self.memo[key] = value


class Search:
    """A suggestion follows from the seed, the trial's number and the trials so far, so a restart repeats none."""

    def __init__(self, sweep: Sweep, space: Space) -> None:
        self._sweep, self._space, self._sign = sweep, space, sweep.objective.sign
        self._history: list[FrozenTrial] = []
        self._novelty, self._pruner = DuplicateFilter(sweep), make_pruner(sweep)
        self._storage = _HistoryStorage(self._history)
        self._all = self._study(self._storage, RandomSampler())

    def observe(self, trial: StoredTrial) -> None:
        """Take in a trial's latest state. New trials must come in order."""
        seen = self._space.frozen(trial)
        is_hopeless = trial.state == "failed" and trial.cause in ("diverged", "too_big")
        if is_hopeless or (seen.value is not None and math.isinf(seen.value)):
            # Samplers ignore failures, and would go back there. TPE ranks a trial that is pruned with no curve last.
            seen.state, seen.values = TrialState.PRUNED, None
        if trial.number == len(self._history):
            self._novelty.note(trial.params)
            seen.params = self._space.point(self._filled(trial))
        else:
            seen.params = self._history[trial.number].params
        seen.distributions = {name: self._space.searched[name] for name in seen.params}
        seen.system_attrs = dict(trial.memo or {})
        seen.number = trial.number + 1  # the trial being asked for is number 0
        self._history[trial.number : trial.number + 1] = [seen]

    def suggest(self, draw: int, given: Params | None = None) -> Suggestion:
        """`draw` counts grid cells or random points. `given` are a user's own values for some parameters."""
        run_sampler = self.prepare_sampler()
        return self.complete(run_sampler() if run_sampler else None, draw, given)

    def complete(self, found: Suggestion | None, draw: int, given: Params | None = None) -> Suggestion:
        """Make the next trial's parameters from what the sampler has `found`, or without it if that is None."""
        sweep = self._sweep
        if given is not None:
            everything = sampling.independent(sweep.parameters, sweep.seed, draw) | sweep.sample(draw)
            return Suggestion(sweep.conditions.active(everything | (found.params if found else {}) | given), "enqueue")
        if sweep.method == "grid":
            return Suggestion(sweep.sample(draw), "grid")
        found = found or Suggestion(sweep.sample(draw), "qmc" if sweep.method == "qmc" else "random")
        return Suggestion(self._novelty.untried(sweep.conditions.active(found.params), draw), found.sampler, found.memo)

    def judge(self, number: int) -> tuple[bool, dict[str, Any]]:
        """Whether to prune the trial at its latest value, and what to add to its memo. A spent budget is a result."""
        trial, self._storage.memo = self._history[number], {}
        is_over = len(trial.intermediate_values) >= len(self._sweep.steps)
        prune = self._pruner is not None and not is_over and self._pruner.prune(self._all, trial)
        return bool(prune), self._storage.memo

    def prepare_sampler(self) -> Callable[[], Suggestion | None] | None:
        """Return the slow part of `suggest`, or None if there is none. It has its own history, and needs no lock."""
        method = self._sweep.method
        ended = [trial for trial in self._history if trial.state in _ENDED] if method in GUIDED else []
        valued = {trial.number: self._sign * trial.value for trial in ended if trial.value is not None}
        if len(ended) < STARTUP_RESULTS or not valued:
            return None
        most_best, most_recent = _SHOWN[method]
        best = nsmallest(most_best, ended, lambda t: (t.state != TrialState.COMPLETE, valued.get(t.number, math.inf)))
        chosen = {trial.number: trial for trial in (*best, *ended[-STARTUP_RESULTS:], *self._history[-most_recent:])}
        worst = self._sign * max(valued.values())
        storage = _HistoryStorage([self._shown(chosen[number], worst) for number in sorted(chosen)])
        return partial(self._run_sampler, storage, len(self._history))

    def _run_sampler(self, storage: _HistoryStorage, number: int) -> Suggestion | None:
        method = self._sweep.method
        try:
            point = self._study(storage, self._sampler(number)).ask(self._space.searched).params
        except Exception:  # a numerical failure would come again at every request, and stop all of the sweeps
            log.exception("The %s sampler failed, so this trial's parameters are drawn at random.", method)
            return None
        name = "tpe" if method == "bayes" else method
        return Suggestion(self._space.params(point), name, storage.memo if method == "cmaes" else {})

    def _shown(self, trial: FrozenTrial, worst: float) -> FrozenTrial:
        """Only TPE learns from pruned trials by itself."""
        is_tpe = self._sweep.method == "bayes"
        if trial.state != TrialState.PRUNED or (is_tpe and trial.value is not None):
            return trial
        shown = copy.copy(trial)
        shown.intermediate_values = {}
        if not is_tpe:
            shown.state, shown.value = TrialState.COMPLETE, worst if trial.value is None else trial.value
        return shown

    def _sampler(self, number: int) -> BaseSampler:
        seed = (self._sweep.seed * 1_000_003 + number) % 2**32
        tpe = TPESampler(seed=seed, n_startup_trials=STARTUP_RESULTS)
        if self._sweep.method == "gp":
            return GPSampler(seed=seed, n_startup_trials=STARTUP_RESULTS)
        if self._sweep.method == "cmaes":  # which has no way to search a list of values
            return CmaEsSampler(seed=seed, independent_sampler=tpe, warn_independent_sampling=False)
        return tpe

    def _filled(self, trial: StoredTrial) -> Params:
        """gp and cmaes need every parameter in every trial, so one that is switched off is shown as noise."""
        sweep = self._sweep
        if sweep.method not in ("gp", "cmaes") or len(trial.params) == len(sweep.parameters):
            return trial.params
        return sampling.independent(sweep.parameters, sweep.seed, trial.number) | trial.params

    def _study(self, storage: _HistoryStorage, sampler: BaseSampler) -> optuna.Study:
        name = f"seed {self._sweep.seed}"  # Hyperband's brackets follow from it
        return optuna.create_study(
            storage=storage, study_name=name, direction=self._sweep.objective.goal, sampler=sampler
        )
