"""Unedited plain loops, swept on agents with unequal memory, and beside the user's own runs."""

import shutil

import pytest

from support import tiny_pretrained
from support.shell import eventually

pytestmark = pytest.mark.slow


def test_unequal_agents_give_one_value_also_when_one_is_killed(shell):
    shell.env |= {"SWEEP_LEASE_SECONDS": "4", "WANDB_MODE": "disabled"}
    keys = {"metric": {"name": "loss", "summary": "last"}, "training": {"replace_trainer": True}}
    shell.serve()
    shell.run("launch", shell.program_sweep("loop", "with_loop.py", {"copy": [0, 1]}, **keys), "--detach")
    hold = shell.folder / "hold"
    hold.touch()
    small = shell.start("agent", "--name=small", "--memory-limit=2MiB")
    large = shell.start("agent", "--name=large", "--exit-when-done")
    eventually(lambda: len(list(shell.home.glob("checkpoints/*/attempt1-update6.*"))) == 2 or "failed" in small.output)
    assert sorted(trial["accumulation_steps"] > 1 for trial in shell.json("trials")) == [False, True], small.output
    small.kill_all()
    hold.unlink()
    large.wait()

    undisturbed, resumed = sorted(shell.json("trials"), key=lambda trial: trial["attempts"])
    assert (undisturbed["attempts"], resumed["attempts"]) == (1, 2)
    assert undisturbed["updates"] == resumed["updates"] == 15
    assert resumed["value"] == pytest.approx(undisturbed["value"], rel=1e-5) and resumed["split_invariant"]
    assert "resumed after iteration 2" in shell.run("logs", resumed["number"]).stdout


def test_accelerates_states_are_each_trials_own_and_the_users_stay_whole(shell):
    shell.env["WANDB_MODE"] = "disabled"
    script = shutil.copy(tiny_pretrained.SCRIPT.with_name("saving_states.py"), shell.folder)
    shell.start_command("python", script, "--lr=0.5").wait()
    users_files = {file: file.read_bytes() for file in shell.folder.glob("*/**/*.*") if file.is_file()}
    assert shell.folder / "saved/scheduler.bin" in users_files

    keys = {"metric": {"name": "loss"}, "training": {"replace_trainer": True}}
    file = shell.program_sweep("states", script, {"resumes": [0, 1], "lr": [0.1, 0.2]}, **keys)
    trials = shell.ended(file, "--agents=1", "--port=0")

    assert sorted(trial["value"] for trial in trials if not trial["params"]["resumes"]) == [0.1, 0.2]
    for trial in trials:
        assert ("another run has saved there" in (trial["error"] or "")) == bool(trial["params"]["resumes"])
    assert {file: file.read_bytes() for file in users_files} == users_files
    assert len(list(shell.folder.glob("out/trial-*/checkpoint-3/model.safetensors"))) == 2
