"""How a program under a wrapper script ends, and when the folder that its trainer saves in is packed."""

import sys
import zipfile

import pytest

from isosweep.trial import program_runner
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
SLOW_SAVE = """
import os, time
from isosweep.script.connection import call_trial

call_trial("training", updates=6, is_audited=False)
call_trial("saving")
for name in ("weights", "best weights"):
    with open(os.path.join(os.environ["SWEEP_CHECKPOINT_DIR"], name), "w") as file:
        file.write("of update 6")
    time.sleep(0.3)  # The trial has time to look at the folder, and find no file open.
call_trial("saved")
call_trial("training", updates=7, is_audited=True)
call_trial("training", updates=8, is_audited=False)
call_trial("audit_failed", failed_modes=["step"], cause="it differs", to_start=False)
"""


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()

    def run(script, command):
        (tmp_path / "train.py").write_text(script)
        channel = FakeChannel()
        program_runner.run(make_job(tmp_path, PROGRAM, command=command), channel)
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


def test_a_trainers_save_is_packed_whole_and_before_the_next_update_so_that_a_rollback_has_it(run_program):
    channel = run_program(SLOW_SAVE, [sys.executable, "train.py"])
    (saved,) = channel.sent(Saved)
    with zipfile.ZipFile(saved.file) as zip_file:
        assert {"weights", "best weights"} <= set(zip_file.namelist())
    (ending,) = channel.sent(TrialEnded)
    assert ending.outcome.rollback.audit_mark.checkpoint == saved.updates == 6
