"""Tests leases, reports and restarts, on SQLite and on PostgreSQL."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from optuna.samplers import GPSampler
from optuna.trial import TrialState

from isosweep.client.errors import LeaseLost
from isosweep.controller.controller import opened
from isosweep.errors import InputError
from isosweep.protocol.agent_api import AgentInfo, DataFingerprint, Heartbeat, Outcome, Progress, Report
from isosweep.storage.database import DatabaseInUse
from support.service import checkpoint, request
from support.shell import eventually

BEAT = Heartbeat(agent=AgentInfo(id="a", name="a"), updates=7, seconds=1)


def test_waiting_agents_share_out_exactly_the_cap(service):
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(service.lease, f"a{n}", wait=60, exit_when_done=True) for n in range(6)]
        service.submit(run_cap=4)
        eventually(lambda: sum(future.done() for future in waiting) == 4, seconds=30)
        leases = [future.result() for future in waiting if future.done()]
        assert sorted(held.number for held in leases) == [0, 1, 2, 3]
        assert [service.complete(held).done for held in leases] == [False, False, False, True]
        assert sum(future.result(30) is None for future in waiting) == 2


def test_an_expired_lease_is_the_same_trial_again_and_its_old_token_changes_nothing(service):
    agent = service.restart(lease_seconds=1).agent
    service.submit(run_cap=1)
    first = service.lease()
    second = eventually(lambda: service.lease("b", wait=60))
    service.complete(second)
    assert (second.number, second.params, second.tracking.run_id) == (first.number, first.params, first.tracking.run_id)
    for late in (
        lambda: agent.heartbeat(first.token, BEAT),
        lambda: agent.progress(first.token, Progress(micro_batch=9)),
        lambda: service.report(first.token, Report(step=0, value=-5, updates=1)),
        lambda: agent.upload(first.token, checkpoint(first, 1, b"x"), [b"x"]),
        lambda: agent.add_log(first.token, 0, b"x"),
        lambda: service.complete(first, -5),
    ):
        with pytest.raises(LeaseLost):
            late()
    (trial,) = service.trials()
    assert (trial.state, trial.value, trial.attempts, trial.agent, trial.updates) == ("complete", 1.0, 2, "b", 0)
    assert [(trial.value, trial.intermediate_values) for trial in service.study()] == [(1.0, {})]


def test_every_call_may_be_repeated_after_a_lost_reply_and_a_restart(service):
    service.submit()
    asked = request()
    held = service.agent.lease(asked).assignment
    assert service.restart().agent.lease(asked).assignment == held
    for _ in range(2):
        service.restart().report(held.token, Report(step=0, value=3.0, updates=1))
    assert service.complete(held).trial == service.restart().complete(held).trial
    assert service.agent.lease(asked).assignment is None
    assert [(trial.value, trial.intermediate_values) for trial in service.study()] == [(1.0, {0: 3.0})]


def test_a_restart_keeps_leases_and_the_cap_and_brings_the_study_up_to_date(service):
    service.submit(run_cap=3)
    first, second = service.lease(), service.lease()
    with service.server.controller.locked():  # as if it had crashed before the study was told
        writer = service.server.controller.services.writer
        trial = service.server.controller.sweeps["s"].trials[first.number]
        for step, value in enumerate([4.0, 3.0]):
            trial = writer.add_report(trial, first.token, Report(step=step, value=value, updates=step), "continue")
        writer.end_attempt(trial, first.token, "complete", state="complete", value=3.0)
        writer.add_trial(1, 2, {"x": 0.5}, "random")
    third = service.restart().lease()
    assert (third.params, service.lease()) == ({"x": 0.5}, None)
    service.complete(second), service.complete(third, 2.0)
    assert service.status().state == "finished"
    assert [(t.value, len(t.intermediate_values)) for t in service.study()] == [(3.0, 2), (1.0, 0), (2.0, 0)]


def test_heartbeats_are_answered_while_the_controller_is_busy_and_no_lease_pays_for_that_time(service):
    service.restart(lease_seconds=2).submit()
    beating, silent = service.lease(), service.lease()
    with service.server.controller.locked():
        deadline = time.monotonic() + 3
        eventually(lambda: service.agent.heartbeat(beating.token, BEAT) and time.monotonic() > deadline)
    eventually(lambda: service.trials()[0].updates == 7)
    assert service.complete(silent).trial.attempts == 1


def test_sweeps_share_agents_by_devices_and_take_turns_on_one(service):
    service.submit(name="wide", run_cap=99, training={"budget": {"updates": 1}, "devices": 2})
    service.submit(name="narrow", run_cap=99)
    held = [service.lease(f"a{n}") for n in range(6)]
    assert [each.sweep.name for each in held].count("narrow") == 4
    for each in held:
        service.complete(each)
    turns = [service.complete(each := service.lease()) and each.sweep.name for _ in range(4)]
    assert turns[0] != turns[1] and turns[:2] == turns[2:]


def test_a_new_name_comes_with_its_reason(service):
    service.submit(run_cap=1)
    assert "Continuing sweep s" in service.submit(run_cap=1).notes[0]
    service.complete(service.lease())
    assert service.submit(run_cap=1).notes[0] == "Starting sweep s-2, because s has ended."
    assert "s-3, because the file or --set values differ" in service.submit(seed=1).notes[0]
    assert "s-4, because of --new" in service.submit(seed=1, new=True).notes[0]
    with pytest.raises(InputError, match="no sweep named 't"):
        service.status("t\0")


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"metric": {"name": "v", "target": 1.5}}, "metric.target"),
        ({"limits": {"device_hours": 3}, "training": {"budget": {"updates": 1}, "devices": 2}}, "device_hours"),
        ({"run_cap": 2}, "run_cap"),
    ],
)
def test_a_limit_ends_the_sweep(service, keys, limit):
    service.submit(**{"run_cap": 9} | keys)
    for value in (2.0, 1.0):
        service.complete(service.lease(), value, seconds=3600)
    status = service.status()
    assert (service.lease(), status.state, status.limit, status.best.number) == (None, "finished", limit, 1)


def test_wall_time_starts_no_more_trials_and_lets_a_running_one_finish(service):
    service.submit(run_cap=None, limits={"wall_time": "2s"})
    held = service.lease()
    eventually(lambda: not (other := service.lease()) or not service.complete(other))
    assert service.status().state == "running"
    service.complete(held)
    assert (service.status().state, service.status().limit) == ("finished", "wall_time")


def test_each_ending_appears_in_optuna(service):
    service.submit(run_cap=4)
    service.complete(service.lease())
    service.report((held := service.lease()).token, Report(step=0, value=5.0, updates=1))
    service.agent.finish(held.token, Outcome(state="pruned", value=5.0))
    service.fail(service.lease(), error="a \0 in the output")
    service.apply_action("cancel", trials=[service.lease().number])
    assert [(trial.state, trial.value, trial.user_attrs.get("failure")) for trial in service.study()] == [
        (TrialState.COMPLETE, 1.0, None),
        (TrialState.PRUNED, 5.0, None),
        (TrialState.FAIL, None, "a ? in the output"),
        (TrialState.FAIL, None, "cancelled"),
    ]


def test_a_second_controller_is_refused(service, tmp_path):
    with pytest.raises(DatabaseInUse, match="Another controller"), opened(service.database, tmp_path / "other", 30):
        pass
    assert service.submit().name == "s"


def test_health_metrics_and_the_api_description_need_no_token(service):
    service.submit(name="private")
    service.complete(service.lease())
    with httpx.Client(base_url=service.url, trust_env=False) as http:
        assert http.get("/healthz").json()["status"] == "ok"
        metrics, paths = http.get("/metrics").text, http.get("/openapi.json").json()["paths"]
    assert 'isosweep_trials{state="complete"} 1.0' in metrics and 'isosweep_agents{state="idle"} 1.0' in metrics
    assert "private" not in metrics
    assert {path for path in paths if not path.startswith("/v1/")} == {"/healthz", "/metrics"}


def test_a_repeated_report_gets_its_first_verdict(service):
    rule = {"type": "hyperband", "min_iter": 1}
    service.submit(run_cap=4, early_terminate=rule, training={"budget": {"updates": 9}})
    reports = [(service.lease().token, Report(step=0, value=value, updates=1)) for value in (5, 1, 2, 9)]
    first = [service.report(*report).prune for report in reports]
    assert first == [False, False, False, True]
    assert [service.report(*report).prune for report in reports] == first
    assert [service.restart().report(*report).prune for report in reports] == first


def test_reports_that_have_queued_up_are_stored_as_far_as_the_one_that_is_pruned(service):
    service.submit(early_terminate={"type": "hyperband", "min_iter": 2}, training={"budget": {"updates": 9}})
    for value, pruned_at in ((1, None), (5, 1)):
        token, reports = service.lease().token, [Report(step=n, value=value, updates=n + 1) for n in range(4)]
        assert [service.agent.reports(token, reports).pruned_at for _ in range(2)] == [pruned_at] * 2
    assert [len(trial.intermediate_values) for trial in service.study()] == [4, 2]


def test_asking_about_an_interrupted_sweep_does_not_start_it(service):
    service.submit(name="interrupted")
    service.restart(resumes=False).submit(name="wanted", run_cap=1)
    feed = service.operator.feed("interrupted", 0, 0)
    assert feed.status.state == "running"
    service.complete(service.lease())
    assert service.lease() is None and service.server.controller.is_done
    assert (
        "`sweep launch` continues it" in feed.events[0].text
        and not service.operator.feed("interrupted", feed.cursor, 0).events
    )


def test_a_trial_that_passes_the_target_and_then_fails_does_not_end_the_sweep(service):
    service.submit(recipe=None, program="train.py", run_cap=9, metric={"name": "v", "target": 0.1})
    service.complete(service.lease(), 0.5)
    service.report((held := service.lease()).token, Report(step=0, value=0.05, updates=1))
    service.fail(held)
    assert service.status().state == "running"
    service.complete(service.lease(), 0.05)
    assert service.status().limit == "metric.target"


@pytest.mark.parametrize("asker", ["an agent", "enqueue"])
def test_a_report_is_answered_while_the_sampler_is_at_work(service, monkeypatch, asker):
    service.submit(method="gp", run_cap=9)
    running = service.lease()
    for value in (1, 2, 3):
        service.complete(service.lease(), value)
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(GPSampler, "before_trial", lambda *_: (has_begun.set(), may_end.wait(60)))
    with ThreadPoolExecutor(2) as pool:
        asked = pool.submit(
            service.lease if asker == "an agent" else lambda: service.apply_action("enqueue", params={"x": 1})
        )
        try:
            assert has_begun.wait(60)
            pool.submit(service.report, running.token, Report(step=0, value=1, updates=1)).result(15)
        finally:
            may_end.set()
        asked.result()
    assert service.trials()[4].sampler == ("gp" if asker == "an agent" else "enqueue")


def test_a_heartbeat_that_a_report_has_overtaken_does_not_set_the_progress_back(service):
    service.submit()
    held = service.lease()
    service.report(held.token, Report(step=0, value=1, updates=9))
    service.agent.heartbeat(held.token, BEAT)
    eventually(lambda: service.status().device_hours)
    assert service.trials()[0].updates == 9


def test_labels_must_match_those_of_the_first_trial_with_the_same_data_settings(service):
    service.submit(method="grid", run_cap=4, parameters={"data.n": {"values": [1, 2]}, "x": {"values": [1, 2]}})
    held = [service.lease(name) for name in "abcd"]

    def reason(index, fingerprint):
        message = DataFingerprint(fingerprint=fingerprint, data_params=["data.n"])
        return service.agent.check_data_fingerprint(held[index].token, message).reason

    assert reason(0, "one") is None and reason(2, "two") is None
    service.restart()
    assert (
        reason(1, "one") is None
        and reason(3, "one") == "Its labels have the fingerprint one, but this sweep's, from c, have two."
    )
