import math
import random
import statistics

import optuna
import pytest

from isosweep.search.samplers import Search
from isosweep.search.study import Space
from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.sections import EarlyTerminate
from support.service import sweep

PARAMETERS = {
    "batch": {"distribution": "q_log_uniform_values", "min": 10, "max": 130, "q": 8},
    "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
    "root": {"value": None},
}


def distance(params):
    return {"state": "complete", "value": abs(math.log10(params["lr"]) + 3)}


def nothing(params):
    return {"state": "running"}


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
            chosen = self.search.suggest(number)
            fields = {"number": number, **vars(chosen), "curve": [], "cause": None}
            self.put(StoredTrial.model_construct(**fields | ending(chosen.params)))
        return self.trials

    def verdicts(self, *values):
        """Of a new trial that logs these, until it is pruned."""
        trial, found = self.run(1, nothing)[-1], []
        for value in values:
            self.put(trial := trial.model_copy(update={"curve": [*trial.curve, value], "value": value}))
            prune, memo = self.search.judge(trial.number)
            self.put(trial := trial.model_copy(update={"memo": trial.memo | memo}))
            found.append(prune)
            if prune:
                break
        self.put(trial.model_copy(update={"state": "pruned" if found[-1] else "complete"}))
        return found


def test_tpe_guides_a_sweep_of_ten():
    trials = Searching().run(10)
    assert [trial.sampler for trial in trials] == ["random"] * 3 + ["tpe"] * 7
    assert all(trial.params["batch"] % 8 == 0 for trial in trials)


@pytest.mark.parametrize("most", [50, 5000])
def test_tpe_finds_a_whole_number_in_a_narrow_range_or_a_wide_one(most):
    def ending(params):
        return {"state": "complete", "value": abs(params["n"] / most - 0.7)}

    trials = Searching(parameters={"n": {"min": 1, "max": most}}).run(20, ending)
    assert all(type(trial.params["n"]) is int and 1 <= trial.params["n"] <= most for trial in trials)
    assert statistics.median(trial.value for trial in trials[8:]) < 0.125  # drawn at random, it is 0.25


@pytest.mark.parametrize(("method", "seeds", "trials"), [("bayes", 8, 20), ("gp", 2, 14), ("cmaes", 8, 40)])
def test_a_guided_search_beats_a_random_one(method, seeds, trials):
    def late(method):
        return [t for seed in range(seeds) for t in Searching(method=method, seed=seed).run(trials)[trials // 2 :]]

    guided, drawn = late(method), late("random")
    assert {trial.sampler for trial in guided} == {"tpe" if method == "bayes" else method}
    assert statistics.median(t.value for t in guided) < 0.7 * statistics.median(t.value for t in drawn)


@pytest.mark.parametrize(
    ("spec", "aim"),
    [
        ({"distribution": "log_normal", "mu": -7, "sigma": 2}, 1e-2),
        ({"distribution": "beta", "a": 2, "b": 5}, 0.5),
        ({"distribution": "log_uniform", "min": -12, "max": 0}, 1e-4),
    ],
)
def test_tpe_searches_any_shape(spec, aim):
    def late(method):
        trials = Searching(method=method, parameters={"x": spec}).run(
            60, lambda params: {"state": "complete", "value": abs(math.log(params["x"] / aim))}
        )
        return statistics.median(trial.value for trial in trials[30:])

    assert late("bayes") < 0.5 * late("random")


@pytest.mark.filterwarnings("ignore:QMCSampler is experimental")
def test_qmc_gives_the_points_of_optunas_sampler():
    study = optuna.create_study(sampler=optuna.samplers.QMCSampler(seed=5, scramble=True))
    study.optimize(lambda trial: trial.suggest_float("a", 0, 1) + trial.suggest_float("b", 1e-3, 1, log=True), 301)
    parameters = {"a": {"min": 0.0, "max": 1.0}, "b": {"distribution": "log_uniform_values", "min": 1e-3, "max": 1}}

    def ours(method):
        return [trial.params for trial in Searching(method=method, seed=5, parameters=parameters).run(300, nothing)]

    theirs = [pytest.approx(trial.params) for trial in study.trials[1:]]  # its first is random
    assert ours("qmc") == theirs != ours("random")


@pytest.mark.parametrize("method", ["grid", "random", "qmc", "bayes", "cmaes", "gp"])
def test_no_point_is_repeated_until_all_are_tried_and_a_condition_switches_a_parameter_off(method):
    parameters = {
        "momentum": {"values": [0, 0.9, 0.99], "when": {"optimizer": ["sgd", "rmsprop"]}},
        "nesterov": {"values": [True, False], "when": {"momentum": 0.9, "optimizer": "sgd"}},
        "optimizer": {"values": ["sgd", "adam", "rmsprop", "never"], "probabilities": [0.01, 0.98, 0.01, 0]},
        "layers": {"min": 1, "max": 2},
    }
    kinds = [{"optimizer": "adam"}, *({"optimizer": "rmsprop", "momentum": m} for m in (0, 0.9, 0.99))]
    kinds += [{"optimizer": "sgd", "momentum": m} for m in (0, 0.99)]
    kinds += [{"optimizer": "sgd", "momentum": 0.9, "nesterov": flag} for flag in (True, False)]
    points = [kind | {"layers": layers} for kind in kinds for layers in (1, 2)]
    searching = Searching(method=method, parameters=parameters)
    tried = [t.params for t in searching.run(18, lambda params: {"state": "complete", "value": params["layers"]})]
    assert all(tried[:16].count(point) == 1 for point in points) and all(point in points for point in tried[16:])
    assert "random" not in {trial.sampler for trial in searching.trials[3:]} or method == "random"


def test_tpe_learns_to_avoid_a_region_that_diverges():
    def late_failures(cause):
        def ending(params):  # the higher the rate the better, up to a cliff
            failed = {"state": "failed", "cause": cause}
            return failed if params["lr"] > 1e-2 else {"state": "complete", "value": -math.log10(params["lr"])}

        return sum(t.state == "failed" for seed in range(8) for t in Searching(seed=seed).run(30, ending)[15:])

    assert late_failures("diverged") < 0.5 * late_failures("error")


@pytest.mark.parametrize(("method", "count"), [("bayes", 5), ("cmaes", 15), ("gp", 3), ("qmc", 5), ("random", 5)])
def test_one_seed_gives_one_sequence_which_a_restart_does_not_change(method, count):
    def points(before, seed):
        searching = Searching(Searching(method=method, seed=seed).run(before), method=method, seed=seed)
        return [trial.params for trial in searching.run(count + 3 - before)]

    assert points(count, seed=1) == points(0, seed=1) != points(0, seed=2)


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
        ({"min_iter": 3, "s": 2}, [3, 9, 27, 81]),
        ({"min_iter": 1, "eta": 1.5}, [1, 2, 3, 5]),
        ({"max_iter": 27, "s": 2}, [3, 9]),
        ({"max_iter": 27, "s": 5}, [1, 3, 9]),
        ({"max_iter": 10, "s": 3, "eta": 2}, [1, 2, 5]),
        ({"min_iter": 5, "max_iter": 50, "s": 2}, [5, 16]),
    ],
)
def test_bands_are_wandbs(rule, bands):
    assert EarlyTerminate(type="hyperband", **rule).bands[:4] == bands


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_pruning_follows_wandbs_rule(goal, sign):
    searching = Searching(metric={"name": "v", "goal": goal}, early_terminate={"type": "hyperband", "min_iter": 2})

    def verdicts(*values):
        return searching.verdicts(*(sign * value for value in values))

    assert verdicts(9, 5) == [False, False]  # a lone trial survives
    assert verdicts(1, 7) == [False, True]  # the worse of two does not, however it began
    assert verdicts(9, 6) == [False, False]  # of three, only the worst is stopped
    assert verdicts(9, 1, 9, 9, 9, 9) == [False] * 6
    assert verdicts(9, 1, 9, 9, 9, 99) == [False] * 6  # a spent budget is a result


def test_without_strict_a_trials_best_so_far_counts():
    searching = Searching(early_terminate={"type": "hyperband", "min_iter": 2, "strict": False})
    assert [searching.verdicts(*values)[-1] for values in ((9, 5), (1, 7), (8, 8))] == [False, False, True]


@pytest.mark.parametrize(
    ("written", "theirs"),
    [
        ("median", lambda: optuna.pruners.MedianPruner()),
        ({"name": "percentile", "percentile": 25}, lambda: optuna.pruners.PercentilePruner(25)),
        ({"type": "successive_halving", "min_resource": 1}, lambda: optuna.pruners.SuccessiveHalvingPruner(1)),
        ("hyperband", lambda: optuna.pruners.HyperbandPruner(max_resource=12)),
        ({"name": "threshold", "upper": 0.9}, lambda: optuna.pruners.ThresholdPruner(upper=0.9)),
        (
            {"name": "patient", "patience": 1, "wrapped_pruner": "median"},
            lambda: optuna.pruners.PatientPruner(optuna.pruners.MedianPruner(), 1),
        ),
        ("wilcoxon", lambda: optuna.pruners.WilcoxonPruner()),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_named_pruner_decides_as_in_plain_optuna_through_restarts(written, theirs):
    rng, keys = random.Random(0), {"method": "random", "pruner": written}
    keys["training"] = {"budget": {"updates": 12}, "validations": 12}
    study, searching, decided = optuna.create_study(study_name="seed 0", pruner=theirs()), Searching(**keys), set()
    study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)  # Hyperband goes by trial numbers, and ours start at 1
    for _ in range(25):
        level, trial, expected = rng.random(), study.ask(), []
        curve = [level + 0.2 * rng.random() for _ in range(11)]
        while len(expected) < len(curve) and not any(expected):
            trial.report(curve[len(expected)], len(expected))
            expected.append(trial.should_prune())
        study.tell(trial, **{"state": optuna.trial.TrialState.PRUNED} if expected[-1] else {"values": curve[-1]})
        searching = Searching(searching.trials, **keys)
        assert searching.verdicts(*curve) == expected
        decided.add(expected[-1])
    assert decided == {True, False}
