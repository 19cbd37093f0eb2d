"""How a program under a wrapper script ends, and when the folder that its trainer saves in is packed."""

import sys
import zipfile

import pytest

from isosweep.trial import program_runner
from isosweep.trial.checkpoint_dir import MANIFEST, CheckpointDir
from isosweep.trial.messages import Saved, TrialEnded
from support.trial import PROGRAM, FakeChannel, make_job

SCRIPT = """
import sys, isosweep
if "logs" in sys.argv:
    isosweep.report(loss=1)
if "counts" in sys.argv:
    isosweep.report(files=3)
if "raises" in sys.argv:
    raise KeyError("a bug")
"""
HOLD_UP_GROUP_LEADER = (
    "leader=$(cut -d ' ' -f 5 /proc/$$/stat); kill -STOP $leader; "
    "trap '' TERM; (sleep 1; kill -CONT $leader) & trap - TERM"
)
TRAINER = """
import os, pathlib, signal, time
from isosweep.script.connection import call_trial

def write(name):
    file = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], name)
    file.parent.mkdir(exist_ok=True)
    file.write_text("weights")
    time.sleep(0.3)  # The trial has time to look at the folder, and find no file open.

def save(then=lambda: write("best.ckpt")):
    call_trial("saving")
    write(".isobatch/fit0.ckpt")
    then()
    call_trial("saved", has_failed=False)

def before_update(updates, is_audited):
    call_trial("training", updates=updates, is_audited=is_audited)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def fail_audit():
    call_trial("audit_failed", failed_modes=["step"], cause="it differs", to_start=False)

call_trial("fitting", pid=os.getpid(), index=0, is_rank_zero=True)
"""
"""It makes the calls that `script.trainer_patch` would, in the order that a test adds."""


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("isosweep.trial.checkpoint_dir._IDLE_FACTOR", 0)  # A slow scan would put off the next.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()

    def run(script, command=(sys.executable, "train.py")):
        (tmp_path / "train.py").write_text(script)
        channel = FakeChannel()
        program_runner.run(make_job(tmp_path, PROGRAM, command=list(command)), channel)
        return channel

    return run


@pytest.mark.parametrize(
    ("wrapper", "state"),
    [
        ("train logs | cat", "complete"),
        ("train logs raises | cat", "failed"),
        ("train logs raises; train counts", "failed"),
        ("train logs raises || train logs", "complete"),
        ("train logs; train counts raises | cat", "complete"),
        (f"train logs; {HOLD_UP_GROUP_LEADER}; kill 0", "complete"),
    ],
)
def test_a_trial_fails_if_the_last_python_that_logged_the_metric_raised(run_program, wrapper, state):
    command = ["sh", "-c", f'train() {{ "$0" train.py "$@"; }}; {wrapper}', sys.executable]
    (ending,) = run_program(SCRIPT, command).sent(TrialEnded)
    assert ending.outcome.state == state
    if state == "failed":
        assert ending.outcome.cause == "error" and "status 1" in ending.outcome.error


def files_in(saved):
    with zipfile.ZipFile(saved.file) as zip_file:
        return set(zip_file.namelist()) - {MANIFEST}


def test_a_trainers_save_is_packed_whole_and_before_the_next_update_so_that_a_rollback_has_it(run_program):
    steps = "before_update(6, False); save(); before_update(7, True); before_update(8, False); fail_audit()"
    channel = run_program(TRAINER + steps)
    (saved,) = channel.sent(Saved)
    assert files_in(saved) == {".isobatch/fit0.ckpt", "best.ckpt"}
    (ending,) = channel.sent(TrialEnded)
    assert ending.outcome.rollback.audit_mark.checkpoint == saved.updates == 6


def test_a_save_that_was_killed_halfway_is_not_sent(run_program):
    assert run_program(TRAINER + "before_update(6, True); save(then=die)").sent(Saved) == []


def test_a_scripts_own_file_from_the_update_after_an_audit_is_not_covered_by_it(run_program):
    *_, last = run_program(TRAINER + "before_update(6, True); save(); write('last.ckpt'); die()").sent(Saved)
    assert "last.ckpt" in files_in(last)
    assert last.audit_mark.checkpoint == 6 < last.updates


@pytest.mark.parametrize("is_audited", [False, True])
def test_without_the_trainers_checkpoint_a_scripts_own_is_sent_only_once_it_is_audited(run_program, is_audited):
    steps = f"before_update(5, False); write('last.ckpt'); before_update(6, {is_audited}); die()"
    sent = run_program(TRAINER + steps).sent(Saved)
    assert [files_in(saved) for saved in sent] == [{"last.ckpt"}] * is_audited


def test_a_scripts_own_checkpoint_is_sent_unaudited_if_the_trainer_cannot_save(run_program):
    failed_save = "call_trial('saving'); call_trial('saved', has_failed=True)"
    (saved,) = run_program(TRAINER + f"before_update(5, False); write('last.ckpt'); {failed_save}; die()").sent(Saved)
    assert files_in(saved) == {"last.ckpt"} and saved.audit_mark.checkpoint < saved.updates


@pytest.mark.parametrize(("name", "is_kept"), [("best.ckpt", False), ("last.ckpt", True)])
def test_a_script_does_not_go_on_counting_from_the_weights_that_replace_trainer_kept(tmp_path, name, is_kept):
    first, second = (CheckpointDir(tmp_path / attempt, tmp_path) for attempt in ("first", "second"))
    (first.path / name).write_text("weights")
    first.scan({"iterations": 1}, now=True)
    assert second.restore(first.pack(), replace_trainer=True) == ({"iterations": 1} if is_kept else {})
