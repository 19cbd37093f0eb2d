"""What `sweep sync` says about runs that W&B has already."""

import pytest

pytestmark = pytest.mark.slow


def test_it_says_that_it_adds_the_state_to_a_programs_own_run(shell, wandb_server):
    shell.env |= wandb_server.env
    shell.run("launch", shell.program_sweep("s", "with_config.py", {"rate": [1]}), "--agents=1", "--port=0")
    (run,) = wandb_server.runs_of("s")
    assert "sweep/state" not in wandb_server.summary(run)
    assert "now also has `sweep/state`" in shell.run("sync").stdout
    assert wandb_server.summary(run)["sweep/state"] == "complete"
    assert "Nothing was missing." in shell.run("sync").stdout
