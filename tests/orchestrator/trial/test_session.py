"""What a `TrialSession` sends to the agent, to the history and to W&B."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from isosweep.checkpoints.saved import Saved
from isosweep.protocol.agent_api import Outcome, Report, Rollback
from isosweep.protocol.records import AuditMark
from isosweep.tracking import history, wandb_exporter
from isosweep.trial.messages import Saving, StopRequest, TrialEnded
from isosweep.trial.session import TrialSession
from support.trial import PROGRAM, RECIPE, FakeChannel, make_job


@pytest.fixture(autouse=True)
def run(monkeypatch):
    """The W&B run that any session opens."""
    run = mock.MagicMock(offline=True, resumed=False, tags=())
    run.settings.sync_dir = "offline-run"
    monkeypatch.setattr(wandb_exporter, "_open_live_run", lambda *arguments: run)
    monkeypatch.setattr(wandb_exporter, "tear_down", lambda wandb: None)
    return run


def start(folder, kind=RECIPE, prune_at=None, is_rank_zero=True, **options):
    channel = FakeChannel(prune_at)
    return TrialSession(make_job(folder, kind, **options), channel, folder, is_rank_zero), channel


def validate(session, value):
    """Do what a recipe does in two updates and a validation."""
    session.updates += 2
    session.add_value(value)
    return session.report_iteration(session.iterations - 1, {"loss": value})


def write(file):
    file.write_text("weights")


def stored_entries(folder):
    return list(history.read([(folder / history.FILE).read_bytes()]))


@pytest.mark.parametrize(("summary", "results"), [("last", [3, 1, 2]), ("best", [3, 1, 1])])
def test_each_report_has_the_value_so_far(tmp_path, summary, results):
    session, channel = start(tmp_path, summary=summary)
    for value in (3, 1, 2):
        assert not validate(session, value)
    reports = channel.sent(Report)
    assert [(report.step, report.updates, report.value) for report in reports] == [(0, 2, 3), (1, 4, 1), (2, 6, 2)]
    assert [report.result for report in reports] == results
    assert session.outcome() == Outcome(state="complete", value=results[-1])


def test_a_pruned_trial_keeps_its_value_and_saves_no_result(tmp_path):
    session, channel = start(tmp_path, prune_at=1)
    assert [validate(session, value) for value in (3, 2)] == [False, True]
    session.end_training(write)
    session.finish(TrialEnded(session.outcome()))
    assert not channel.sent(Saved)
    assert channel.sent(TrialEnded) == [TrialEnded(Outcome(state="pruned", value=2, updates=4))]


@pytest.mark.parametrize(
    ("kind", "stored", "progress", "own_keys"),
    [(RECIPE, {"updates": 4, "values": [1, 3]}, 4, {"updates": 4}), (PROGRAM, {"iterations": 2, "value": 1}, 2, {})],
)
def test_it_goes_on_from_the_state_that_the_first_release_stored(tmp_path, kind, stored, progress, own_keys):
    session, _ = start(tmp_path, kind, summary="best")
    session.load_state_dict(stored)
    assert (session.value, session.iterations, session.progress) == (1, 2, progress)
    assert session.state_dict() == {"iterations": 2, "value": 1, **own_keys}


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("best", [(2, True, True), (4, True, False)]), ("last", [(2, True, False), (4, True, False), (6, False, True)])],
)
def test_the_checkpoint_that_gave_the_value_is_the_result(tmp_path, summary, expected):
    session, channel = start(tmp_path, summary=summary)
    for value in (1, 3):
        validate(session, value)
        session.save_checkpoint(write)
    validate(session, 2)
    session.end_training(write)
    assert [(saved.updates, saved.resumable, saved.is_result) for saved in channel.sent(Saved)] == expected
    assert all(saved.file.exists() for saved in channel.sent(Saved))


def test_a_checkpoint_that_cannot_be_written_ends_nothing(tmp_path):
    session, channel = start(tmp_path)
    session.save_checkpoint(mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert channel.messages == [Saving()]


def test_checkpoint_numbers_rise_even_without_progress(tmp_path):
    session, channel = start(tmp_path, PROGRAM, resumed_number=4)
    session.send_checkpoint(tmp_path / "first.zip", resumable=True, is_result=False)
    session.updates = 9
    session.send_checkpoint(tmp_path / "second.zip", resumable=True, is_result=False)
    assert [(saved.updates, saved.progress) for saved in channel.sent(Saved)] == [(5, 0), (9, None)]


def test_a_rollback_goes_to_the_last_checkpoint_before_the_last_audit_also_of_an_earlier_attempt(tmp_path):
    session, channel = start(tmp_path)
    for session.updates, is_audited, saves in [(1, False, True), (2, True, False), (3, False, True)]:
        session.add_value(1.0)
        session.set_audited(is_audited)
        if saves:
            session.save_checkpoint(Path.touch)
    marks = [saved.audit_mark for saved in channel.sent(Saved)]
    assert marks == [AuditMark(checkpoint=-1, iterations=0), AuditMark(checkpoint=1, iterations=2)]

    job = replace(session.job, resumed_number=3, audit_mark=marks[-1], failed_modes=("step",))
    resumed = TrialSession(job, channel, None)
    resumed.load_state_dict(session.state_dict())
    resumed.roll_back(["step", "layers"], "it differs")
    assert resumed.early_outcome.rollback == Rollback(audit_mark=marks[-1], failed_modes=["step", "layers"])
    resumed.roll_back(["step", "step in evaluation"], "it differs", to_start=True)
    assert resumed.early_outcome.rollback.audit_mark == AuditMark(checkpoint=-1, iterations=0)
    resumed.roll_back(["step"], "it differs")
    assert resumed.early_outcome.state == "failed"


def test_every_stop_request_but_pruning_releases_the_trial(tmp_path):
    session, channel = start(tmp_path)
    assert not session.is_asked_to_release()
    for channel.request in StopRequest:
        assert session.is_asked_to_release() == (channel.request is not StopRequest.PRUNE)


def test_other_ranks_save_too_but_send_only_a_failure(tmp_path, run):
    session, channel = start(tmp_path, is_rank_zero=False)
    validate(session, 1)
    session.report({"loss": 1}, updates=2)
    session.save_checkpoint(write)
    session.finish(TrialEnded(session.outcome()))
    assert (session.value, channel.messages, run.mock_calls) == (1, [], [])
    assert [file.name for file in tmp_path.iterdir()] == ["update2.ckpt"]
    session.finish(TrialEnded(Outcome(state="failed", error="a bug")))
    assert len(channel.sent(TrialEnded)) == 1


def test_wandb_gets_what_the_history_holds(tmp_path, run):
    session, _ = start(tmp_path, attempt=2)
    session.run.describe({"agent": "agent0"})
    session.report({"loss": 0.5, "trainer/data_seen": 48}, updates=2)
    entries = stored_entries(tmp_path)
    (row,) = [entry["log"] for entry in entries if "log" in entry]
    assert row.items() >= {"loss": 0.5, "by_data_seen/loss": 0.5, "trainer/global_step": 2, "_attempt_2": 1}.items()
    run.log.assert_called_once_with(row, step=None, commit=None)
    assert run.define_metric.mock_calls == [mock.call(**entry["define"]) for entry in entries if "define" in entry]
    assert {"config": {"git_commit": None, "agent": "agent0"}} in entries
    run.config.update.assert_called_once_with({"git_commit": None, "agent": "agent0"}, allow_val_change=True)
    assert run.tags == ("resumed",)


def test_the_history_goes_on_when_wandb_fails(tmp_path, run):
    session, channel = start(tmp_path)
    run.log.side_effect = ConnectionError
    for updates in (1, 2):
        session.report({"loss": 1}, updates)
    session.finish(TrialEnded(session.outcome()))
    assert run.log.call_count == 1 and len(channel.sent(TrialEnded)) == 1
    assert [entry["log"]["trainer/global_step"] for entry in stored_entries(tmp_path) if "log" in entry] == [1, 2]


@pytest.mark.parametrize(("state", "has_asked_first", "exit_code"), [("released", False, 1), ("complete", True, 0)])
def test_only_a_released_run_closes_before_the_agent_is_asked(tmp_path, run, state, has_asked_first, exit_code):
    session, channel = start(tmp_path)
    session.run.open()
    closings = []
    run.finish.side_effect = lambda exit_code: closings.append((bool(channel.sent(TrialEnded)), exit_code))
    session.finish(TrialEnded(Outcome(state=state)))
    assert closings == [(has_asked_first, exit_code)]


def test_an_ended_program_gets_a_run_even_if_it_logged_nothing(tmp_path, run):
    session, _ = start(tmp_path, PROGRAM)
    session.has_diverged = True
    session.finish(TrialEnded(Outcome(state="failed", error="a bug")))
    run.summary.update.assert_called_with({"sweep/state": "failed"})
    run.finish.assert_called_once_with(exit_code=1)
    assert run.tags == ("failed", "diverged")


def test_a_run_that_the_program_has_taken_over_is_left_alone(tmp_path, run):
    session, _ = start(tmp_path, PROGRAM)
    session.run.hand_over()
    session.finish(TrialEnded(session.outcome()))
    assert not run.mock_calls


def test_it_loads_without_torch():
    code = "import sys, isosweep.trial.session; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
