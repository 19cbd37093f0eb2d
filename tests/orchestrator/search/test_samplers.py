"""Tests what each search method suggests."""

import math
import statistics

import optuna
import pytest

from support.search import SearchDriver, still_running


def test_tpe_guides_a_sweep_of_ten():
    trials = SearchDriver().run(10)
    assert [trial.sampler for trial in trials] == ["random"] * 3 + ["tpe"] * 7
    assert all(trial.params["batch"] % 8 == 0 for trial in trials)


@pytest.mark.parametrize("high", [50, 5000])
def test_tpe_finds_a_whole_number_in_a_narrow_range_or_a_wide_one(high):
    def outcome(params):
        return {"state": "complete", "value": abs(params["n"] / high - 0.7)}

    trials = SearchDriver(parameters={"n": {"min": 1, "max": high}}).run(20, outcome)
    assert all(type(trial.params["n"]) is int and 1 <= trial.params["n"] <= high for trial in trials)
    assert statistics.median(trial.value for trial in trials[8:]) < 0.125  # drawn at random, it is 0.25


@pytest.mark.parametrize(("method", "seeds", "trials"), [("bayes", 8, 20), ("gp", 2, 14), ("cmaes", 8, 40)])
def test_a_guided_search_beats_a_random_one(method, seeds, trials):
    def later_half(method):
        return [t for seed in range(seeds) for t in SearchDriver(method=method, seed=seed).run(trials)[trials // 2 :]]

    guided = later_half(method)
    drawn = later_half("random")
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
    def later_half(method):
        trials = SearchDriver(method=method, parameters={"x": spec}).run(
            60, lambda params: {"state": "complete", "value": abs(math.log(params["x"] / aim))}
        )
        return statistics.median(trial.value for trial in trials[30:])

    assert later_half("bayes") < 0.5 * later_half("random")


@pytest.mark.filterwarnings("ignore:QMCSampler is experimental")
def test_qmc_gives_the_points_of_optunas_sampler():
    study = optuna.create_study(sampler=optuna.samplers.QMCSampler(seed=5, scramble=True))
    study.optimize(lambda trial: trial.suggest_float("a", 0, 1) + trial.suggest_float("b", 1e-3, 1, log=True), 301)
    parameters = {"a": {"min": 0.0, "max": 1.0}, "b": {"distribution": "log_uniform_values", "min": 1e-3, "max": 1}}

    def ours(method):
        return [
            trial.params for trial in SearchDriver(method=method, seed=5, parameters=parameters).run(300, still_running)
        ]

    optunas = [pytest.approx(trial.params) for trial in study.trials[1:]]  # its first is random
    assert ours("qmc") == optunas != ours("random")


def test_tpe_learns_to_avoid_a_region_that_diverges():
    def late_failures(cause):
        def outcome(params):  # the higher the rate the better, up to a cliff
            failed = {"state": "failed", "cause": cause}
            return failed if params["lr"] > 1e-2 else {"state": "complete", "value": -math.log10(params["lr"])}

        return sum(t.state == "failed" for seed in range(8) for t in SearchDriver(seed=seed).run(30, outcome)[15:])

    assert late_failures("diverged") < 0.5 * late_failures("error")


@pytest.mark.parametrize(("method", "count"), [("bayes", 5), ("cmaes", 15), ("gp", 3), ("qmc", 5), ("random", 5)])
def test_one_seed_gives_one_sequence_which_a_restart_does_not_change(method, count):
    def points(before, seed):
        driver = SearchDriver(SearchDriver(method=method, seed=seed).run(before), method=method, seed=seed)
        return [trial.params for trial in driver.run(count + 3 - before)]

    assert points(count, seed=1) == points(0, seed=1) != points(0, seed=2)
