import math
import statistics

import pytest

from isosweep.search.sampler import Search
from isosweep.search.space import Space
from isosweep.store.rows import StoredTrial
from isosweep.sweepfile.schema import EarlyTerminate
from support.service import sweep

PARAMETERS = {
    "batch": {"distribution": "q_log_uniform_values", "min": 10, "max": 130, "q": 8},
    "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
    "root": {"value": None},
}


def distance(params):
    return {"state": "complete", "value": abs(math.log10(params["lr"]) + 3)}


class Searching:
    def __init__(self, trials=(), **keys):
        spec = sweep(**{"method": "bayes", "parameters": PARAMETERS} | keys)
        self.space, self.trials = Space(spec), []
        self.search = Search(spec, self.space)
        for trial in trials:
            self.put(trial)

    def put(self, trial):
        self.trials[trial.number : trial.number + 1] = [trial]
        self.search.observe(trial)

    def run(self, count, ending=distance):
        for number in range(len(self.trials), len(self.trials) + count):
            params, sampler = self.search.suggest(number)
            fields = {"number": number, "params": params, "sampler": sampler, "curve": [], "cause": None}
            self.put(StoredTrial.model_construct(**fields | ending(params)))
        return self.trials


def test_tpe_guides_a_sweep_of_ten():
    trials = Searching().run(10)
    assert [trial.sampler for trial in trials] == ["random"] * 3 + ["tpe"] * 7
    assert all(trial.params["batch"] % 8 == 0 for trial in trials)


@pytest.mark.parametrize("most", [50, 5000])
def test_tpe_finds_a_whole_number_in_a_narrow_range_or_a_wide_one(most):
    def ending(params):
        return {"state": "complete", "value": abs(params["n"] / most - 0.7)}

    trials = Searching(parameters={"n": {"min": 1, "max": most}}).run(40, ending)
    assert all(type(trial.params["n"]) is int and 1 <= trial.params["n"] <= most for trial in trials)
    assert statistics.median(trial.value for trial in trials[20:]) < 0.125  # drawn at random, it is 0.25


def test_tpe_beats_random_search():
    def late_values(method):
        return statistics.median(t.value for seed in range(8) for t in Searching(method=method, seed=seed).run(20)[10:])

    assert late_values("bayes") < 0.7 * late_values("random")


def test_tpe_learns_to_avoid_a_region_that_diverges():
    def late_failures(cause):
        def ending(params):  # the higher the rate the better, up to a cliff
            failed = {"state": "failed", "cause": cause}
            return failed if params["lr"] > 1e-2 else {"state": "complete", "value": -math.log10(params["lr"])}

        return sum(t.state == "failed" for seed in range(8) for t in Searching(seed=seed).run(30, ending)[15:])

    assert late_failures("diverged") < 0.5 * late_failures("error")


def test_a_restart_changes_no_suggestion():
    assert Searching(Searching().run(5)).run(4) == Searching().run(9)


@pytest.mark.parametrize("method", ["grid", "bayes"])
def test_awkward_choices_come_back_as_they_were_written(method):
    values = [1, True, None, [1, 2], {"a": "b"}, "1"]
    searching = Searching(method=method, parameters={"x": {"values": values}})
    trials = searching.run(60 if method == "bayes" else 6, lambda params: {"state": "complete", "value": 0})
    assert {repr(trial.params["x"]) for trial in trials} == set(map(repr, values))
    assert repr([searching.space.params(searching.space.frozen(t).params) for t in trials]) == repr(
        [t.params for t in trials]
    )


@pytest.mark.parametrize(
    ("rule", "bands"),
    [
        ({"min_iter": 3}, [3, 9, 27]),
        ({"max_iter": 27, "s": 2}, [3, 9]),
        ({"max_iter": 10, "s": 3, "eta": 2}, [1, 2, 5]),
    ],
)
def test_bands_are_wandbs(rule, bands):
    assert EarlyTerminate(type="hyperband", **rule).bands[:3] == bands


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_pruning_follows_wandbs_rule(goal, sign):
    searching = Searching(metric={"name": "v", "goal": goal}, early_terminate={"type": "hyperband", "min_iter": 2})

    def verdicts(number, *values):
        trial, found = searching.run(1, lambda params: {"state": "running"})[number], []
        for value in values:
            searching.put(trial := trial.model_copy(update={"curve": [*trial.curve, sign * value]}))
            found.append(searching.search.should_prune(number))
        return found

    assert verdicts(0, 9, 5) == [False, False]  # a lone trial survives
    assert verdicts(1, 1, 7) == [False, True]  # the worse of two does not, however it began
    assert verdicts(2, 9, 6) == [False, False]  # of three, only the worst is stopped
    assert verdicts(3, 9, 1, 9, 9, 9, 9) == [False] * 6
    assert verdicts(4, 9, 1, 9, 9, 9, 99) == [False] * 6  # a spent budget is a result
