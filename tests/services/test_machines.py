"""Machines with a network and a disk of their own."""

import re
import shlex
from pathlib import Path

import pytest

from support.disks import filled
from support.network import with_empty
from support.paths import HUBERT
from support.shell import eventually

pytestmark = pytest.mark.service


@pytest.mark.long
def test_a_hubert_trial_killed_halfway_ends_the_same_on_another_machine(shell, network):
    pins = ["notional_batch=24", "lr=2e-3", "training.budget.updates=40", "training.validations=8"]
    arguments = [HUBERT, *(f"--set={pin}" for pin in pins)]
    machines = [network.machine()[1] + with_empty(shell.folder) for _ in range(2)]
    shell.env |= {"SWEEP_LEASE_SECONDS": "5", "ISOBATCH_CACHE": str(shell.folder / "cache")}
    launch = shell.start("launch", *arguments, "--run-cap=1", "--host=0.0.0.0", prefix=network.hub)
    launch.wait_for("Trials start")
    variable, _, *words = shlex.split(re.search(r"SWEEP_TOKEN=.*", launch.output)[0])
    env = dict([variable.split("=")])
    first = shell.start(*words, "--memory-limit=1GiB", env=env, prefix=machines[0])
    eventually(lambda: list(shell.home.glob("checkpoints/*/*update20.ckpt")), 240)
    first.process.kill()
    before = shell.json("trials")[0]
    shell.start(*words, "--memory-limit=16MiB", "--exit-when-done", env=env, prefix=machines[1]).wait()
    launch.wait()
    (trial,), undisturbed = shell.json("trials"), shell.json("train", *arguments)
    resumed_from = int(re.search(r"attempt 2 resumed from update (\d+)", shell.run("logs", 0).stdout)[1])
    assert 20 <= resumed_from < 40 and before["updates"] - resumed_from <= 5
    assert before["accumulation_steps"] < trial["accumulation_steps"]
    assert trial["value"] == pytest.approx(undisturbed["value"], rel=1e-4)


def test_a_cut_off_agent_changes_nothing_and_stops_its_process_when_it_is_back(shell, network):
    shell.env |= {"SWEEP_LEASE_SECONDS": "3", "WANDB_MODE": "disabled"}
    serve = shell.start("serve", f"--host={network.HUB_ADDRESS}", prefix=network.hub)
    serve.wait_for("listening")
    shell.start("launch", shell.toy_sweep(), "--run-cap=1", "--detach", prefix=network.hub).wait()
    number, prefix = network.machine()
    (shell.folder / "hold").touch()
    cut_off = shell.start("agent", "--name=cut-off", prefix=prefix)
    eventually((shell.folder / "held").exists)
    network.cut(number)
    (process,) = cut_off.trial_processes()
    shell.start("agent", "--name=heir", prefix=network.hub).wait_for("trial 0 of toy")
    assert process.is_running()
    network.connect(number)
    cut_off.wait_for("trial 0 was stopped")
    assert not process.is_running()
    (shell.folder / "hold").unlink()
    eventually(lambda: shell.json("status")["state"] == "finished")
    assert [(trial["agent"], trial["attempts"]) for trial in shell.json("trials")] == [("heir", 2)]


def test_full_disks_give_clear_errors_and_cost_no_result(shell, network):
    """Each has a small disk of its own, which the test reaches through /proc."""
    shell.env["WANDB_MODE"] = "disabled"
    for name in ("controller", "agent"):
        (shell.folder / name).mkdir()
    serve = shell.start(
        "serve", "--port=0", env={"SWEEP_HOME": "."}, prefix=with_empty(shell.folder / "controller", "80m")
    )
    serve.wait_for("listening")
    disk = Path(f"/proc/{serve.process.pid}/cwd")
    url, token = re.search(r"http://\S+\d", serve.output)[0], (disk / "operator.token").read_text()
    shell.env |= {"SWEEP_URL": url, "SWEEP_TOKEN": token}
    back = ["sh", "-c", 'cd .. && exec "$@"', "sh"]
    own = {"SWEEP_HOME": str(shell.folder / "agent")}
    agent = shell.start("agent", env=own, prefix=with_empty(shell.folder / "agent", "4m") + back)
    (shell.folder / "hold").touch()
    launch = shell.start("launch", shell.toy_sweep({"lr": {"value": 0.01}, "twice": {"values": [1, 2]}}))
    eventually((shell.folder / "held").exists)
    agents_disk = Path(f"/proc/{agent.process.pid}/cwd/agent")
    (shell.folder / "hold-at-5").touch()
    with filled(disk), filled(agents_disk):
        (shell.folder / "hold").unlink()
        agent.wait_for("no checkpoint was saved. No space left on device")
        agent.wait_for("database or disk is full. Free some space")
        assert "Free some space" in shell.run("pause", status=1).stderr
    (shell.folder / "hold-at-5").unlink()
    launch.wait()
    disturbed, undisturbed = shell.json("trials")
    assert (disturbed["state"], disturbed["attempts"], disturbed["value"]) == ("complete", 1, undisturbed["value"])


def on_host(name):
    """Words that run a command under another host name."""
    return ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]


@pytest.mark.parametrize("listens", ["everywhere", "on loopback"])
def test_a_second_login_node_finds_the_controller_or_is_told_why_not(shell, network, listens):
    shell.env["WANDB_MODE"] = "disabled"
    first, second = network.hub + on_host("login1"), network.machine()[1] + on_host("login2")
    flags = ["--host=0.0.0.0"] if listens == "everywhere" else []
    launch = shell.start("launch", shell.toy_sweep(), "--run-cap=1", *flags, prefix=first)
    launch.wait_for("Trials start")
    if listens == "everywhere":
        assert "No controller" not in shell.start("pause", prefix=second).wait()
        launch.wait_for("Paused toy")
        shell.start("resume", prefix=second).wait()
        shell.start("agent", "--exit-when-done", prefix=second).wait()
        launch.wait()
        return
    for command in (["pause"], ["agents"], ["launch", "toy.yaml"]):
        refusal = shell.start(*command, prefix=second).wait(1)
        assert "is running on login1" in refusal and "--host 0.0.0.0" in refusal
    assert "A controller on login1" in shell.start("serve", prefix=second).wait(1)
    shell.start("agent", prefix=second).wait_for("is running on login1")
    launch.process.terminate()
    launch.wait(130)
    assert "No controller is running" in shell.start("enqueue", "--set=lr=0.01", prefix=second).wait()
