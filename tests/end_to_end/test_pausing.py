"""Sweeps that pause their trials, run with real agents."""

import sqlite3
from contextlib import closing

import pytest

from isosweep.storage.database import Database
from isosweep.storage.reader import Reader
from support.paths import HUBERT
from support.shell import eventually

pytestmark = pytest.mark.slow

RATES = {"lr": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-2}}


def paused_trials(shell, name):
    """Return the numbers of the trials that have been paused at some time."""
    query = """
        SELECT trial.number FROM isosweep_attempts attempt
        JOIN isosweep_trials trial ON trial.id = attempt.trial_id
        JOIN isosweep_sweeps sweep ON sweep.id = trial.sweep_id
        WHERE attempt.ending = 'paused' AND sweep.name = ?
    """
    with closing(sqlite3.connect(shell.home / "sweeps.db")) as database:
        return {number for (number,) in database.execute(query, [name])}


def pins(trial, *names):
    return [f"--set={name}={trial['params'][name]!r}" for name in names]


@pytest.mark.long
def test_a_hubert_sweep_with_pauses_a_killed_agent_and_a_restarted_controller(shell):
    shell.env |= {"WANDB_MODE": "disabled", "SWEEP_LEASE_SECONDS": "8"}
    launch = shell.start("launch", HUBERT, "--port=0")
    launch.wait_for("Trials start")
    doomed = shell.start("agent", "--memory-limit=24MiB")
    survivor = shell.start("agent", "--exit-when-done")
    eventually(lambda: paused_trials(shell, "hubert"), 240)
    eventually(doomed.trial_processes)
    doomed.process.kill()
    launch.process.kill()
    launch.process.wait()
    assert "Continuing sweep hubert" in shell.run("launch", HUBERT, "--port=0", "--agents=1").stdout
    survivor.wait()

    trials, best = shell.json("trials"), shell.json("best")
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    undisturbed = shell.json("train", HUBERT, *pins(best, "notional_batch", "lr"))
    assert best["value"] == pytest.approx(undisturbed["value"], rel=1e-4)
    assert all(trial["value"] != pytest.approx(best["value"], rel=1e-4) for trial in trials if trial != best)


def test_a_paused_recipe_is_one_run_and_a_wider_sweep_takes_it_up_from_s3(shell, wandb_server, s3):
    shell.env |= wandb_server.env | s3.env | {"TOY_SECONDS_PER_UPDATE": "0.5"}
    s3.client.create_bucket(Bucket="bucket")
    training = {"budget": {"updates": 12}, "validations": 6, "checkpoint_url": "s3://bucket/sweeps"}
    file = shell.toy_sweep(RATES, training, method="freeze_thaw", run_cap=3)
    shell.serve()
    shell.start("agent")
    first = shell.ended(file)
    assert paused_trials(shell, "toy") and "pruned" in {trial["state"] for trial in first}
    shell.run("sync")  # No agent is left to tell W&B that a paused trial has ended.
    runs = {run["displayName"]: name for name, run in wandb_server.runs.items()}
    assert len(runs) == 3
    for trial in first:
        run = runs[f"toy-trial-{trial['number']}"]
        steps = [row["trainer/global_step"] for row in wandb_server.history(run) if "val_loss" in row]
        assert steps == list(range(2, trial["updates"] + 1, 2))
        summary = wandb_server.summary(run)
        assert (summary["state"], summary["val_loss"]) == (trial["state"], trial["value"])

    # This range holds one trial that was left paused, and there is data only for it to finish.
    left = next(trial for trial in first if trial["state"] == "pruned")
    rates = {"lr": {"values": [left["params"]["lr"]]}}
    file = shell.toy_sweep(rates, training, method="freeze_thaw", run_cap=1, limits={"full_trials": 1})
    taken_up = shell.ended(file, "--from=toy")[0]
    assert (taken_up["state"], taken_up["sampler"]) == ("complete", "inherited")
    assert f"resumed from update {left['updates']}" in shell.run("logs", 0).stdout
    undisturbed = shell.json("train", file, *pins(left, "lr"), env={"TOY_SECONDS_PER_UPDATE": "0"})
    assert taken_up["value"] == pytest.approx(undisturbed["value"], rel=1e-6)


SAVING = """
import os, pathlib, sys, time, isosweep
x, order = (argument.partition("=")[2] for argument in sorted(sys.argv[1:], reverse=True))
saved = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "epochs")
for epoch in range(int(saved.read_text()) if saved.exists() else 0, 6):
    time.sleep(0.6)  # A save goes with the nearer report, so a stall between the two must be shorter than this.
    if order == "save first":
        saved.write_text(str(epoch + 1))
    isosweep.report(loss=6 - epoch + (float(x) - 0.7) ** 2)
    if order == "log first":
        saved.write_text(str(epoch + 1))
"""


def curves(shell, name):
    with closing(Reader(Database(str(shell.home / "sweeps.db")))) as reader:
        return [(trial.params["x"], trial.curve) for trial in reader.trials(reader.sweep(name).id)]


def test_a_script_is_paused_without_losing_an_iteration_or_else_stopped(shell):
    shell.env["WANDB_MODE"] = "disabled"
    shell.serve()
    shell.start("agent", "--trials-per-device=3")
    sweeps, launches = {}, {}
    for order in ("save first", "log first", "never"):
        text = SAVING.replace("SWEEP_CHECKPOINT_DIR", "HOME") if order == "never" else SAVING
        name = order.replace(" ", "_")
        keys = {"name": name, "program": shell.script(f"{name}.py", text), "method": "freeze_thaw", "run_cap": 5}
        parameters = {"x": {"min": 0.0, "max": 1.0}, "order": {"value": order}}
        sweeps[name] = keys | {"metric": {"name": "loss"}, "parameters": parameters}
        launches[name] = shell.run("launch", shell.write(sweeps[name]))

    for name, launch in launches.items():
        trials = shell.json("trials", name)
        assert ("stopped for good" in launch.stderr) == (name == "never")
        assert {trial["state"] for trial in trials} == {"complete", "pruned"}
        assert paused_trials(shell, name)
        assert name != "never" or {trial["attempts"] for trial in trials} == {1}
        for trial, (x, curve) in zip(trials, curves(shell, name), strict=True):
            assert curve == pytest.approx([6 - epoch + (x - 0.7) ** 2 for epoch in range(len(curve))])
            assert (len(curve) == 6) == (trial["state"] == "complete")
        if name != "never":
            # This range holds one trial that was left paused, and there is data only for it to finish.
            x = next(trial["params"]["x"] for trial in trials if trial["state"] == "pruned")
            narrow = sweeps[name] | {"name": f"{name}_again", "run_cap": 1, "limits": {"full_trials": 1}}
            narrow["parameters"]["x"] = {"values": [x]}
            shell.run("launch", shell.write(narrow), f"--from={name}")
            whole_curve = pytest.approx([6 - epoch + (x - 0.7) ** 2 for epoch in range(6)])
            assert curves(shell, f"{name}_again")[0] == (x, whole_curve)


def test_a_script_with_our_trainer_is_paused_and_ends_as_it_would_have(shell):
    shell.env |= {"WANDB_MODE": "disabled", "TOY_SECONDS_PER_UPDATE": "0.3"}
    parameters = {"lr": {"values": [1e-4, 1e-3, 1e-2]}, "notional_batch": {"value": 24}}
    keys = {"name": "s", "program": "with_toy.py", "method": "freeze_thaw", "metric": {"name": "val_loss"}}
    file = shell.write(keys | {"run_cap": 3, "parameters": parameters})
    trials = shell.ended(file, "--agents=1", "--port=0")
    best = shell.json("best")
    assert paused_trials(shell, "s") and best["params"]["lr"] == 1e-2, trials
    undisturbed = shell.json("train", file, *pins(best, "lr"), env={"TOY_SECONDS_PER_UPDATE": "0"})
    assert best["value"] == pytest.approx(undisturbed["value"], rel=1e-6)
