"""Checks how a ladder of budgets shares, guides, prunes and ranks its trials."""

from collections import Counter

import numpy as np
import pytest
from pydantic import ValidationError

from isosweep.protocol.agent_api import Outcome, Report
from support import planted
from support.replay import Replay
from support.service import sweep

RUNGS = [1000, 4000, 16000]
TRAINING = {"budget": {"units": RUNGS}, "validations": 3}


def replayed(**keys):
    """Return the trials of a ladder on the planted losses."""
    replay = Replay(sweep(**{"parameters": planted.RANGES, "run_cap": 21, "training": TRAINING} | keys))
    while (number := replay.start()) is not None:
        trial = replay.sweep.trials[number]
        loss = planted.loss_at_budget(trial.params["notional_batch"], trial.params["lr"], trial.budget)
        all(replay.train(number, loss + gap, is_last=gap == 0) for gap in (1, 0.3, 0))
    return replay.sweep.trials


def excess(trial):
    best = planted.loss_at_budget(*planted.best_for_budget(trial.budget), trial.budget)
    return planted.loss_at_budget(trial.params["notional_batch"], trial.params["lr"], trial.budget) - best


@pytest.mark.parametrize("method", ["random", "bayes", "freeze_thaw"])
def test_most_trials_are_cheap_and_they_guide_the_dear_ones(method):
    trials = replayed(method=method)
    assert [trial.budget for trial in trials] == [1000] * 12 + [4000] * 6 + [16000] * 3
    draws = map(sweep(parameters=planted.RANGES).sample, range(100))
    unguided = np.median([excess(trials[-1].model_copy(update={"params": params})) for params in draws])
    assert np.median([excess(trial) for trial in trials[-3:]]) < unguided / 3
    assert len({(trial.budget, *trial.params.values()) for trial in trials}) == 21


def test_a_grid_is_whole_on_the_lowest_rung_and_its_better_cells_go_up():
    cells = {"notional_batch": {"values": [16, 64, 256]}, "lr": {"values": [1e-5, 1e-4, 1e-3, 1e-2]}}
    trials = replayed(method="grid", run_cap=None, parameters=cells)
    assert len({tuple(trial.params.values()) for trial in trials if trial.budget == 1000}) == 12
    top = [trial.params for trial in trials if trial.budget == 16000]
    assert top[0] == {"notional_batch": 64, "lr": 1e-3} and all(params["lr"] > 1e-5 for params in top)


def test_a_limit_on_data_counts_the_top_rung_as_one_trial():
    trials = replayed(run_cap=None, limits={"full_trials": 4})
    assert 3 < sum(trial.budget for trial in trials) / 16000 <= 4 and trials[-1].budget == 16000


def test_a_sweep_that_may_end_early_reaches_the_top_in_each_round():
    budgets = [trial.budget for trial in replayed(run_cap=30, limits={"wall_time": "1h"})]
    assert Counter(budgets[:15]) == {1000: 9, 4000: 4, 16000: 2} and set(budgets[15:]) == set(RUNGS)


def test_a_dear_rung_waits_for_half_of_the_results_below():
    replay = Replay(sweep(run_cap=6, training={"budget": {"updates": [1, 4]}}))
    assert [replay.start() for _ in range(5)] == [0, 1, 2, 3, None]
    replay.finish(0, Outcome(state="complete", value=1))
    assert replay.start() is None
    replay.finish(1, Outcome(state="failed", cause="diverged"))
    assert replay.sweep.trials[replay.start()].budget == 4


def test_trials_are_pruned_and_ranked_within_their_rung_across_a_restart(service):
    rule = {"type": "hyperband", "min_iter": 1, "eta": 2}
    service.submit(run_cap=7, early_terminate=rule, training={"budget": {"updates": [4, 8]}, "validations": 2})

    def train(value):
        held = service.lease()
        if service.report(held.token, Report(step=0, value=value, updates=2)).prune:
            service.agent.finish(held.token, Outcome(state="pruned", value=value))
        else:
            service.complete(held, value)
        return held.sweep.training.budget.updates

    assert [train(value) for value in (2, 1, 3, 0.5)] == [4] * 4 and service.status().best.number == 3
    service.restart()
    assert [train(value) for value in (20, 10, 30)] == [8] * 3
    assert service.states() == ["complete", "complete", "pruned", "complete", "complete", "complete", "pruned"]
    assert service.status().best.number == 5 and service.status().state == "finished"
    assert [trial.user_attrs["budget"] for trial in service.study()] == [4] * 4 + [8] * 3
    service.apply_action("enqueue", params={"x": 0.5})
    assert service.trials()[-1].budget == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training": {"budget": {"units": []}}}, "1 to 10 budgets"),
        ({"training": {"budget": {"updates": [4, 4]}}}, "listed twice"),
        ({"training": {"budget": {"updates": [4, "8k"]}}}, "'8k' is not a number"),
        ({"training": {"budget": {"updates": [1, 2, 4]}}}, "each of the 3 budgets needs a trial"),
        ({"training": {"budget": {"updates": [1, 2]}}, "limits": {"full_trials": 1}}, "at least 2"),
    ],
)
def test_a_ladder_that_cannot_run_is_refused_with_one_message(keys, message):
    with pytest.raises(ValidationError, match=message) as raised:
        sweep(**keys)
    assert raised.value.error_count() == 1
