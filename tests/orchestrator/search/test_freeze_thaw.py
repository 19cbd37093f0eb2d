"""Replays learning curves through the scheduler."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

from isosweep.protocol.agent_api import Outcome
from isosweep.search import ranking
from isosweep.search.state import Timestamp
from support.replay import Replay
from support.service import sweep

VALIDATIONS = 6


def bowl(params, share):
    return (params["x"] - 0.8) ** 2 + 1 - share


def replayed(loss=bowl, workers=1, start_seconds=0.0, **keys):
    """Run a sweep to its end, in which a whole trial trains for one second, and return it."""
    training = {"budget": {"updates": VALIDATIONS}, "validations": VALIDATIONS}
    replay = Replay(sweep(**{"method": "freeze_thaw", "run_cap": None, "training": training, **keys}))
    replay.most_paused = 0
    report_times = {}
    while True:
        while len(report_times) < workers and (number := replay.start()) is not None:
            report_times[number] = replay.now.monotonic + start_seconds + 1 / VALIDATIONS
        if not report_times:
            break
        number = min(report_times, key=report_times.get)
        now = report_times.pop(number)
        replay.now = Timestamp(now, now)
        trial = replay.sweep.trials[number]
        reports = len(trial.curve) + 1
        value = loss(trial.params, reports / VALIDATIONS)
        if math.isnan(value):
            replay.finish(number, Outcome(state="failed", cause="diverged"))
        elif replay.train(number, value, is_last=reports == VALIDATIONS):
            report_times[number] = now + 1 / VALIDATIONS
        replay.most_paused = max(replay.most_paused, len(replay.sweep.index.paused))
    replay.prune_paused()
    assert replay.scheduler.end_sweep(replay.sweep, replay.now)["state"] == "finished"
    return replay


def best(replay):
    complete = [trial for trial in replay.sweep.trials if trial.state == "complete"]
    return min(complete, key=lambda trial: trial.value * replay.sweep.spec.objective.sign)


def data_seen(replay):
    return sum(len(trial.curve) for trial in replay.sweep.trials) / VALIDATIONS


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("full_trials", [1, 2.5, 6])
def test_the_limit_on_data_holds_and_the_leader_is_trained_to_the_end(workers, full_trials):
    replay = replayed(workers=workers, limits={"full_trials": full_trials})
    assert full_trials - 1 < data_seen(replay) <= full_trials
    assert {trial.state for trial in replay.sweep.trials} <= {"complete", "pruned"}
    assert len(best(replay).curve) == VALIDATIONS


@pytest.mark.parametrize("workers", [1, 4])
def test_the_best_trial_that_was_started_is_among_those_that_complete(workers):
    replay = replayed(workers=workers, limits={"full_trials": 6})
    assert best(replay) is min(replay.sweep.trials, key=lambda trial: abs(trial.params["x"] - 0.8))
    assert any(trial.state == "pruned" for trial in replay.sweep.trials)


def test_the_limit_on_data_holds_under_other_methods():
    replay = replayed(method="random", workers=2, limits={"full_trials": 3.5})
    assert [trial.state for trial in replay.sweep.trials] == ["complete"] * 3


def test_the_run_cap_counts_trials_and_the_best_of_them_completes():
    replay = replayed(run_cap=7)
    assert len(replay.sweep.trials) == 7 and data_seen(replay) < 7
    assert best(replay) is min(replay.sweep.trials, key=lambda trial: abs(trial.params["x"] - 0.8))


def test_the_target_ends_the_sweep_at_the_first_trial_that_completes_with_it():
    replay = replayed(metric={"name": "v", "target": 0.01})
    assert [trial.state == "complete" and trial.value <= 0.01 for trial in replay.sweep.trials].count(True) == 1


def test_a_setting_that_starts_behind_and_wins_is_found_where_halving_misses_it():
    def crossing(params, share):
        return 2 - share + params["x"] * (0.5 - share)

    limits = {"full_trials": 8}
    halving = {"method": "bayes", "early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 2}}
    ours = [best(replayed(crossing, limits=limits, seed=seed)).params["x"] for seed in range(5)]
    control = [best(replayed(crossing, limits=limits, seed=seed, **halving)).params["x"] for seed in range(5)]
    assert min(ours) > 0.85 > min(control)


def test_a_small_early_lead_that_grows_is_followed_on_little_data(monkeypatch):
    """The table is a grid of `sweeps/hubert.yaml`, trained on 12.8 minutes of LibriSpeech. Its best value is 3.1."""
    table = np.loadtxt(Path(__file__).with_name("librispeech_curves.csv"), delimiter=",", skiprows=1)
    batches, rates = np.unique(table[:, 0]), np.unique(table[:, 1])
    curves = table[:, 2:].reshape(len(batches), len(rates), VALIDATIONS)
    curve_at = RegularGridInterpolator((np.log(batches), np.log(rates)), curves, bounds_error=False, fill_value=None)
    parameters = {
        "batch": {"distribution": "log_uniform_values", "min": 8, "max": 64},
        "lr": {"distribution": "log_uniform_values", "min": 5e-4, "max": 8e-3},
    }

    def loss(params, share):
        (curve,) = curve_at(np.log([params["batch"], params["lr"]]))
        return float(curve[round(share * VALIDATIONS) - 1])

    def mean_best_value():
        keys = {"parameters": parameters, "run_cap": 10, "limits": {"full_trials": 6}}
        replays = [replayed(loss, workers=2, start_seconds=0.1, seed=seed, **keys) for seed in range(8)]
        return np.mean([best(replay).value for replay in replays])

    ours = mean_best_value()
    monkeypatch.setattr(ranking, "_trials_ahead", lambda trials, sign: set())
    assert ours < 3.25 < mean_best_value()


def test_mixed_parameters_with_a_region_that_diverges_and_a_metric_that_is_maximized():
    parameters = {
        "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
        "depth": {"min": 1, "max": 8},
        "optimizer": {"values": ["sgd", "adam", "lion"]},
        "momentum": {"min": 0.0, "max": 1.0, "when": {"optimizer": "sgd"}},
    }

    def accuracy(params, share):
        if params["lr"] > 0.05:
            return math.nan
        penalty = (math.log10(params["lr"]) + 3) ** 2 + (params["depth"] - 6) ** 2 / 10
        return share - penalty - 2 * (params["optimizer"] != "lion")

    metric = {"name": "v", "goal": "maximize"}
    replay = replayed(accuracy, workers=3, parameters=parameters, metric=metric, limits={"full_trials": 14})
    assert best(replay).params["optimizer"] == "lion" and best(replay).value > 0.7
    assert any(trial.cause == "diverged" for trial in replay.sweep.trials)


def test_a_few_listed_values_are_each_tried_once():
    replay = replayed(parameters={"x": {"values": [0.1, 0.5, 0.8, 1.0]}}, run_cap=4)
    assert sorted(trial.params["x"] for trial in replay.sweep.trials) == [0.1, 0.5, 0.8, 1.0]
    assert best(replay).params["x"] == 0.8


def test_a_trial_keeps_its_slot_where_a_switch_costs_more_than_finishing_it():
    cheap, dear = (replayed(start_seconds=seconds, limits={"full_trials": 5}) for seconds in (0, 2))
    assert any(trial.attempts > 1 for trial in cheap.sweep.trials[:4])
    assert [(trial.state, trial.attempts) for trial in dear.sweep.trials[:4]] == [("complete", 1)] * 4


def test_only_so_many_trials_keep_a_checkpoint_while_they_are_paused():
    replay = replayed(limits={"full_trials": 6, "paused_trials": 1})
    pruned = [trial for trial in replay.sweep.trials if trial.state == "pruned"]
    assert replay.most_paused == 1 < len(pruned)
    assert sum(len(trial.checkpoints) for trial in pruned) <= 1
