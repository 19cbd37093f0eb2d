"""What to try next and what to stop, decided from a copy of the sweep's trials in memory."""

from collections.abc import Container, Sequence
from heapq import nsmallest
from typing import Any

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from isosweep.search.hyperband import BandPruner
from isosweep.search.space import Space
from isosweep.store.rows import StoredTrial
from isosweep.sweepfile.schema import Params, Sweep

STARTUP_RESULTS = 3
"""Results that TPE waits for. Optuna's own 10 would leave a sweep of 10 trials unguided."""
_BEST, _LATEST = 100, 400
"""The trials that TPE is shown. Its time grows with their number, and it gives old, poor ones almost no weight."""


class _Showing(InMemoryStorage):
    """A storage whose study has the given history."""

    def __init__(self, history: Sequence[FrozenTrial]) -> None:
        super().__init__()
        self._history = history

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._history if states is None or trial.state in states]


class Search:
    """A suggestion follows from the seed, the trial's number and the trials so far, so a restart repeats none."""

    def __init__(self, sweep: Sweep, space: Space) -> None:
        self._sweep, self._space = sweep, space
        self._history: list[FrozenTrial] = []
        rule = sweep.early_terminate
        self._pruner = BandPruner(rule, sweep.metric.sign) if rule else None
        self._all = self._study(self._history, RandomSampler())

    def observe(self, trial: StoredTrial) -> None:
        """Take in a trial's latest state. New trials must come in order."""
        seen = self._space.frozen(trial)
        if trial.state == "failed" and trial.cause in ("diverged", "too_big"):
            # TPE ignores failures, and would go back there. It ranks a trial pruned before any validation last of all.
            seen.state, seen.intermediate_values = TrialState.PRUNED, {}
        seen.distributions = self._space.searched
        seen.number = trial.number + 1  # the trial being asked for is number 0
        self._history[trial.number : trial.number + 1] = [seen]

    def suggest(self, draw: int) -> tuple[Params, str]:
        """The next trial's parameters, and what chose them. `draw` counts grid cells or random points."""
        sweep = self._sweep
        if sweep.method != "bayes":
            return sweep.sample(draw), sweep.method
        ended = [trial for trial in self._history if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        valued = [trial for trial in ended if trial.value is not None]
        if len(ended) < STARTUP_RESULTS or not valued:
            return sweep.sample(draw), "random"
        best = nsmallest(_BEST, valued, key=lambda t: (t.state != TrialState.COMPLETE, sweep.metric.sign * t.value))  # type: ignore[operator]
        shown = {trial.number: trial for trial in (*best, *ended[-STARTUP_RESULTS:], *self._history[-_LATEST:])}
        tpe = TPESampler(seed=(sweep.seed * 1_000_003 + len(self._history)) % 2**32, n_startup_trials=STARTUP_RESULTS)
        study = self._study([shown[number] for number in sorted(shown)], tpe)
        return self._space.params(study.ask(self._space.searched).params), "tpe"

    def should_prune(self, number: int) -> bool:
        """At the trial's latest validation. A finished budget is never pruned."""
        trial = self._history[number]
        is_over = len(trial.intermediate_values) >= self._sweep.training.validations
        return self._pruner is not None and not is_over and self._pruner.prune(self._all, trial)

    def _study(self, history: Sequence[FrozenTrial], sampler: Any) -> optuna.Study:
        return optuna.create_study(storage=_Showing(history), direction=self._sweep.metric.goal, sampler=sampler)
