"""Holds the policy of the methods that only suggest parameters: grid, random, qmc and Optuna's samplers."""

from collections.abc import Callable

from isosweep.search.policies.base import Choice, Policy, SlowStep
from isosweep.search.samplers import Suggestion
from isosweep.search.state import Timestamp
from isosweep.storage.tables import StoredTrial

SamplerStep = SlowStep[Suggestion | None]
"""A run of a sampler. Its result is None if the sampler has failed."""


class SamplerPolicy(Policy):
    """Gives each free slot a new trial, which trains to its end unless the sweep's pruner stops it."""

    def choose(self, may_take: Callable[[StoredTrial], bool], done: SamplerStep | None, now: Timestamp) -> Choice:
        if not self._sweep.wants_more_trials(now):
            return None
        return self._sample(done, draw=self._sweep.index.sampled)

    def _sample(self, done: SamplerStep | None, draw: int) -> Suggestion | SamplerStep:
        """Have the sweep's method suggest a trial. `draw` is the number of its grid cell or random point."""
        search = self._sweep.search
        if done is None and (run_sampler := search.prepare_sampler()):
            return SlowStep(run_sampler)
        return search.complete(done.result if done else None, draw)
