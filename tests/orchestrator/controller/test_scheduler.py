"""Tests that the scheduler decides alone, with no database or clock, as it does inside a controller."""

from isosweep.protocol.agent_api import AgentInfo, Outcome, Report
from isosweep.protocol.records import Checkpoint
from isosweep.search.state import Timestamp
from support.replay import Replay
from support.service import sweep

SEARCH = {
    "method": "bayes",
    "run_cap": 12,
    "early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 2},
    "training": {"budget": {"updates": 4}, "validations": 4},
}


def curve_of(params):
    return [abs(params["x"] - 0.3) + 1 / step for step in range(1, 5)]


def summaries(trials):
    return [(trial.params, trial.sampler, trial.state, trial.value) for trial in trials]


def test_a_replay_makes_the_same_trials_as_a_controller(service):
    service.submit(**SEARCH)
    while held := service.lease():
        state = "complete"
        for step, value in enumerate(curve_of(held.params)):
            if service.report(held.token, Report(step=step, value=value, updates=step + 1)).prune:
                state = "pruned"
                break
        service.agent.finish(held.token, Outcome(state=state, value=value))
    served = service.trials()

    assert {trial.state for trial in served} == {"complete", "pruned"} and served[-1].sampler == "tpe"
    assert summaries(Replay(sweep(**SEARCH)).run(curve_of)) == summaries(served)
    assert summaries(Replay(sweep(**SEARCH, seed=1)).run(curve_of)) != summaries(served)


def test_the_wall_time_limit_follows_the_given_clock():
    replay = Replay(sweep(run_cap=None, limits={"wall_time": "1h"}))
    replay.now = Timestamp(0, 3599)
    replay.finish(replay.start(), Outcome(state="complete", value=1))
    assert replay.scheduler.end_sweep(replay.sweep, replay.now) is None
    replay.now = Timestamp(0, 3600)
    assert replay.start() is None
    assert replay.scheduler.end_sweep(replay.sweep, replay.now) == {"state": "finished", "ended_by": "wall_time"}


def test_a_trained_trial_that_is_short_of_memory_waits_ever_longer_and_keeps_its_checkpoint():
    replay = Replay(sweep(run_cap=1))
    saved = Checkpoint(attempt=1, updates=1, size=1, sha256="0" * 64, resumable=True, is_result=False)
    trial = replay.sweep.trials[replay.start()]
    replay.sweep.put(trial.model_copy(update={"checkpoints": [saved]}))
    for wait in (10, 20, 40, 80):
        trial = replay.finish(0, Outcome(state="failed", cause="too_big"))
        assert (trial.state, trial.outgrew, trial.checkpoints) == ("queued", None, [saved])
        due = replay.now.monotonic + wait
        replay.now = Timestamp(due - 1, 0)
        assert replay.start() is None
        replay.now = Timestamp(due, 0)
        assert replay.start() == 0


def test_an_agent_at_fault_is_benched_for_ten_minutes():
    replay = Replay(sweep(run_cap=1))
    broken = AgentInfo(id="broken", name="broken")
    replay.finish(replay.start(broken), Outcome(state="failed", cause="agent", error="no data"), broken)
    replay.now = Timestamp(599, 0)
    assert replay.start(broken) is None
    replay.now = Timestamp(600, 0)
    assert replay.start(broken) == 0
