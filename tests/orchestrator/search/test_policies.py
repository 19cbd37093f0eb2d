"""Runs one contract against every policy. A new policy needs only a line in `SEARCHES`."""

from copy import deepcopy

import pytest

from isosweep.search import ranking
from isosweep.search.policies import ladder
from isosweep.search.policies.base import Policy, SlowStep
from isosweep.search.samplers import Search
from support.replay import Replay
from support.service import sweep

RUN_CAP = 7
VALIDATIONS = 3
SEARCHES = {
    "random": {"method": "random"},
    "tpe with a pruner": {"method": "bayes", "early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 2}},
    "ladder": {"method": "bayes", "training": {"budget": {"updates": [3, 12]}, "validations": VALIDATIONS}},
    "freeze_thaw": {"method": "freeze_thaw"},
}
every_search = pytest.mark.parametrize("search", SEARCHES)


def new_replay(search):
    training = {"budget": {"updates": VALIDATIONS}, "validations": VALIDATIONS}
    return Replay(sweep(**{"run_cap": RUN_CAP, "training": training} | SEARCHES[search]))


def run_attempt(replay):
    """Give one free slot to the policy, train until that is taken away, and return whether there was a trial."""
    number = replay.start()
    is_training = number is not None
    while is_training:
        trial = replay.sweep.trials[number]
        reports = len(trial.curve) + 1
        is_training = replay.train(number, abs(trial.params["x"] - 0.8) + 1 / reports, is_last=reports == VALIDATIONS)
    return number is not None


def run_to_the_end(replay, after_each_attempt=lambda: None):
    while run_attempt(replay):
        after_each_attempt()
    while step := replay.prune_paused():
        step.run()
    return replay.sweep.trials


def choice_of(replay, may_take=lambda trial: True):
    choice = replay.sweep.policy.choose(may_take, None, replay.now)
    if isinstance(choice, SlowStep):
        choice.run()
        return replay.sweep.policy.choose(may_take, choice, replay.now)
    return choice


def subclasses(base):
    return {found for child in base.__subclasses__() for found in (child, *subclasses(child))}


def test_every_policy_is_among_the_searches():
    assert {type(new_replay(search).sweep.policy) for search in SEARCHES} == subclasses(Policy)


@every_search
@pytest.mark.parametrize("restarts", [False, True])
def test_it_tries_distinct_trials_up_to_the_cap_and_leaves_none_unfinished(search, restarts):
    replay = new_replay(search)

    def restart():
        if restarts:
            replay.sweep.reset(replay.sweep.stored, replay.sweep.trials)

    trials = run_to_the_end(replay, restart)

    assert len({(trial.params["x"], trial.budget) for trial in trials}) == len(trials) == RUN_CAP
    assert all(trial.has_ended for trial in trials) and any(trial.state == "complete" for trial in trials)


@every_search
def test_the_same_results_give_the_same_trials(search):
    assert run_to_the_end(new_replay(search)) == run_to_the_end(new_replay(search))


@every_search
def test_it_changes_no_trial_and_offers_none_that_the_agent_cannot_take(search):
    replay = new_replay(search)

    def ask():
        before = deepcopy(replay.sweep.trials)
        assert choice_of(replay, may_take=lambda trial: False) not in before
        replay.sweep.policy.finish(replay.now)
        assert replay.sweep.trials == before

    run_to_the_end(replay, ask)


@every_search
def test_a_sweep_that_is_stopping_gets_no_trial_and_keeps_none_paused(search):
    replay = new_replay(search)
    run_attempt(replay)
    replay.sweep.set_stored(replay.sweep.stored.model_copy(update={"state": "stopping"}))
    assert choice_of(replay) is None
    assert [trial.has_ended for trial in run_to_the_end(replay)] == [True]


@every_search
def test_models_and_samplers_run_only_inside_slow_steps(search, monkeypatch):
    calls = []

    def record(owner, name):
        original = getattr(owner, name)

        def recorded(*arguments):
            calls.append(f"enter {name}")
            result = original(*arguments)
            calls.append(f"leave {name}")
            return result

        monkeypatch.setattr(owner, name, recorded)

    for owner, name in ((SlowStep, "run"), (Search, "_run_sampler"), (ladder, "_fit"), (ranking.Ranker, "_rank")):
        record(owner, name)
    run_to_the_end(new_replay(search))

    assert bool(calls) == (search != "random")
    assert calls[0::4] == ["enter run"] * (len(calls) // 4) and set(calls[3::4]) <= {"leave run"}
