"""Agents and controllers that are killed, pre-empted or broken."""

import re
import signal

import pytest

from support.shell import eventually

pytestmark = pytest.mark.slow

TWINS = {"lr": {"value": 0.01}, "twice": {"values": [1, 2]}}


def hold(shell):
    (shell.folder / "hold").touch()
    return lambda: eventually((shell.folder / "held").exists)


def updates_made(shell, trial=0):
    return [int(update) for update in re.findall(r"making update (\d+)", shell.run("logs", trial).stdout)]


def test_a_killed_agent_leaves_nothing_and_its_trial_resumes_as_the_same_run(shell, wandb_server):
    shell.env |= wandb_server.env | {"SWEEP_LEASE_SECONDS": "5"}
    is_held = hold(shell)
    launch = shell.start("launch", shell.toy_sweep(TWINS | {"daemon": {"value": True}}), "--port=0")
    doomed = shell.start("agent", env={"TOY_WORKERS": "2"})
    is_held()
    eventually(lambda: list(shell.home.glob("checkpoints/*/*update2.ckpt")))
    eventually(lambda: any("val_loss" in row for run in list(wandb_server.runs) for row in wandb_server.history(run)))
    (run,) = wandb_server.runs
    assert "val_loss" not in wandb_server.summary(run)
    for process in doomed.trial_processes()[:1]:
        process.parent().suspend(), process.suspend()
    doomed.process.kill()
    eventually(lambda: {process.pid for process in shell.processes()} == {launch.process.pid, launch.process.real.pid})
    (shell.folder / "hold").unlink()
    assert "resumed from update 2" in shell.run("agent", "--exit-when-done", "--max-micro-batch=7").stdout
    launch.wait()
    disturbed, undisturbed = shell.json("trials")
    assert (disturbed["attempts"], undisturbed["attempts"], len(wandb_server.runs)) == (2, 1, 2)
    assert wandb_server.summary(run)["val_loss"] == disturbed["value"] == pytest.approx(undisturbed["value"], rel=1e-5)
    assert not list((shell.home / "work").iterdir())


def test_pre_emption_under_ddp_redoes_nothing_and_one_device_finishes_the_trial(shell):
    shell.env["SWEEP_LEASE_SECONDS"] = "600"
    launch = shell.start("launch", shell.toy_sweep(TWINS, {"validations": 1}), "--port=0")
    (shell.folder / "hold").touch()
    agent = shell.start("agent", "--devices-per-trial=2")
    eventually((shell.folder / "held").exists)
    for process in [agent.process.real, *agent.family()]:  # as a cluster does
        process.send_signal(signal.SIGTERM)
    (shell.folder / "hold").unlink()
    assert "trial 0 will run again: it was handed back" in agent.wait()
    assert [(trial["state"], trial["updates"]) for trial in shell.json("trials")] == [("queued", 4)]
    shell.run("agent", "--exit-when-done")
    launch.wait()
    disturbed, last = shell.json("trials")
    assert updates_made(shell) == [1, 2, 3, 4, 5, 6] and disturbed["value"] == pytest.approx(last["value"], rel=1e-5)


def test_with_the_controller_killed_a_trial_trains_on_and_ends_as_it_would_have(shell):
    rule = {"type": "hyperband", "min_iter": 2}
    file = shell.toy_sweep({"lr": {"values": [0.02, 0.001]}}, early_terminate=rule)
    serve, agent = shell.start("serve", "--port=0"), shell.start("agent")
    serve.wait_for("listening")
    undisturbed = shell.ended(file)
    assert [trial["state"] for trial in undisturbed] == ["complete", "pruned"]
    shell.run("launch", file, "--run-cap=1")
    (shell.folder / "trained").unlink()
    is_held = hold(shell)
    shell.run("extend", "--run-cap=2")
    is_held()
    serve.process.kill()
    serve.process.wait()
    (shell.folder / "hold").unlink()
    eventually((shell.folder / "trained").exists)
    assert "No controller is running" in shell.run("enqueue", "--set", "lr=0.02").stdout
    shell.start("serve", "--port=0")
    eventually(lambda: shell.json("status")["state"] == "finished")
    fields = ("state", "value", "updates", "attempts")
    assert [[t[name] for name in fields] for t in shell.json("trials")] == [
        [undisturbed[number][name] for name in fields] for number in (0, 1, 0)
    ]
    assert updates_made(shell, 1) == [1, 2, 3, 4, 5, 6] and agent.process.poll() is None


@pytest.mark.long
def test_a_broken_agent_is_benched_and_a_small_one_passes_on_what_it_cannot_fit(shell):
    shell.env["WANDB_MODE"] = "disabled"
    file = shell.toy_sweep({"lr": {"value": 0.01}, "width": {"values": [8, 9, 20_000]}})
    launch, broken = shell.start("launch", file, "--port=0"), shell.start("agent", env={"TOY_DATA": "absent"})
    shell.run("agent", "--count=1", "--name=first")
    broken.wait_for("This agent is benched")
    assert "absent" in next(agent for agent in shell.json("agents") if agent["state"] == "benched")["problems"][0]
    shell.run("pause")
    small = shell.start("agent", "--exit-when-done", "--name=small", "--memory-limit=200KiB")
    big = shell.start("agent", "--exit-when-done", "--name=big")
    eventually(lambda: len(shell.json("agents")) == 3)
    big.process.send_signal(signal.SIGSTOP)
    shell.run("resume")
    launch.wait_for("will run again: One example")
    big.process.send_signal(signal.SIGCONT)
    launch.wait(), small.wait(), big.wait()
    trials = shell.json("trials")
    assert [trial["state"] for trial in trials] == ["complete"] * 3 and trials[2]["agent"] == "big"
    assert "first" in {trial["agent"] for trial in trials[:2]}  # the broken agent may have asked sooner
