"""Gives our searches and their peers one interface, through which `search.py` replays a problem.

`start()` returns the number and the parameters of a trial to start or to continue, or None. `report(number, step,
value)` returns whether that trial keeps its worker, and `diverged(number)` ends it. `set_time(seconds)` comes first.
"""

import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import optuna

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from isosweep.protocol.agent_api import Outcome
from isosweep.search.state import Timestamp
from isosweep.sweepfile.schema import Sweep
from search_tables import random_params
from support.replay import Replay

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Method:
    """Is the base of the methods, most of which have no use for the time."""

    def set_time(self, seconds):
        pass


class Isosweep(Method):
    """Runs the product's scheduler, with the search that some sweep-file keys describe."""

    def __init__(self, problem, seed, **keys):
        parameters = {}
        for name, span in problem.ranges.items():
            real_kind = "log_uniform_values" if span.is_log else "uniform"
            kind = "int_uniform" if span.is_integer else real_kind
            parameters[name] = {"distribution": kind, "min": span.low, "max": span.high}
        self._validations = problem.validations
        keys["training"] = {"budget": {"updates": problem.validations}, "validations": problem.validations}
        sweep = Sweep(name="s", recipe="m:f", metric={"name": "v"}, parameters=parameters, seed=seed, **keys)
        self.replay = Replay(sweep)

    def set_time(self, seconds):
        self.replay.now = Timestamp(seconds, seconds)

    def start(self):
        number = self.replay.start()
        return None if number is None else (number, self.replay.sweep.trials[number].params)

    def report(self, number, step, value):
        return self.replay.train(number, value, is_last=step + 1 == self._validations)

    def diverged(self, number):
        self.replay.finish(number, Outcome(state="failed", cause="diverged"))


class RandomSearch(Method):
    """Trains random points to the end."""

    def __init__(self, problem, seed):
        self._problem = problem
        self._rng = np.random.default_rng(seed)
        self._count = 0

    def start(self):
        self._count += 1
        return self._count, random_params(self._problem.ranges, self._rng)

    def report(self, number, step, value):
        return True

    def diverged(self, number):
        pass


class OptunaHyperband(Method):
    """Runs Optuna's TPE with its Hyperband pruner, both at their defaults."""

    def __init__(self, problem, seed):
        self._problem = problem
        self._study = optuna.create_study(
            study_name=str(seed),
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(max_resource=problem.validations),
        )
        self._trials = {}

    def start(self):
        trial = self._study.ask()
        self._trials[trial.number] = trial
        for name, span in self._problem.ranges.items():
            suggest = trial.suggest_int if span.is_integer else trial.suggest_float
            suggest(name, span.low, span.high, log=span.is_log)
        return trial.number, trial.params

    def report(self, number, step, value):
        trial = self._trials[number]
        trial.report(value, step + 1)
        if step + 1 == self._problem.validations:
            self._study.tell(trial, value)
        elif trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return False
        return True

    def diverged(self, number):
        self._study.tell(number, state=optuna.trial.TrialState.PRUNED)  # TPE would ignore a failed trial.


class SyneTuneAsha(Method):
    """Runs Syne Tune's ASHA with its searcher by conformal quantile regression, at its defaults."""

    def __init__(self, problem, seed):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        from syne_tune import config_space
        from syne_tune.optimizer.baselines import ASHACQR

        space = {}
        for name, span in problem.ranges.items():
            real_kind = config_space.loguniform if span.is_log else config_space.uniform
            kind = config_space.randint if span.is_integer else real_kind
            space[name] = kind(span.low, span.high)
        np.random.seed(seed)  # It draws from numpy's global generator too.
        self._validations = problem.validations
        self._scheduler = ASHACQR(
            space, metric="v", time_attr="step", max_t=max(2, problem.validations), do_minimize=True, random_seed=seed
        )
        self._trials = []

    def start(self):
        from syne_tune.backend.trial_status import Trial

        trial = Trial(len(self._trials), self._scheduler.suggest().config, datetime.now())
        self._trials.append(trial)
        self._scheduler.on_trial_add(trial)
        return trial.trial_id, trial.config

    def report(self, number, step, value):
        result = {"v": value, "step": step + 1}
        decision = self._scheduler.on_trial_result(self._trials[number], result)
        if step + 1 == self._validations:
            self._scheduler.on_trial_complete(self._trials[number], result)
        return decision == "CONTINUE"

    def diverged(self, number):
        self._scheduler.on_trial_error(self._trials[number])


METHODS = {
    "freeze_thaw": partial(Isosweep, method="freeze_thaw"),
    "bayes": partial(Isosweep, method="bayes", early_terminate={"type": "hyperband", "min_iter": 1, "eta": 2}),
    "random": RandomSearch,
    "optuna": OptunaHyperband,
    "syne_tune": SyneTuneAsha,
}
