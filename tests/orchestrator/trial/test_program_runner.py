"""How a program under a wrapper script ends, when its folder is packed, and how it resumes from that."""

import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from isosweep.checkpoints import folder_archive
from isosweep.checkpoints.folder_archive import MANIFEST, describe_result
from isosweep.checkpoints.saved import Saved
from isosweep.protocol.agent_api import Progress, Report
from isosweep.trial.messages import TrialEnded
from isosweep.trial.program import runner as program_runner
from isosweep.trial.session import TrialSession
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
"""It makes the calls that `script.remote_session` would, in the order that a test adds."""


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("isosweep.trial.program.checkpoint_dir._IDLE_FACTOR", 0)  # A slow scan would put off the next.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()

    def run(script, command=(sys.executable, "-u", "train.py"), resume_from=None):
        """With `-u` the script starts cold, and not in a fork of pytest."""
        (tmp_path / "train.py").write_text(script)
        channel = FakeChannel()
        (tmp_path / "link").unlink(missing_ok=True)  # This is an earlier attempt's socket.
        program_runner.run(
            replace(make_job(tmp_path, PROGRAM, command=list(command)), resume_from=resume_from), channel
        )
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


FOLDER = """
import os, pathlib, time, isosweep
folder = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"])
"""


def resumed(run_program, first_script, second_script):
    """Run a script that is killed, and then another on its folder. Return the second attempt's channel."""
    *_, saved = run_program(FOLDER + first_script + "\nos.kill(os.getpid(), 9)").sent(Saved)
    return run_program(FOLDER + second_script, resume_from=saved.file.rename(saved.file.with_name("start.ckpt")))


@pytest.mark.parametrize(("loads", "steps", "value"), [(True, [2], 1), (False, [0], 3)])
def test_a_program_that_does_not_read_its_folder_has_started_again(run_program, loads, steps, value):
    first = "isosweep.report(2); isosweep.report(1); (folder / 'model').write_text('weights')"
    second = f"{loads} and os.system(f'cat {{folder}}/model'); (folder / 'model').write_text('new'); isosweep.report(3)"
    channel = resumed(run_program, first, second)
    assert [report.step for report in channel.sent(Report)] == steps
    assert channel.sent(TrialEnded)[0].outcome.value == value
    assert [news.no_pause for news in channel.sent(Progress)] == ["restarted"] * (not loads)


def test_a_checkpoint_cannot_name_a_file_outside_its_folder_as_the_weights(run_program, tmp_path):
    (outside := tmp_path / "weights-of-the-user.ckpt").write_text("private")
    score = {"weights": {"name": str(outside), "update": 1, "value": 1.0, "gave_value": True}}
    folder_archive.write(start := tmp_path / "start.ckpt", tmp_path, {}, {"score": score})
    channel = run_program(FOLDER + "(folder / 'model').write_text('own'); isosweep.report(1)", resume_from=start)
    assert files_in(channel.sent(Saved)[-1]) == {"model"} and outside.read_text() == "private"


def test_links_travel_with_the_folder(run_program):
    first = """
(folder / "step4").mkdir(); (folder / "step4/model").write_text("4")
(folder / "latest").symlink_to("step4"); (folder / "last.pt").symlink_to(folder / "step4/model")
"""
    second = """
assert (os.readlink(folder / "latest"), os.readlink(folder / "last.pt")) == ("step4", "step4/model")
isosweep.report(float((folder / "latest/model").read_text()))
"""
    channel = resumed(run_program, first, second)
    assert channel.sent(TrialEnded)[0].outcome.value == 4
    assert zipfile.ZipFile(channel.sent(Saved)[-1].file).read("last.pt") == b"4"


@pytest.mark.parametrize(
    ("name", "line", "is_log"),
    [
        ("train.log", "text", True),
        ("history", "text", True),
        ("events.out.tfevents.1", "\\0", True),
        ("model", "\\0", False),
    ],
)
def test_an_open_log_holds_no_checkpoint_back_but_a_half_written_one_does(run_program, monkeypatch, name, line, is_log):
    monkeypatch.setattr("isosweep.trial.program.open_files._MIN_OPEN_SECONDS", 0)
    script = f"""
file = open(folder / "{name}", "w")
(folder / "epoch").write_text("1")
for _ in range(500 if {is_log} else 15):
    print("{line}", file=file, flush=True); time.sleep(0.02)
    {is_log} and isosweep.report(1)
    if os.path.exists("is sent"):
        isosweep.report(0)
        break
else:
    isosweep.report(1)
"""
    monkeypatch.setattr(TrialSession, "send_checkpoint", lambda *_, **__: Path("is sent").touch())
    assert run_program(FOLDER + script).sent(TrialEnded)[0].outcome.value == (0 if is_log else 1)


def test_a_whole_number_too_large_for_a_float_has_diverged(run_program):
    (ending,) = run_program(FOLDER + "isosweep.report(1); isosweep.report(10**400)").sent(TrialEnded)
    assert ending.outcome.cause == "diverged"


def test_a_folder_that_a_plain_program_left_is_not_said_to_have_given_the_value(run_program):
    *_, result = run_program(FOLDER + "isosweep.report(1); (folder / 'model.pt').write_text('weights')").sent(Saved)
    assert "as it ended: model.pt. Whether those gave the trial's value is not known" in describe_result(result.file)


TAKEN = """
import sys, traceback, isobatch, isosweep
error = isobatch.DoesNotFitError("any words\\nand more")
error.memory_was_taken = True
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$0" "$@"; exit $?']], ids=["alone", "under a wrapper"])
def test_an_exception_reaches_the_trial_with_its_codes_even_if_nothing_is_printed(run_program, wrapper):
    script = TAKEN + "isosweep.report(1); sys.excepthook = lambda *_: None; raise error"
    outcome = run_program(script, [*wrapper, sys.executable, "-u", "train.py"]).sent(TrialEnded)[0].outcome
    assert (outcome.cause, outcome.memory_was_taken) == ("too_big", True)
    assert outcome.error.endswith("status 1. isobatch.errors.DoesNotFitError: any words")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("traceback.print_exception(error); sys.exit(1)", "too_big"),
        ("raise RuntimeError(f'Traceback (most recent call last):\\nDoesNotFitError: {error}')", "too_big"),
        ("traceback.print_exception(error); raise KeyError('a bug')", "unproven"),
    ],
)
def test_an_exception_keeps_its_codes_if_a_launcher_only_prints_it(run_program, capfd, ending, cause):
    outcome = run_program(TAKEN + ending).sent(TrialEnded)[0].outcome
    assert (outcome.cause, outcome.memory_was_taken) == (cause, cause == "too_big")


CHILD = """
import subprocess, sys, isosweep
isosweep.report(1)
subprocess.run([sys.executable, "-c", "raise RuntimeError('no shard') from FileNotFoundError()"])
"""


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("sys.exit('RuntimeError: CUDA out of memory')", "too_big"),
        ("sys.exit('RuntimeError: a bug')", "error"),
        ("sys.exit(1)", "unproven"),
    ],
)
def test_the_exception_of_a_child_counts_only_if_it_is_the_last_one_printed(run_program, capfd, ending, cause):
    assert run_program(CHILD + ending).sent(TrialEnded)[0].outcome.cause == cause


def test_a_program_that_only_reports_loads_neither_torch_nor_isobatch(run_program):
    script = "import sys, isosweep; isosweep.report(len({'torch', 'isobatch'} & sys.modules.keys()))"
    assert run_program(script).sent(TrialEnded)[0].outcome.value == 0
