"""Several ranks in a trial, several trials on a device, and agents that leave."""

import pytest

from support.shell import eventually


@pytest.mark.slow
def test_a_pruned_trial_of_two_ranks_leaves_no_process(shell):
    parameters = {"workers": {"value": 1}, "daemon": {"value": True}}
    rule = {"type": "hyperband", "min_iter": 2}
    shell.env["WANDB_MODE"] = "disabled"
    shell.start("serve", "--port=0").wait_for("listening")
    agent = shell.start("agent")
    agent.wait_for("is ready")
    before = {process.pid for process in shell.processes()}
    shell.run("launch", shell.toy_sweep(parameters, {"devices": 2}, early_terminate=rule))
    found = [(trial["state"], trial["updates"], trial["metrics"]["world_size"]) for trial in shell.json("trials")]
    assert found == [("complete", 6, 2), ("pruned", 4, 2)]
    eventually(lambda: {process.pid for process in shell.processes()} == before, 20)
    assert agent.process.poll() is None


@pytest.mark.slow
def test_packed_trials_run_together_each_within_its_share_of_memory_and_cores(shell):
    parameters = {"notional_batch": {"value": 128}, "width": {"value": 4096}, "workers": {"value": 8}}
    file, shell.env["WANDB_MODE"] = shell.toy_sweep(parameters), "disabled"
    (shell.folder / "hold").touch()
    launch = shell.start("launch", file, "--port=0")
    agent = shell.start("agent", "--trials-per-device=2", "--memory-limit=4MiB", "--cpus=4", "--exit-when-done")
    eventually(lambda: len(list(shell.home.glob("checkpoints/*/*update2.ckpt"))) == 2)
    eventually(lambda: [len(trial.children()) for trial in agent.trial_processes()] == [2, 2])
    (record,) = shell.json("agents")
    assert (sorted(record["trials"]), record["memory"]) == (["toy/0", "toy/1"], 2 * 2**20)
    assert 0 < record["usage"][0]["used"] < record["usage"][0]["total"] and "%" in shell.run("agents").stdout
    (shell.folder / "hold").unlink()
    launch.wait()
    packed, whole = shell.json("trials")[0], shell.json("train", file, "--memory-limit=4MiB")
    assert packed["accumulation_steps"] > whole["accumulation_steps"]
    assert packed["value"] == pytest.approx(whole["value"], rel=1e-4)


@pytest.mark.slow
def test_an_agent_with_no_controller_leaves_when_it_has_idled_long_enough(shell):
    assert "Leaving, after 1 s with no trial" in shell.run("agent", "--max-idle=1s").stdout
