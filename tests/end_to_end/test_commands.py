import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from support.paths import HUBERT


def test_check_and_init(shell):
    shell.run("init")
    report = shell.json("check", "sweep.yaml", "--samples=3")
    assert (report["warnings"], len(report["samples"]), report["samples"][0]["data.root"]) == ([], 3, None)
    (shell.folder / "sweep.yaml").write_text("mine")
    assert "already exists" in shell.run("init", status=2).stderr
    assert (shell.folder / "sweep.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "missing.yaml"], "missing.yaml: No such file"),
        (["launch", HUBERT, "--set=lr=fast"], "--set lr=fast: parameters.lr"),
        (["launch", HUBERT, "--db=mysql://user:secret@localhost/x"], "--db takes a SQLite file"),
        (["agent", "--memory-limit=lots"], "such as 2GiB"),
        (["agent", "--url=localhost:1"], "https://HOST:PORT"),
        (["best"], "no sweeps yet"),
        (["train", HUBERT, "--set=data.root=${envvar:UNSET_NAME}"], "UNSET_NAME is not set"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(shell, arguments, message):
    done = shell.run(*arguments, status=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr and "secret" not in done.stderr


def test_probe_reports_its_measurements(shell):
    file = shell.toy_sweep({"notional_batch": {"value": 97}})
    found = shell.json("probe", file, "--memory-limit=120000")
    assert found["micro_batch"] <= found["max_micro_batch"] < 97 <= found["micro_batch"] * found["accumulation_steps"]
    memory, weights = found["memory"], 4 * (4 * 256 + 256 + 256 + 1)
    assert memory["limit"] == 120000
    assert memory["parameters"] == memory["gradients"] == memory["optimizer"] == weights  # SGD with momentum
    assert 0 < memory["activations"] <= 120000 - 3 * weights and found["passes"] <= 4
    assert "Adafactor" in shell.run("probe", file, "--memory-limit=1000", status=1).stderr


@pytest.mark.slow
def test_verify_names_the_layer(shell):
    assert shell.json("verify", shell.toy_sweep())["gradient_difference"] < 1e-5
    assert shell.json("verify", "toy.yaml", "--set=batch_norm=true")["mode"] == "layers"
    found = shell.json("verify", "toy.yaml", "--set=batch_norm=true", "--set=training.split=step", status=1)
    assert (found["split_invariant"], found["layer"]) == (False, "net.1")


@pytest.mark.parametrize(
    ("schedule", "rule", "devices", "factor"),
    [
        ("lambda", "linear", 1, 4),
        ("one_cycle", "sqrt", 2, 2),
        ("one_cycle", "toy:cube_root", 1, 4 ** (1 / 3)),
        ("lambda", "none", 2, 1),
    ],
)
@pytest.mark.slow
def test_the_rate_is_scaled_once_before_the_schedule_and_never_by_world_size(shell, schedule, rule, devices, factor):
    training = {"lr_scaling": {"rule": rule, "reference_batch": 6}, "devices": devices}
    done = shell.run("train", shell.toy_sweep({"schedule": {"value": schedule}}, training))
    assert float((shell.folder / "first-lr").read_text()) == pytest.approx(0.01 * factor / 4)
    assert f"world_size {devices}" in done.stdout
    assert (f"lr 0.01 at batch 6 becomes {0.01 * factor:.4g} at batch 24" in done.stderr) is (rule != "none")


@pytest.mark.long
def test_doctor_and_agent_catch_a_misspelt_variable(shell):
    healthy = shell.json("doctor")
    assert healthy["problems"] == [] and "free of" in healthy["devices"][1] and "no login" in healthy["wandb"][0]
    env = {"CUDA_AVAILABLE_DEVICES": "0"}
    agent = shell.start("agent", env=env)
    agent.wait_for("is ready")
    for output in (agent.output, shell.run("doctor", env=env, status=1).stdout):
        assert "Did you mean CUDA_VISIBLE_DEVICES" in output


@pytest.mark.slow
def test_a_terminal_gets_a_live_table_and_names_stay_text(shell):
    ours, theirs = pty.openpty()
    command = [*shell.command, "launch", shell.toy_sweep(name="[bold]a/../b"), "--agents=1", "--port=0"]
    with subprocess.Popen(command, cwd=shell.folder, env=shell.env | {"TERM": "xterm"}, stdout=theirs) as launch:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert launch.returncode == 0
    assert b"\x1b[" in screen and b"Waiting for an agent" in screen and b"Sweep [bold]a/../b finished" in screen


def test_an_objective_that_is_no_mean_is_the_same_at_any_split(shell):
    file = shell.toy_sweep({"root": {"value": True}})
    done = shell.run("train", file, "--set=lrr=1", "--max-micro-batch=5", "--json")
    split = json.loads(done.stdout)
    assert (split["split_invariant"], split["mode"]) == (True, "step") and "split by step" in done.stderr
    assert split["value"] == pytest.approx(shell.json("train", file)["value"], rel=1e-5)
    assert "Did you mean 'lr'?" in done.stderr


@pytest.mark.parametrize(
    ("recipe", "setting", "warning"),
    [
        ("tyo:build", "lr=1", "there is no module tyo"),
        ("toy:biuld", "lr=1", "toy.py has no function biuld"),
        ("toy:build", "run_cap=1", "this adds a parameter"),
        ("toy:build", "width=1", None),
    ],
)
def test_check_warns_of_a_name_that_is_probably_wrong(shell, recipe, setting, warning):
    found = shell.json("check", shell.toy_sweep(recipe=recipe), "--set", setting)["warnings"]
    assert [warning in line for line in found] == ([True] if warning else [])
