"""The demo's commands, on a tiny model: local agents with unequal memory, and one trial under each memory."""

import re

import pytest

MEMORIES = ["--memory-limit=1GiB", "--memory-limit=200KiB"]


@pytest.mark.slow
def test_the_small_agent_cuts_its_batches_and_the_best_trial_has_one_value_under_both_memories(shell):
    shell.env["WANDB_MODE"] = "disabled"
    file = shell.toy_sweep({"notional_batch": {"value": 120}})
    (shell.folder / "hold-at-1").touch()  # Each agent keeps its trial until the other agent has one too.
    launch = shell.start("launch", file, "--port=0", "--agents=2", *MEMORIES)
    launch.wait_for("trial 0: notional 120")
    launch.wait_for("trial 1: notional 120")
    (shell.folder / "hold-at-1").unlink()
    assert "-1 has a memory limit of 200.0 KiB" in launch.wait()
    trials = shell.json("trials")
    steps = {trial["agent"][-1]: trial["accumulation_steps"] for trial in trials}
    assert steps["0"] == 1 < steps["1"]

    best = shell.script("best.yaml", shell.run("best", "--yaml").stdout)
    printed = shell.run("compare", best, *MEMORIES, env={"WANDB_MODE": "offline"}).stdout
    assert not list(shell.home.rglob("offline-run-*"))
    rows = re.findall(r"(?m)^(\S+ .iB) +(\S+) +notional 120 = micro-batch \d+ x (\d+) step", printed)
    assert [(limit, int(count)) for limit, _, count in rows] == [("1.0 GiB", 1), ("200.0 KiB", steps["1"])]
    best_value = min(trial["value"] for trial in trials)
    assert [float(value) for _, value, _ in rows] == pytest.approx([best_value] * 2, rel=1e-5)
    assert float(re.search(r"The values differ by (\S+)%", printed)[1]) < 1e-3
