"""A state folder that is copied, moved or read-only."""

import json
import os
import shutil

import pytest


@pytest.fixture
def launched(shell):
    """A sweep with no agent, under a running controller."""
    shell.env["WANDB_MODE"] = "offline"
    shell.serve()
    shell.run("launch", shell.toy_sweep(), "--detach")
    return shell


def stop_controller(shell):
    shell.controller.process.terminate()
    shell.controller.wait()


def copied(shell):
    shutil.copytree(shell.home, shell.folder / "copy", ignore=shutil.ignore_patterns("*-journal"))
    return {"SWEEP_HOME": str(shell.folder / "copy")}


def test_a_copy_changes_itself_and_never_the_original(launched):
    shell, copy = launched, copied(launched)
    shell.run("pause", env=copy)
    stop_controller(shell)
    shell.run("cancel", env=copy)
    assert (shell.json("status")["state"], shell.json("status", env=copy)["state"]) == ("running", "cancelled")


@pytest.mark.parametrize("written_by", ["this version", "the first release"])
def test_a_moved_folder_has_its_sweeps(launched, written_by):
    stop_controller(shell := launched)
    if written_by == "the first release":
        address = json.loads((file := shell.home / "controller.json").read_text())
        file.write_text(json.dumps({key: address[key] for key in ("url", "database", "instance")}))
    shell.home.rename(shell.folder / "moved")
    assert shell.json("status", env={"SWEEP_HOME": str(shell.folder / "moved")})["name"] == "toy"


def test_a_copy_does_not_guess_that_a_database_outside_it_is_its_own(shell):
    shell.env["WANDB_MODE"] = "offline"
    shell.serve(env={"SWEEP_DB": str(shell.folder / "outside.db")})
    shell.run("launch", shell.toy_sweep(), "--detach")
    assert "with --db or SWEEP_DB" in shell.run("cancel", env=copied(shell), status=2).stderr
    assert shell.json("status")["state"] == "running"


def test_a_read_only_folder_can_be_read_and_is_named_by_the_commands_that_write(launched):
    stop_controller(shell := launched)
    for path in (*shell.home.iterdir(), shell.home):
        path.chmod(0o500)
    if os.geteuid() == 0:  # who may otherwise write anywhere
        shell.command = ["setpriv", "--bounding-set=-dac_override", *shell.command]
    assert shell.json("status")["name"] == "toy"
    assert "No controller or agent is alive" in shell.run("health", status=1).stderr
    for command in ("agent", "serve", "pause", "launch toy.yaml", "launch toy.yaml --detach"):
        assert "Set SWEEP_HOME to a folder" in shell.run(*command.split(), status=2, timeout=60).stderr


def test_status_says_when_a_running_sweep_has_no_controller(launched):
    assert "No controller is running" not in launched.run("status").stdout
    stop_controller(launched)
    assert "No controller is running" in launched.run("status").stdout
