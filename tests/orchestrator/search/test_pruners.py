"""Tests W&B's pruning rule, and Optuna's pruners by name."""

import random

import optuna
import pytest

from isosweep.sweepfile.sections import EarlyTerminate
from support.search import SearchDriver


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
    driver = SearchDriver(metric={"name": "v", "goal": goal}, early_terminate={"type": "hyperband", "min_iter": 2})

    def prune_decisions(*values):
        return driver.prune_decisions(*(sign * value for value in values))

    assert prune_decisions(9, 5) == [False, False]  # a lone trial survives
    assert prune_decisions(1, 7) == [False, True]  # the worse of two does not, however it began
    assert prune_decisions(9, 6) == [False, False]  # of three, only the worst is stopped
    assert prune_decisions(9, 1, 9, 9, 9, 9) == [False] * 6
    assert prune_decisions(9, 1, 9, 9, 9, 99) == [False] * 6  # a spent budget is a result


def test_without_strict_a_trials_best_so_far_counts():
    driver = SearchDriver(early_terminate={"type": "hyperband", "min_iter": 2, "strict": False})
    assert [driver.prune_decisions(*values)[-1] for values in ((9, 5), (1, 7), (8, 8))] == [False, False, True]


@pytest.mark.parametrize(
    ("written", "make_optunas"),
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
def test_a_named_pruner_decides_as_in_plain_optuna_through_restarts(written, make_optunas):
    rng = random.Random(0)
    keys = {"method": "random", "pruner": written, "training": {"budget": {"updates": 12}, "validations": 12}}
    study = optuna.create_study(study_name="seed 0", pruner=make_optunas())
    driver = SearchDriver(**keys)
    decided = set()
    study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)  # Hyperband goes by trial numbers, and ours start at 1
    for _ in range(25):
        level = rng.random()
        trial = study.ask()
        expected = []
        curve = [level + 0.2 * rng.random() for _ in range(11)]
        while len(expected) < len(curve) and not any(expected):
            trial.report(curve[len(expected)], len(expected))
            expected.append(trial.should_prune())
        if expected[-1]:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, curve[-1])
        driver = SearchDriver(driver.trials, **keys)
        assert driver.prune_decisions(*curve) == expected
        decided.add(expected[-1])
    assert decided == {True, False}
