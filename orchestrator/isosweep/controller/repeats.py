"""Decides which trials run a sweep's leaders again, and with which seeds."""

from collections.abc import Sequence
from itertools import count, islice

from isosweep.search.samplers import Suggestion
from isosweep.storage.leaders import rank_complete
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.parameters import value_key
from isosweep.sweepfile.schema import Sweep


def choose_leaders(sweep: Sweep, trials: Sequence[StoredTrial], top: int) -> list[StoredTrial]:
    """Return the best complete trials of the highest rung that has any. Those that differ only in seed count once."""
    ranked = rank_complete(trials, sweep.objective.sign)
    by_settings: dict[object, StoredTrial] = {}
    for trial in ranked:
        if trial.budget == ranked[0].budget:
            settings = frozenset((name, value_key(value)) for name, value in trial.params.items() if name != "seed")
            by_settings.setdefault(settings, trial)
    return list(by_settings.values())[:top]


def missing_repeats(sweep: Sweep, trials: Sequence[StoredTrial]) -> list[Suggestion]:
    """Return the repeats that the sweep's `repeat` asks for, and that it does not have yet.

    Every leader gets the same seeds, so that they can be compared in pairs.
    """
    if sweep.repeat is None:
        return []
    existing = {(trial.repeat_of, trial.seed) for trial in trials}
    leaders = choose_leaders(sweep, trials, sweep.repeat.top)
    missing = []
    for seed in _unused_seeds(sweep, trials, sweep.repeat.seeds):
        for leader in leaders:
            if (leader.number, seed) not in existing:
                params = leader.params | {"seed": seed} if "seed" in leader.params else leader.params
                missing.append(Suggestion(params, "repeat", budget=leader.budget, repeat_of=leader.number, seed=seed))
    return missing


def _unused_seeds(sweep: Sweep, trials: Sequence[StoredTrial], how_many: int) -> list[int]:
    """Return the lowest seeds from 1 with which no trial of the search has trained."""
    used = {value_key(trial.params.get("seed", sweep.seed)) for trial in trials if trial.repeat_of is None}
    unused = (seed for seed in count(1) if value_key(seed) not in used)
    return list(islice(unused, how_many))
