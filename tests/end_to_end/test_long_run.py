"""From a ladder with repeats to the weights of a longer run, with real agents."""

import json
import signal

import pytest

from support.shell import eventually

pytestmark = pytest.mark.slow


def test_a_ladders_advice_is_trained_stopped_and_finished_as_one_wandb_run(shell, wandb_server):
    ranges = {
        "notional_batch": {"distribution": "q_log_uniform_values", "min": 8, "max": 64, "q": 4},
        "lr": {"distribution": "log_uniform_values", "min": 1e-3, "max": 0.05},
    }
    training = {"budget": {"units": [128, 512]}, "validations": 2}
    file = shell.toy_sweep(ranges, training, method="qmc", run_cap=10, repeat={"top": 2, "seeds": 2})
    launched = shell.run("launch", file, "--agents=1", env={"WANDB_MODE": "disabled"})
    trials, best = shell.json("trials"), shell.json("best")
    assert [trial["budget"] for trial in trials] == [128] * 7 + [512] * 7 and "Over 2 new seeds" in launched.stdout
    assert all(trial["updates"] == -(-trial["budget"] // trial["params"]["notional_batch"]) for trial in trials)
    repeats = [trial["value"] for trial in trials if trial["repeat_of"] == best["number"]]
    assert len({best["value"], *repeats}) == 3 and best["mean"] == pytest.approx(sum(repeats) / 2)

    shell.script("long.yaml", shell.run("best", "--yaml", "--budget=2048").stdout)
    shell.env |= wandb_server.env
    (shell.folder / "hold").touch()
    arguments = ["train", "long.yaml", "--output=run"]
    first = shell.start(*arguments)
    eventually(lambda: (shell.folder / "held").exists() or first.process.poll() is not None)
    first.process.send_signal(signal.SIGTERM)
    first.wait_for("Saving a checkpoint")
    (shell.folder / "hold").unlink()
    assert "Run the same command" in first.wait(130)

    second = shell.run(*arguments, "--json")
    result = json.loads(second.stdout)
    assert "Going on from update 4" in second.stderr and (shell.folder / "run" / "final.ckpt").exists()
    assert result["updates"] == -(-2048 // result["params"]["notional_batch"])
    assert shell.json(*arguments) == result
    (run,) = wandb_server.runs
    assert wandb_server.summary(run)["val_loss"] == result["value"]
