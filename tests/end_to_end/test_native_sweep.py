"""Logging in to W&B, and creating the native sweep while W&B is slow, down or unwilling."""

import subprocess
import sys
import threading

import pytest

from support.shell import eventually


def launch_held(shell, wandb_server):
    """The first trial waits after its third update for as long as there is a file `hold`."""
    shell.env |= wandb_server.env
    (shell.folder / "hold").touch()
    launch = shell.start("launch", shell.toy_sweep(), "--agents=1", "--port=0")
    eventually((shell.folder / "held").exists)
    return launch


def assert_one_sweep_with_both_runs(shell, wandb_server, launch):
    eventually(lambda: shell.json("status")["wandb_url"])
    (shell.folder / "hold").unlink()
    assert shell.json("status")["wandb_url"] in launch.wait()
    (sweep_id,) = wandb_server.sweeps
    assert len(wandb_server.members(sweep_id)) == 2 and set(wandb_server.runs) <= wandb_server.members(sweep_id)


@pytest.mark.long
def test_a_login_for_the_hosted_service_is_recognised(shell):
    assert "no login" in shell.json("doctor")["wandb"][0]
    log_in = "import wandb; wandb.login(key='k' * 40, verify=False)"  # with these, it only writes the netrc file
    subprocess.run([sys.executable, "-c", log_in], env=shell.env | {"WANDB_SILENT": "true"}, check=True)
    assert shell.json("doctor")["wandb"] == ["W&B has a login, so runs go online"]


@pytest.mark.slow
def test_a_login_in_the_settings_files_makes_a_native_sweep_of_separate_runs(shell, wandb_server):
    log_in = [sys.executable, "-m", "wandb", "login", f"--host={wandb_server.url}", "k" * 40]
    subprocess.run(log_in, env=shell.env, cwd=shell.folder, check=True, capture_output=True)
    shell.env["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = wandb_server.url
    for file in (shell.toy_sweep(), shell.program_sweep("script", "with_config.py", {"rate": [1, 2]})):
        shell.run("launch", file, "--agents=1", "--port=0")
    assert [len(wandb_server.members(sweep_id)) for sweep_id in wandb_server.sweeps] == [2, 2]
    assert not any(run["group"] for run in wandb_server.runs.values())


@pytest.mark.slow
def test_a_refusal_gives_its_reason_and_the_sweep_is_made_once_that_is_mended(shell, wandb_server):
    wandb_server.fault, wandb_server.reason = 403, "your team has used up its seats"
    launch = launch_held(shell, wandb_server)
    eventually(lambda: launch.output.count(wandb_server.reason) > 1)
    assert launch.output.count(wandb_server.reason) == 2  # of the sweep, and of the first run
    wandb_server.fault = None
    assert_one_sweep_with_both_runs(shell, wandb_server, launch)


@pytest.mark.long
def test_a_slow_reply_makes_one_sweep_which_adopts_the_run_that_began_meanwhile(shell, wandb_server):
    may_reply = threading.Event()
    wandb_server.after_creating = lambda: may_reply.wait(100) and None
    launch = launch_held(shell, wandb_server)
    may_reply.set()
    assert_one_sweep_with_both_runs(shell, wandb_server, launch)


@pytest.mark.slow
def test_a_lost_reply_makes_one_sweep(shell, wandb_server):
    wandb_server.after_creating = lambda: 502
    assert_one_sweep_with_both_runs(shell, wandb_server, launch_held(shell, wandb_server))
