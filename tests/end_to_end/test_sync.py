"""W&B failing under a sweep, and `sweep sync` making up for it."""

import optuna
import pytest

from support.shell import eventually

BANDS = {"type": "hyperband", "min_iter": 2}


def assert_whole(shell, wandb, name, metric):
    """One run per trial, in one finished native sweep, with the study's value. A second sync asks for nothing."""
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{shell.home / 'sweeps.db'}")
    ((sweep_id, sweep),), runs = wandb.sweeps.items(), wandb.runs_of(name)
    assert (sweep["state"], len(wandb.runs)) == ("FINISHED", len(study.trials))
    for trial, run in zip(study.trials, runs, strict=True):
        assert (wandb.runs[run]["sweep"], wandb.summary(run)[metric]) == (sweep_id, trial.value)
        assert ("pruned" in wandb.runs[run].get("tags", [])) is (trial.state.name == "PRUNED")
        assert [row[metric] for row in wandb.history(run) if metric in row] == [*trial.intermediate_values.values()]
        assert trial.params.items() <= wandb.config(run).items()
    requests = wandb.requests
    assert "Nothing was missing" in shell.run("sync", env=wandb.env).stdout and wandb.requests == requests
    return runs


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["down", *(pytest.param(fault, marks=pytest.mark.long) for fault in ("hang", 429, 401))]
)
def test_an_outage_in_the_middle_of_a_sweep_fails_no_trial_and_sync_mends_it(shell, wandb_server, fault):
    shell.env |= wandb_server.env
    for rate in (3, 1):
        (shell.folder / f"hold-{rate}").touch()
    file = shell.program_sweep("s", "with_argparse.py", {"rate": [4, 3, 2, 1, 9]}, early_terminate=BANDS)
    launch = shell.start("launch", file, "--agents=1", "--port=0")
    for rate, then in ((3, fault), (1, None)):
        eventually((shell.folder / f"held-{rate}").exists)
        wandb_server.fault = then
        (shell.folder / f"hold-{rate}").unlink()
    assert "`sweep sync` delivers" in launch.wait()
    assert [trial["state"] for trial in shell.json("trials")] == ["complete"] * 4 + ["pruned"]
    assert len(wandb_server.runs) == 3
    assert "Delivered 3 run(s)" in shell.run("sync").stdout
    runs = assert_whole(shell, wandb_server, "s", "loss")
    assert f"{runs[2]}/model.txt" in wandb_server.uploads


@pytest.mark.parametrize("folders", ["gone", pytest.param("kept", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_wholly_offline_sweep_becomes_a_native_one(shell, wandb_server, folders):
    file = shell.toy_sweep(early_terminate={"type": "hyperband", "min_iter": 1})
    shell.run("launch", file, "--agents=1", "--port=0")
    assert "wandb login" in shell.run("sync", status=2).stderr
    if folders == "gone":  # as when the trials ran on other machines
        (shell.home / "wandb").rename(shell.home / "elsewhere")
    wandb_server.fault = 401
    assert "Nothing is lost" in shell.run("sync", env=wandb_server.env, status=1).stderr
    wandb_server.fault = None
    output = shell.run("sync", env=wandb_server.env | {"WANDB_MODE": "offline"}).stdout
    assert "Delivered 2 run(s)" in output and shell.json("status")["wandb_url"] in output
    runs = assert_whole(shell, wandb_server, "toy", "val_loss")
    assert wandb_server.config(runs[0])["accumulation_steps"] == 1

    rows = [wandb_server.history(run) for run in runs]
    (shell.home / "synced").rename(shell.home / "forgotten")
    assert "Nothing was missing" in shell.run("sync", env=wandb_server.env).stdout
    assert [wandb_server.history(run) for run in runs] == rows


@pytest.mark.slow
def test_a_slow_upload_to_a_server_that_answers_is_waited_for(shell, wandb_server):
    wandb_server.seconds_per_upload = 7
    shell.run("train", shell.program_sweep("s", "with_argparse.py", {"rate": [1]}), env=wandb_server.env)
    (run,) = wandb_server.runs
    assert f"{run}/model.txt" in wandb_server.uploads and wandb_server.runs[run]["exitcode"] == 0
