import math
import statistics

import optuna
import pytest

from isosweep.protocol import TrialRecord
from isosweep.search.study import Search
from isosweep.sweepfile.schema import EarlyTerminate, Sweep

PARAMETERS = {
    "batch": {"distribution": "q_log_uniform_values", "min": 10, "max": 130, "q": 8},
    "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
    "root": {"value": None},
}


def searching(storage=None, **keys):
    storage = storage or optuna.storages.InMemoryStorage()
    values = {"name": "s", "recipe": "m:f", "method": "bayes", "metric": {"name": "v"}, "parameters": PARAMETERS}
    return Search(storage, Sweep(**values | keys, training={"budget": {"updates": 1}})), storage


def run(search, numbers):
    for suggestion in map(search.suggest, numbers):
        value = abs(math.log10(suggestion.params["lr"]) + 3)
        search.tell(TrialRecord(number=suggestion.number, state="complete", params={}, value=value))
        yield suggestion, value


def test_tpe_guides_a_sweep_of_ten_and_the_study_holds_the_values_used():
    search, storage = searching()
    suggestions = [suggestion for suggestion, _ in run(search, range(10))]
    assert [suggestion.sampler for suggestion in suggestions] == ["random"] * 3 + ["tpe"] * 7
    assert [trial.params for trial in optuna.load_study(study_name="s", storage=storage).trials] == [
        s.params for s in suggestions
    ]
    assert all(suggestion.params["batch"] % 8 == 0 for suggestion in suggestions)


def test_tpe_beats_random_search():
    def late_values(method):
        runs = (list(run(searching(method=method, seed=seed)[0], range(20)))[10:] for seed in range(8))
        return statistics.median(value for results in runs for _, value in results)

    assert late_values("bayes") < 0.7 * late_values("random")


def test_a_restart_changes_no_suggestion():
    first, storage = searching()
    interrupted = list(run(first, range(5)))
    first.suggest(5)  # asked for, but lost before it was recorded
    assert interrupted + list(run(searching(storage)[0], range(5, 9))) == list(run(searching()[0], range(9)))


def test_awkward_choices_come_back_as_they_were_written():
    values = [1, True, None, [1, 2], {"a": "b"}, "1"]
    search, _ = searching(method="grid", parameters={"x": {"values": values}})
    assert repr([search.suggest(number).params["x"] for number in range(6)]) == repr(values)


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
    search, _ = searching(metric={"name": "v", "goal": goal}, early_terminate={"type": "hyperband", "min_iter": 2})

    def verdicts(number, *values):
        search.suggest(number)
        return [search.report(number, step, sign * value) for step, value in enumerate(values)]

    assert verdicts(0, 9, 5) == [False, False]  # a lone trial survives
    assert verdicts(1, 1, 7) == [False, True]  # the worse of two does not, however it began
    assert verdicts(2, 9, 6) == [False, False]  # of three, only the worst is stopped
    assert verdicts(3, 9, 1, 9, 9, 9, 9) == [False] * 6
    assert verdicts(4, 9, 1, 9, 9, 9, 99) == [False] * 6  # a spent budget is a result
