"""Values at the ends of a float's range, through the searches, the fits and the commands."""

import math
import re
import sys
from itertools import cycle

import pytest

import isosweep
from isosweep.analysis.recommend import recommend_lr
from isosweep.analysis.repeats import tied_with_best
from isosweep.protocol.agent_api import Outcome, Report
from isosweep.protocol.operator_api import Submission
from isosweep.protocol.records import Leader
from isosweep.search.final_values import final_values
from support import planted
from support.commands import Commands
from support.search import SearchDriver
from support.service import sweep as make_sweep

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::optuna.exceptions.ExperimentalWarning")

MAX = sys.float_info.max
MIXED = (MAX, -1e308, 1e308, 5e-324, -MAX, 1e200, 0.0, MAX, 1.0)
TINY = (5e-324, 0.0, 1e-323, -5e-324, 5e-324, 1e308)
TRAINING = {"budget": {"updates": 4}, "validations": 2}


@pytest.fixture(autouse=True)
def no_model_gives_up(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


def run_trials(service, values):
    """Run trials until none is left. Each reports the opposite of its value, and then the value."""
    values = cycle(values)
    while held := service.lease():
        value = next(values)
        for step, reported in enumerate((-value, value)):
            report = Report(step=step, value=reported, updates=step, metrics={"other": value}, noise_scale=abs(value))
            if service.report(held.token, report).prune:
                service.agent.finish(held.token, Outcome(state="pruned", value=reported))
                break
        else:
            service.complete(held, value)


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        (MIXED, {"method": "bayes", "pruner": {"name": "median", "n_startup_trials": 6}}),
        (MIXED, {"method": "freeze_thaw", "metric": {"name": "v", "goal": "maximize"}}),
        (TINY, {"method": "bayes", "training": {"budget": {"updates": [4, 8]}, "validations": 2}}),
    ],
)
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_every_command_works_and_names_the_best(service, values, keys, tmp_path_factory, monkeypatch):
    keys = {"parameters": planted.RANGES, "run_cap": 12, "training": TRAINING} | keys
    service.submit(**keys)
    run_trials(service, values)
    sweep = Commands(service.home.home)
    complete = [trial for trial in sweep.json("trials") if trial["state"] == "complete"]
    on_top_rung = [trial["value"] for trial in complete if trial["budget"] == complete[-1]["budget"]]
    expected = max(on_top_rung) if "metric" in keys else min(on_top_rung)
    assert sweep.json("best")["value"] == sweep.json("status")["best"]["value"] == expected
    assert sweep.json("list")[0]["state"] == "finished"

    texts = [sweep.report(), sweep.text("best", "--yaml", "--budget=4"), sweep.text("trials", "--csv")]
    texts += [sweep.text(command) for command in ("list", "status", "best", "trials")]
    assert [re.findall(r".{0,40}(?:\b(?:inf|nan|Infinity|NaN)\b|\d{30})", text) for text in texts] == [[]] * len(texts)
    sweep.json("recommend", "--batch=64")
    assert sweep.json("backup", tmp_path_factory.mktemp("backup"))["sweeps"] == ["s"]
    monkeypatch.setenv("SWEEP_HOME", str(sweep.home))
    loaded = isosweep.load()
    assert loaded.best().value == expected and len(loaded.dataframe()) == len(loaded.study().trials) == 12

    service.operator.submit(Submission(sweep=make_sweep(name="next", **keys | {"run_cap": 2}), from_sweep="s"))
    run_trials(service, values)
    assert service.status("next").state == "finished"


def test_leaders_are_ranked_by_their_exact_means(service):
    grid = {"method": "grid", "run_cap": None, "parameters": {"x": {"values": [1, 2, 3, 4]}}}
    service.submit(**grid, repeat={"top": 4, "seeds": 2})
    for value in (1, 2, 3, 4, MAX, 1e308, MAX, 5e-324, MAX, 1e308, -MAX, 5e-324):
        service.complete(service.lease(), value)
    sweep = Commands(service.home.home)
    leaders = [(leader["trial"], leader["mean"], leader["std"]) for leader in sweep.json("best")["leaders"]]
    assert leaders == [(2, 0, MAX), (3, 5e-324, 0), (1, 1e308, 0), (0, MAX, 0)]
    assert sweep.json("list")[0]["best"]["number"] == 2 and "Trial 2 gave the lowest mean" in sweep.report()


@pytest.mark.parametrize("unit", [1e307, 1e-320])
def test_ties_do_not_depend_on_the_unit(unit):
    leaders = [
        Leader(trial=number, mean=0, std=0, values={seed: value * unit for seed, value in enumerate(row)}, diverged=0)
        for number, row in enumerate([(-17, -16, -17), (17, 17, 16), (17, -17, -16)])
    ]
    assert tied_with_best(leaders) == [2]


@pytest.mark.parametrize("unit", [1e307, 1e-300])
def test_the_recommended_rate_does_not_depend_on_the_unit(unit):
    trials = planted.trials(seed=0, exponent=0.5)
    scaled = [trial.model_copy(update={"value": trial.value * unit}) for trial in trials]
    expected = recommend_lr(planted.PARAMS, trials, 64).lr_interval
    assert recommend_lr(planted.PARAMS, scaled, 64).lr_interval == pytest.approx(expected)


@pytest.mark.parametrize("method", ["bayes", "gp", "cmaes"])
def test_a_sampler_keeps_choosing(method):
    values = cycle(MIXED)
    trials = SearchDriver(method=method).run(6, lambda _: {"state": "complete", "value": next(values)})
    assert {trial.sampler for trial in trials[3:]} == {"tpe" if method == "bayes" else method}


@pytest.mark.parametrize(
    "keys",
    [
        {"pruner": {"name": "median", "n_startup_trials": 2}},
        {"pruner": {"name": "successive_halving", "min_resource": 1, "reduction_factor": 2}},
        {"pruner": {"name": "hyperband", "min_resource": 1, "max_resource": 2}},
        {"pruner": {"name": "threshold", "upper": 1e300}},
        {"pruner": {"name": "wilcoxon", "p_threshold": 0.9}},
        {"early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 2}},
    ],
)
def test_a_pruner_decides_as_it_does_for_ordinary_values(keys):
    def decisions(unit, keys):
        driver = SearchDriver(method="random", training={"budget": {"updates": 4}, "validations": 4}, **keys)
        return [driver.prune_decisions(*[value * unit] * 3) for value in (17, -17, -1, 16, 1e-9, -16, 5)]

    ordinary = {"pruner": {"name": "threshold", "upper": 1e-7}} if "upper" in keys.get("pruner", ()) else keys
    expected = decisions(1.0, ordinary)
    assert decisions(1e307, keys) == expected and any(map(any, expected))


def test_a_pruned_trials_estimate_is_finite_and_keeps_its_place():
    outcomes = iter([("complete", -MAX, MAX), ("complete", -MAX, 1e308), ("pruned", MAX, MAX)])

    def outcome(_):
        state, first, value = next(outcomes)
        return {"state": state, "curve": [first], "value": value}

    values = final_values(SearchDriver(method="random").run(3, outcome))
    assert values[1] < values[0] < values[2] < math.inf
