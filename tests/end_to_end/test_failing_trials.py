"""Trials that fail, hang or are cancelled, and the commands around them. They share one controller and agent."""

import re
import signal

import pytest
import torch

from support.folders import read_files
from support.shell import Shell, eventually

KEY = "0123456789abcdef" * 3
ONE = {"lr": {"value": 0.01}}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("failing")]


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("attached")) as shell:
        shell.env |= {"SWEEP_LEASE_SECONDS": "6", "WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}
        shell.serve, shell.agent = shell.start("serve", "--port=0"), shell.start("agent", "--name=only")
        shell.serve.wait_for("listening")
        shell.agent.wait_for("is ready")
        shell.idle = len(shell.processes())
        yield shell


@pytest.fixture
def shell(attached):
    yield attached
    for name in ("hold", "hold-at-2", "held"):
        (attached.folder / name).unlink(missing_ok=True)
    eventually(lambda: len(attached.processes()) <= attached.idle)


def held(shell, file):
    (shell.folder / "hold").touch()
    shell.run("launch", file, "--detach")
    eventually((shell.folder / "held").exists)


def test_failures_end_with_their_cause_and_log_and_leave_no_process(shell):
    faults = {"fault": {"values": ["none", "raise", "segfault", "nan", "hang", "leak", "build"]}}
    parameters = ONE | faults | {"workers": {"value": 1}, "daemon": {"value": True}}
    file = shell.toy_sweep(parameters, {"budget": {"updates": 12}}, name="faults", limits={"stall_time": "4s"})
    good, raised, crashed, diverged, hung, leaky, unbuilt = trials = shell.ended(file)
    assert [trial["state"] for trial in trials] == ["complete"] + ["failed"] * 6
    assert [trial["attempts"] for trial in trials] == [1, 1, 2, 1, 2, 1, 1]
    assert re.match(r"KeyError: 'a bug in the recipe' \(at .*toy.py:\d+\)(?s:.*)making update 4", raised["error"])
    assert "SIGSEGV" in crashed["error"] and "last words" in crashed["error"]
    assert "diverged" in diverged["error"] and "make no model" in unbuilt["error"]
    assert "It hung" in hung["error"] and "in misbehave" in hung["error"]
    assert leaky["error"].startswith("ValueError: ***") and "'WANDB_API_KEY': '***'" in shell.run("logs", 5).stdout
    assert shell.run("logs", 2).stdout.count("last words") == 2
    tokens = [path.read_text() for path in shell.home.glob("*.token")]
    files = read_files(path for path in shell.folder.rglob("*") if path.suffix != ".token")
    assert not [path for path in files for secret in (KEY, *tokens) if secret.encode() in files[path]]
    shell.run("retry", 1)
    assert "KeyError" in shell.run("logs", 7, "--follow").stdout
    assert shell.json("trials")[7]["retry_of"] == 1 and good["retry_of"] is None


@pytest.mark.parametrize("place", ["controller", "folder"])
def test_the_winners_weights_give_its_value(shell, place):
    training = {"checkpoint_url": "file://${envvar:HOME}/shelf"} if place == "folder" else {}
    shell.run("launch", shell.toy_sweep({"lr": {"values": [0.02, 0.01, 0.04, 0.03]}}, training, name=place))
    remote = {"SWEEP_URL": re.search(r"http://\S+\d", shell.serve.output)[0]}
    best = shell.json("best", "--checkpoint", f"{place}.ckpt", env=remote)
    weights = torch.load(shell.folder / f"{place}.ckpt", weights_only=True)["state_dict"]
    x = torch.randn(131, 4, generator=torch.Generator().manual_seed(0))
    hidden = (x @ weights["net.0.weight"].T + weights["net.0.bias"]).tanh()
    predicted = (hidden @ weights["net.2.weight"].T + weights["net.2.bias"])[:, 0]
    assert float((predicted - x.sum(1)).square().mean()) == pytest.approx(best["value"], rel=1e-5)
    assert "already exists" in shell.run("best", "--checkpoint", f"{place}.ckpt", status=2).stderr
    assert len(list((shell.folder / "user").rglob("*.ckpt"))) == 3 or place == "controller"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_trial_resumes_and_a_damaged_checkpoint_is_passed_over(shell, number):
    training = {"validations": 6, "checkpoint_every": "1h"}
    saved_before = set(shell.home.glob("checkpoints/*/*"))
    (shell.folder / "hold").touch()
    (shell.folder / "hold-at-2").touch()  # A checkpoint that is still waiting to be sent gives way to the next.
    shell.run("launch", shell.toy_sweep(ONE | {"twice": {"values": [1, 2]}}, training, name=number.name), "--detach")
    eventually(lambda: set(shell.home.glob("checkpoints/*/attempt1-update2.ckpt")) - saved_before)
    (shell.folder / "hold-at-2").unlink()
    eventually((shell.folder / "held").exists)
    (latest,) = eventually(lambda: list(shell.home.glob("checkpoints/*/attempt1-update3.ckpt")))
    latest.write_bytes(latest.read_bytes()[:-100] + bytes(100))
    shell.agent.trial_processes()[0].send_signal(number)
    (shell.folder / "hold").unlink()
    log = shell.run("logs", 0, "--follow").stdout
    assert "update 3 is damaged" in log and "attempt 2 resumed from update 2" in log
    assert re.findall(r"making update (\d)", log) == list("12343456")
    eventually(lambda: shell.json("status")["state"] == "finished")
    disturbed, undisturbed = shell.json("trials")
    assert disturbed["value"] == undisturbed["value"]


def test_a_cancel_ends_the_process_and_a_time_limit_ends_the_next(shell):
    held(shell, shell.toy_sweep(name="limited", limits={"trial_time": "12s"}))
    assert [(agent["name"], agent["trials"]) for agent in shell.json("agents")] == [("only", ["limited/0"])]
    (process,) = shell.agent.trial_processes()
    shell.run("cancel", "--trial=0")
    eventually(lambda: not process.is_running())
    eventually(lambda: shell.json("status")["state"] == "failed")
    cancelled, late = shell.json("trials")
    assert cancelled["state"] == "cancelled" and "limits.trial_time" in late["error"]


def test_an_agent_whose_code_differs_says_so_and_takes_nothing(shell):
    (elsewhere := shell.folder / "elsewhere").mkdir()
    (elsewhere / "toy.py").write_text((shell.folder / "toy.py").read_text().replace("0.25", "0.5"))
    shell.run("launch", shell.folder / shell.toy_sweep(name="edited"), "--detach", cwd=elsewhere)
    shell.agent.wait_for("toy.py differs from the launcher's copy")
    eventually(lambda: "--ignore-code-mismatch" in shell.run("agents").stdout)
    assert shell.json("trials") == [] and "run the sweep's `sweep launch`" in shell.run("status").stdout
    shell.run("agent", "edited", "--exit-when-done", "--ignore-code-mismatch")
    assert shell.json("status")["counts"]["complete"] == 2
