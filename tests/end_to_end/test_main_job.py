"""The HuBERT sweep, as a user runs it."""

import json

import optuna
import pytest

from support import wheel
from support.paths import HUBERT, public_data

TWENTY_UPDATES = [
    "--set=notional_batch=48",
    "--set=lr=2e-3",
    "--set=training.budget.updates=20",
    "--set=training.validations=1",
]
ALL_DROPOUT = ["--set=model.attention_dropout=0.1", "--set=model.layer_drop=0.2"]

MEAN_OF_MEANS = """
from isobatch.recipes.hubert import build as hubert

def build(config):
    module, data = hubert(config)
    module.count_targets = lambda batch: len(batch.frames)
    return module, data
"""


@pytest.mark.long
def test_a_sweep_on_real_speech_across_unequal_agents(shell, wandb_server):
    shell.env |= wandb_server.env
    limits = {"small": "18MiB", "large": "2GiB"}  # Neither of the first two trials fits whole on the small one.
    agents = [
        shell.start("agent", "--name", name, "--memory-limit", limits[name], "--exit-when-done") for name in limits
    ]
    for agent in agents:
        agent.wait_for("Waiting")
    output = shell.run("launch", HUBERT, "--port=0", f"--set=data.root={public_data('librispeech')}").stdout
    assert all("notional " in agent.wait() for agent in agents)

    trials, best, status = shell.json("trials"), shell.json("best"), shell.json("status")
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    assert (status["state"], status["best"]) == ("finished", best) and 6 <= len(trials) <= 10
    assert any(trial["sampler"] == "freeze_thaw" for trial in trials)
    assert best["value"] <= 0.9 * best["metrics"]["val_baseline_loss"]
    assert f"Best trial {best['number']}" in output
    steps = {name: {trial["accumulation_steps"] for trial in trials if trial["agent"] == name} for name in limits}
    assert steps["large"] == {1} and max(steps["small"]) > 1

    study = optuna.load_study(study_name="hubert", storage=f"sqlite:///{shell.home / 'sweeps.db'}")
    assert [(t.state.name.lower(), t.params, t.value) for t in study.trials] == [
        (trial["state"], trial["params"], trial["value"]) for trial in trials
    ]
    runs = {run["displayName"]: name for name, run in wandb_server.runs.items()}
    assert {wandb_server.summary(runs[f"hubert-trial-{t['number']}"])["val_loss"] - t["value"] for t in trials} == {0}


@pytest.mark.slow
def test_the_result_does_not_depend_on_memory_but_a_mean_of_means_does(shell):
    def trained(file, limit, *settings):
        return shell.json("train", file, *TWENTY_UPDATES, *ALL_DROPOUT, *settings, "--memory-limit", limit)

    whole, split = trained(HUBERT, "2GiB"), trained(HUBERT, "16MiB")
    assert (whole["accumulation_steps"], whole["updates"], whole["split_invariant"]) == (1, 20, True)
    assert split["accumulation_steps"] >= 4
    assert split["value"] == pytest.approx(whole["value"], rel=1e-4)

    (shell.folder / "control.py").write_text(MEAN_OF_MEANS)
    (shell.folder / "control.yaml").write_text(HUBERT.read_text().replace("recipe: hubert", "recipe: control:build"))
    control = trained("control.yaml", "16MiB", "--set=training.split=step")
    assert control["value"] != pytest.approx(whole["value"], rel=1e-4)
    assert (split["mode"], split["split_invariant"], control["split_invariant"]) == ("step", True, None)


@pytest.mark.slow
def test_two_ranks_give_one_ranks_result(shell):
    short = [*TWENTY_UPDATES, *ALL_DROPOUT, "--set=training.budget.updates=4", "--max-micro-batch=12"]
    one, two = (shell.json("train", HUBERT, *short, f"--set=training.devices={count}") for count in (1, 2))
    assert (one["accumulation_steps"], two["accumulation_steps"]) == (4, 2)
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
@pytest.mark.slow
@pytest.mark.xdist_group("wheel")
def test_installed_elsewhere_beside_a_users_trainer_py(shell, source, wheel_bin):
    shell.start_cold()
    shell.use_environment(wheel_bin if source == "wheel" else wheel.install(shell.folder, source))
    for name in ("trainer.py", "orchestrator.py"):
        (shell.folder / name).write_text("raise SystemExit('the wrong module was imported')")
    shell.run("init")
    output = shell.run(
        "launch", "sweep.yaml", "--agents=2", "--port=0", "--run-cap=2", "--set=training.budget.units=100"
    ).stdout
    assert "Best trial" in output and "synthetic" in output and "data.root" in output and "W&B is offline" in output
    assert len(list(shell.home.glob("wandb/offline-run-*"))) == 2
    assert json.loads(shell.run("status", "--json").stdout)["counts"]["failed"] == 0
