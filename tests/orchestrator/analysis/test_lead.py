"""Checks, on planted noise, when a lead is called clear, and that the command which is offered works."""

import html
import re
import shlex
from collections import Counter

import numpy as np
import pytest

from isosweep.analysis import noise
from isosweep.analysis.lead import judge_lead
from isosweep.protocol.records import TrialWithCurve
from support.commands import Commands
from support.service import sweep

SWEEP = sweep(parameters={"x": {"min": 0.0, "max": 1.0}, "y": {"min": 0.0, "max": 1.0}})
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def ranked(results, sign=1):
    """Takes each trial's parameters and its curve, whose last value is the trial's."""
    trials = [
        TrialWithCurve(number=number, state="complete", params=params, value=curve[-1], curve=list(curve))
        for number, (params, curve) in enumerate(results)
    ]
    return sorted(trials, key=lambda trial: sign * trial.value)


def on_a_line(random, count, truth, deviation):
    return ranked(({"x": x}, [truth(x) + random.normal(0, deviation)]) for x in np.linspace(0, 1, count).tolist())


def over_seeds(random, gap, deviation):
    settings = [{"x": x, "seed": seed} for x in (0, 1, 2) for seed in range(3)]
    return ranked((params, [1 + gap * params["x"] + random.normal(0, deviation)]) for params in settings)


def with_curves(random, gap, jitter):
    trend = 1 + np.exp(-np.arange(30) / 4)
    return ranked(({"x": x}, trend + gap * x + random.normal(0, jitter, 30)) for x in (0, 1, 2))


def verdicts(make_trials):
    return Counter(judge_lead(SWEEP, make_trials(np.random.default_rng(seed))).verdict for seed in range(100))


@pytest.mark.parametrize("count", [7, 12, 40])
def test_pure_noise_around_a_fit_is_seldom_called_a_clear_lead_and_a_real_lead_is(count):
    assert verdicts(lambda random: on_a_line(random, count, lambda x: 1, 0.05))["noise"] >= 93
    assert verdicts(lambda random: on_a_line(random, count, lambda x: 1 + x + x**2, 0.001))["clear"] >= 95


def test_trials_that_differ_only_in_seed_measure_the_noise_and_count_as_one():
    assert verdicts(lambda random: over_seeds(random, gap=0, deviation=0.05))["noise"] >= 93
    assert verdicts(lambda random: over_seeds(random, gap=0.5, deviation=0.05))["clear"] >= 95


def test_jitter_can_show_that_a_lead_is_noise_but_never_that_it_is_clear():
    assert verdicts(lambda random: with_curves(random, gap=0, jitter=0.05))["noise"] >= 93
    assert verdicts(lambda random: with_curves(random, gap=0.5, jitter=0.005)) == {"unknown": 100}


def test_each_estimate_finds_the_planted_deviation():
    def in_a_bowl(random):
        points = random.uniform(size=(40, 2)).tolist()
        return ranked(({"x": x, "y": y}, [(x - y) ** 2 + 1e6 * (x > 0.95) + random.normal(0, 0.02)]) for x, y in points)

    randoms = [np.random.default_rng(seed) for seed in range(30)]
    for estimates in (
        [noise.noise_around_fit(SWEEP, in_a_bowl(random)) for random in randoms],
        [noise.noise_between_seeds(over_seeds(random, 1, 0.02)) for random in randoms],
        [noise.noise_in_curves(with_curves(random, 1, 0.02)) for random in randoms],
    ):
        assert np.median([estimate.deviation for estimate in estimates]) == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ([({"x": 0}, [1]), ({"x": 1}, [9])], "unknown"),
        ([({"x": 0}, [1]), ({"x": 1}, [1])], "noise"),
        ([({"x": 0}, [1]), ({"x": 0}, [1 + 1e-7]), ({"x": 1}, [1.001])], "unknown"),  # A rerun with the same seed.
        ([({"x": 0}, [1]), ({"x": 0}, [1.2]), ({"x": 1}, [1.15])], "noise"),
        ([({"x": x, "seed": seed}, [1 + x]) for x in (0, 1) for seed in range(3)], "unknown"),  # The seed is unused.
        ([({"x": x / 9}, [1 if x else 0.99]) for x in range(9)], "unknown"),
    ],
)
def test_no_lead_is_clear_without_evidence(results, verdict):
    lead = judge_lead(SWEEP, ranked(results))
    assert lead.verdict == verdict and lead.repeat.top >= 2


def test_a_metric_that_is_maximised_is_judged_alike():
    spec = sweep(metric={"name": "v", "goal": "maximize"})
    results = [({"x": x, "seed": seed}, [x + seed / 100]) for x in (0, 1) for seed in range(3)]
    lead = judge_lead(spec, ranked(results, sign=-1))
    assert lead.verdict == "clear" and "1 (99.0%) behind" in lead.sentences[0]


def offered_command(report):
    match = re.search(r'<code class="command">(sweep repeat [^<]*)<', report)
    return match and shlex.split(html.unescape(match[1]))


@only_sqlite
@pytest.mark.parametrize(
    ("name", "keys"), [("it's `a` $name", {}), ("--top", {"recipe": None, "program": "train.py", "training": {}})]
)
def test_the_offered_command_repeats_the_contenders_until_they_are_told_apart(service, name, keys):
    def run_trials(value):
        while held := service.lease():
            service.complete(held, value(held))
        return commands.report()

    commands = Commands(service.home.home)
    service.submit(name=name, method="grid", run_cap=None, parameters={"x": {"values": list(range(9))}}, **keys)
    report = run_trials(lambda held: [1.0, 1.01, 2.6, 2.9, 4.2, 4.9, 6.1, 6.8, 8.1][held.number])
    assert "The lead is within the noise" in report

    commands.run(*offered_command(report)[1:])
    assert "is set to repeat" in commands.report() and not offered_command(commands.report())
    report = run_trials(lambda held: 1 + held.params["x"] * (0.1 if held.sweep.seed % 2 else -0.01))
    assert len(service.status().leaders[0].values) == 5 and "The lead is within the noise" in report

    commands.run(*offered_command(report)[1:])
    report = run_trials(lambda held: 1 + held.params["x"] / 10)
    assert len(service.status().leaders[0].values) == 10
    assert "The lead is clear" in report and not offered_command(report)


@only_sqlite
def test_the_headline_gives_the_best_mean_and_not_the_luckiest_seed(service):
    parameters = {"opt": {"values": ["a", "b"]}, "seed": {"values": list(range(8))}}
    service.submit(method="grid", run_cap=None, parameters=parameters)
    while held := service.lease():
        usual = 0.9 if held.params["opt"] == "a" else 0.2 + held.number / 1000
        service.complete(held, usual if held.number else 0.1)
    report = Commands(service.home.home).report()
    assert service.status().best.params["opt"] == "a" and "<h1>Use opt b, for" in report
    assert "a lucky run" in report and "The lead is clear" in report


@only_sqlite
def test_repeats_that_a_fixed_seed_has_made_useless_leave_the_lead_in_doubt(service):
    service.submit(repeat={"top": 2, "seeds": 2})
    while held := service.lease():
        service.complete(held, held.params["x"])
    assert "<b>The lead may be chance.</b> New seeds changed nothing" in Commands(service.home.home).report()
