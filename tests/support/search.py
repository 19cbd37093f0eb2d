"""Runs a `Search` on made-up trials, with no controller."""

import math

from isosweep.search.samplers import Search
from isosweep.search.study import Space
from isosweep.storage.tables import StoredTrial
from support.service import sweep as make_sweep

PARAMETERS = {
    "batch": {"distribution": "q_log_uniform_values", "min": 10, "max": 130, "q": 8},
    "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
    "root": {"value": None},
}


def distance_from_best_lr(params):
    """Return the outcome of a trial whose value is its distance, in decades, from an `lr` of 1e-3."""
    return {"state": "complete", "value": abs(math.log10(params["lr"]) + 3)}


def still_running(params):
    return {"state": "running"}


class SearchDriver:
    """Plays the controller's part for a sweep with these keys. Passing earlier `trials` is like a restart."""

    def __init__(self, trials=(), **keys):
        sweep = make_sweep(**{"method": "bayes", "parameters": PARAMETERS} | keys)
        self.space = Space(sweep)
        self.search = Search(sweep, self.space)
        self.trials = []
        for trial in trials:
            self.store(trial)

    def store(self, trial):
        """Add a trial, or replace the one with its number."""
        self.trials[trial.number : trial.number + 1] = [trial]
        self.search.observe(trial)

    def run(self, count, outcome=distance_from_best_lr):
        """Add `count` trials, whose fields `outcome` gives from their parameters, and return all trials so far."""
        for _ in range(count):
            number = len(self.trials)
            run_sampler = self.search.prepare_sampler()
            suggestion = self.search.complete(run_sampler and run_sampler(), number)
            fields = {"number": number, **vars(suggestion), "curve": [], "cause": None}
            self.store(StoredTrial.model_construct(**fields | outcome(suggestion.params)))
        return self.trials

    def prune_decisions(self, *values):
        """Add a trial that reports `values` until it is pruned, and return whether it was pruned after each."""
        trial = self.run(1, still_running)[-1]
        decisions = []
        for value in values:
            trial = trial.model_copy(update={"curve": [*trial.curve, value], "value": value})
            self.store(trial)
            prune, memo = self.search.ask_pruner(trial.number)
            trial = trial.model_copy(update={"memo": trial.memo | memo})
            self.store(trial)
            decisions.append(prune)
            if prune:
                break
        self.store(trial.model_copy(update={"state": "pruned" if decisions[-1] else "complete"}))
        return decisions
