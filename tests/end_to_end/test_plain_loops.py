"""An unedited plain loop, swept on agents with unequal memory."""

import pytest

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
