"""Suggests each trial's parameters, from a copy of the sweep's trials that is kept in memory.

`bayes`, `gp` and `cmaes` use Optuna's samplers, which `Search._make_sampler` builds. Grid, random and quasi-random
points come from `isosweep.sweepfile.sampling`. `Search` also shows its trials to a pruner from `pruners`.
"""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from heapq import nsmallest
from typing import Any

import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, GPSampler, RandomSampler, TPESampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from isosweep.search.duplicates import DuplicateFilter
from isosweep.search.large_values import compress
from isosweep.search.pruners import make_pruner
from isosweep.search.study import Space
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.sampling import sample_random
from isosweep.sweepfile.schema import Params, Sweep

log = logging.getLogger("isosweep")

_STARTUP_TRIALS = 3
"""How many results a guided search waits for. Optuna's default of 10 would leave a sweep of 10 trials unguided."""
_HISTORY_LIMITS = {"bayes": (100, 400), "gp": (50, 100), "cmaes": (0, 2000)}
"""How many of the best trials, and of the latest, each sampler sees. A sampler's time grows with their number."""


@dataclass(frozen=True)
class Suggestion:
    """Holds the parameters for a new trial, and how they were chosen."""

    params: Params
    sampler: str
    """The name that is stored with the trial, as `TrialRecord.sampler`."""
    memo: dict[str, Any] = field(default_factory=dict)
    """The system attributes that Optuna's sampler set on the trial, which must be stored with it."""
    budget: float | None = None
    repeat_of: int | None = None
    seed: int | None = None


class Search:
    """Suggests parameters for one sweep, and says when to prune its trials.

    A suggestion depends only on the seed, the trial's number and the trials so far. So a controller that restarts, and
    passes the stored trials to `observe`, goes on with the same sequence and repeats none of it.

    On a ladder of budgets, it searches the lowest rung, and compares a trial only with those of its own rung.
    """

    def __init__(self, sweep: Sweep, space: Space) -> None:
        self._sweep = sweep
        self._space = space
        self._sign = sweep.objective.sign
        self._trial_count = 0
        self._rung_by_number: dict[int, float | None] = {}
        """The budget of each trial but the repeats. It is None without a ladder."""
        self._by_rung: dict[float | None, dict[int, FrozenTrial]] = defaultdict(dict)
        self._lowest_rung = min(sweep.ladder, default=None)
        self._duplicates = DuplicateFilter(sweep)
        self._pruner = make_pruner(sweep)
        self._pruner_storage = _HistoryStorage([])
        self._pruner_study = self._make_study(self._pruner_storage, RandomSampler())

    def observe(self, trial: StoredTrial) -> None:
        """Record a trial's latest state. New trials must come in the order of their numbers."""
        self._trial_count = max(self._trial_count, trial.number + 1)
        if trial.repeat_of is not None:
            return
        history = self._by_rung[trial.budget]
        frozen = self._space.frozen(trial)
        has_no_finite_value = frozen.value is not None and math.isinf(frozen.value)
        if trial.failed_by_params or has_no_finite_value:
            # Samplers ignore failed trials, and would go back there. TPE ranks a pruned trial with no curve last.
            frozen.state = TrialState.PRUNED
            frozen.values = None
        elif frozen.value is not None:
            frozen.value = compress(frozen.value)
        frozen.intermediate_values = {step: compress(value) for step, value in frozen.intermediate_values.items()}

        if trial.number in history:
            frozen.params = history[trial.number].params
        else:
            frozen.params = self._space.point(self._fill_inactive_params(trial))
            self._rung_by_number[trial.number] = trial.budget
            if trial.budget == self._lowest_rung:
                self._duplicates.add(trial.params)
        frozen.distributions = {name: self._space.searched[name] for name in frozen.params}
        frozen.system_attrs = dict(trial.memo or {})
        frozen.number = trial.number + 1  # In the sampler's study, number 0 is the trial that is being asked for.
        history[trial.number] = frozen

    def prepare_sampler(self) -> Callable[[], Suggestion | None] | None:
        """Return a function that runs Optuna's sampler, or None if the method has none or there are too few results.

        That function is the slow part of a suggestion. It has its own copy of the history, so it needs no lock.
        """
        if self._sweep.method not in _HISTORY_LIMITS:
            return None
        searched = list(self._by_rung[self._lowest_rung].values())
        finished = [trial for trial in searched if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        losses = {trial.number: self._sign * trial.value for trial in finished if trial.value is not None}
        if len(finished) < _STARTUP_TRIALS or not losses:
            return None
        worst_value = self._sign * max(losses.values())
        selected = self._select_history(searched, finished, losses)
        history = [self._adapt_for_sampler(trial, worst_value) for trial in selected]
        return partial(self._run_sampler, _HistoryStorage(history), self._trial_count)

    def complete(self, sampled: Suggestion | None, draw: int, given: Params | None = None) -> Suggestion:
        """Return the next trial's parameters, with conditions applied, from what Optuna's sampler has returned.

        If `sampled` is None, they come from the grid cell or random point whose number is `draw`. `given` are a user's
        own values for some parameters. With those, or on a grid, nothing is replaced for repeating an earlier trial.
        """
        sweep = self._sweep
        if given is not None:
            # The first draw has the inactive parameters too, since the user's values may make them active.
            params = sample_random(sweep.parameters, sweep.seed, draw) | sweep.sample(draw)
            if sampled is not None:
                params |= sampled.params
            return Suggestion(
                sweep.conditions.active(params | given), "enqueue", budget=max(sweep.ladder, default=None)
            )
        if sweep.method == "grid":
            return Suggestion(sweep.sample(draw), "grid", budget=self._lowest_rung)
        if sampled is None:
            sampled = Suggestion(sweep.sample(draw), "qmc" if sweep.method == "qmc" else "random")
        params = sweep.conditions.active(sampled.params)
        params = self._duplicates.replace_if_tried(params, draw)
        return Suggestion(params, sampled.sampler, sampled.memo, budget=self._lowest_rung)

    def ask_pruner(self, number: int) -> tuple[bool, dict[str, Any]]:
        """Return whether to prune a trial at its latest value, and the system attributes to add to its `memo`.

        A trial that has spent its budget is complete, and is never pruned. Nor is a repeat.
        """
        if number not in self._rung_by_number:
            return False, {}
        rivals = self._by_rung[self._rung_by_number[number]]
        trial = rivals[number]
        self._pruner_storage.history = rivals.values()
        self._pruner_storage.system_attrs = {}
        has_spent_budget = len(trial.intermediate_values) >= len(self._sweep.steps)
        if self._pruner is None or has_spent_budget:
            return False, {}
        prune = self._pruner.prune(self._pruner_study, trial)
        return bool(prune), self._pruner_storage.system_attrs

    def _select_history(
        self, trials: list[FrozenTrial], finished: list[FrozenTrial], losses: dict[int, float]
    ) -> list[FrozenTrial]:
        """Return the trials that the sampler sees, in order: the best, the latest, and enough results to start."""
        max_best, max_latest = _HISTORY_LIMITS[self._sweep.method]

        def rank(trial: FrozenTrial) -> tuple[bool, float]:
            return trial.state != TrialState.COMPLETE, losses.get(trial.number, math.inf)

        selected = nsmallest(max_best, finished, key=rank) + finished[-_STARTUP_TRIALS:] + trials[-max_latest:]
        by_number = {trial.number: trial for trial in selected}
        return [by_number[number] for number in sorted(by_number)]

    def _adapt_for_sampler(self, trial: FrozenTrial, worst_value: float) -> FrozenTrial:
        """Return the trial in a form that the sampler learns from.

        Only TPE learns from pruned trials. The others see one as complete, with `worst_value` if it has no value.
        """
        is_tpe = self._sweep.method == "bayes"
        if trial.state != TrialState.PRUNED or (is_tpe and trial.value is not None):
            return trial
        adapted = copy.copy(trial)
        adapted.intermediate_values = {}
        if not is_tpe:
            adapted.state = TrialState.COMPLETE
            adapted.value = worst_value if trial.value is None else trial.value
        return adapted

    def _fill_inactive_params(self, trial: StoredTrial) -> Params:
        """Return the trial's parameters. gp and cmaes need all in every trial, so inactive ones get random values."""
        sweep = self._sweep
        if sweep.method not in ("gp", "cmaes") or len(trial.params) == len(sweep.parameters):
            return trial.params
        return sample_random(sweep.parameters, sweep.seed, trial.number) | trial.params

    def _run_sampler(self, storage: "_HistoryStorage", number: int) -> Suggestion | None:
        """Ask Optuna's sampler for the parameters of trial `number`. Return None if it fails."""
        method = self._sweep.method
        try:
            study = self._make_study(storage, self._make_sampler(number))
            optuna_params = study.ask(self._space.searched).params
        except Exception:  # A numerical failure would come again at every request, and stop all of the sweeps.
            log.exception("The %s sampler failed, so this trial's parameters are drawn at random.", method)
            return None
        sampler_name = "tpe" if method == "bayes" else method
        memo = storage.system_attrs if method == "cmaes" else {}  # Only CMA-ES keeps a state between trials.
        return Suggestion(self._space.params(optuna_params), sampler_name, memo)

    def _make_sampler(self, number: int) -> BaseSampler:
        """Return a new sampler for the sweep's method, seeded for trial `number`."""
        seed = (self._sweep.seed * 1_000_003 + number) % 2**32
        tpe = TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIALS)
        if self._sweep.method == "gp":
            return GPSampler(seed=seed, n_startup_trials=_STARTUP_TRIALS)
        if self._sweep.method == "cmaes":  # CMA-ES cannot search a list of values, so TPE does that.
            return CmaEsSampler(seed=seed, independent_sampler=tpe, warn_independent_sampling=False)
        return tpe

    def _make_study(self, storage: "_HistoryStorage", sampler: BaseSampler) -> optuna.Study:
        name = f"seed {self._sweep.seed}"  # Hyperband picks a trial's bracket from this, so it must not change.
        direction = self._sweep.objective.goal
        return optuna.create_study(storage=storage, study_name=name, direction=direction, sampler=sampler)


class _HistoryStorage(InMemoryStorage):
    """Shows Optuna a list of trials as its study, and collects the system attributes that a sampler or pruner sets."""

    def __init__(self, history: Iterable[FrozenTrial]) -> None:
        super().__init__()
        self.history = history
        self.system_attrs: dict[str, Any] = {}

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self.history if states is None or trial.state in states]

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return BaseStorage.get_best_trial(self, study_id)  # This one goes through `get_all_trials`.

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self.system_attrs[key] = value
