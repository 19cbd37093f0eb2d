"""What earlier releases stored opens, and resumes to the values that those releases computed.

Each folder in tests/released/ is named after the commit whose code wrote it. tests/released/write.py tells how.
"""

import json
import os
import re
import runpy
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager
from unittest import mock

import optuna
import pytest
import torch

import isobatch
import isosweep
from support.paths import REPOSITORY
from support.shell import Shell

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stored data")]

FIRST = REPOSITORY / "tests" / "released" / "60b1e7c"
SECOND = FIRST.with_name("df90138")
EACH_RELEASE = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
ALL_UPDATES = list(range(1, 13))

RUN_SLURM_JOB = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    agent = pickle.load(file).function
agent.file = sys.argv[2]
agent()
"""
"""Calls a stored job as submitit does, but with its settings in the folder to which they have been copied."""


def read_json(file):
    return json.loads(file.read_text())


@contextmanager
def shell_with(release, folder):
    """Yield a shell that has a copy of the release's project and state folder."""
    shutil.copytree(release / "project", folder, dirs_exist_ok=True)
    with Shell(folder) as shell:
        shutil.copytree(release / "state", shell.home)
        shell.env["WANDB_MODE"] = "offline"
        yield shell


def load(shell, name):
    with mock.patch.dict(os.environ, SWEEP_HOME=str(shell.home)):
        return isosweep.load(name)


def updates_in(output):
    return [int(update) for update in re.findall(r"made update (\d+)", output)]


def updates_made(shell, name, number):
    """Return the updates of all of a trial's attempts. A trial that had started again would show some twice."""
    return updates_in(shell.run("logs", number, "--sweep", name).stdout)


def undisturbed(name, params):
    """Return the value and the curve that the second release computed for a trial that nothing interrupted."""
    (result,) = [result for result in read_json(SECOND / "undisturbed.json")[name] if result["params"] == params]
    return pytest.approx(result["value"], rel=1e-5), pytest.approx(result["curve"], rel=1e-5)


def value_and_curve(sweep, number):
    return sweep.trials()[number].value, list(sweep.study().trials[number].intermediate_values.values())


@EACH_RELEASE
def test_a_state_folder_opens_whole_with_no_controller(release, tmp_path):
    with shell_with(release, tmp_path) as shell:
        for name, trials in read_json(release / "trials.json").items():
            read = [trial.model_dump(mode="json") for trial in load(shell, name).trials()]
            assert [{key: now[key] for key in then} for now, then in zip(read, trials, strict=True)] == trials


@pytest.mark.parametrize("name", ["recipe", "program"])
def test_a_complete_trials_log_and_weights_are_read_with_no_controller(name, tmp_path):
    with shell_with(FIRST, tmp_path) as shell:
        assert updates_made(shell, name, 0) == ALL_UPDATES
        shell.run("best", name, "--checkpoint=best")
    assert (tmp_path / "best").exists()


@EACH_RELEASE
def test_launching_the_same_file_continues_the_stored_sweep(release, tmp_path, monkeypatch):
    fingerprints = read_json(release / "fingerprints.json")
    with shell_with(release, tmp_path) as shell:
        shell.serve()
        monkeypatch.chdir(shell.folder)
        monkeypatch.setenv("SWEEP_HOME", str(shell.home))
        for name in fingerprints:
            function = (lambda config: 0) if name == "function" else None
            assert isosweep.launch(f"{name}.yaml", function=function).name == name
    with closing(sqlite3.connect(shell.home / "sweeps.db")) as database:
        assert dict(database.execute("SELECT name, fingerprint FROM isosweep_sweeps")) == fingerprints


@pytest.fixture(scope="module")
def first_resumed(tmp_path_factory):
    """A shell in which the first release's sweeps have run to their ends."""
    with shell_with(FIRST, tmp_path_factory.mktemp("first")) as shell:
        shell.serve()
        shell.run("agent", "--exit-when-done", "--max-idle=20s")
        yield shell


@pytest.mark.parametrize("name", ["recipe", "program"])
def test_a_trial_that_was_handed_back_resumes_to_its_twins_value(first_resumed, name):
    twins_value = read_json(FIRST / "trials.json")[name][0]["value"]
    resumed = load(first_resumed, name).trials()[1]
    assert (resumed.state, resumed.attempts, resumed.value) == ("complete", 2, pytest.approx(twins_value, rel=1e-5))
    assert updates_made(first_resumed, name, 1) == ALL_UPDATES
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{first_resumed.home / 'sweeps.db'}")
    assert [trial.value for trial in study.trials] == [twins_value, resumed.value]


def test_stored_histories_reach_wandb(first_resumed, wandb_server):
    first_resumed.run("sync", "recipe", env={"WANDB_MODE": "online"} | wandb_server.env)
    histories = [wandb_server.history(run) for run in wandb_server.runs_of("recipe")]
    assert [[row["trainer/global_step"] for row in rows if "loss" in row] for rows in histories] == [[4, 8, 12]] * 2


def test_a_module_that_was_pickled_with_keyed_dropouts_hook_loads_and_runs():
    module = torch.load(FIRST / "keyed_module.pt", weights_only=False)
    assert module.eval()(torch.ones(1, 2)).item() == 2.5


@pytest.fixture(scope="module")
def second_resumed(tmp_path_factory):
    """A shell in which the second release's queued Slurm job has run its sweeps, none of which was launched again."""
    with shell_with(SECOND, tmp_path_factory.mktemp("second")) as shell:
        (job_file,) = shell.home.glob("slurm/*/*_submitted.pkl")
        settings_file = job_file.with_name("posting.json")
        settings = read_json(settings_file)
        url = shell.serve(env={"SWEEP_AGENT_TOKEN": settings["token"]})
        settings_file.write_text(json.dumps(settings | {"url": url}))
        slurm = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "0"}  # No real job has this number.
        job = shell.start_command(sys.executable, "-c", RUN_SLURM_JOB, job_file, settings_file, env=slurm)
        shell.agent_output = job.wait()
        yield shell


def test_a_queued_slurm_job_starts_its_agent(second_resumed):
    assert load(second_resumed, "recipe").trials()[0].agent == "queued-0"


@pytest.mark.parametrize(("name", "state"), [("recipe", "paused"), ("script", "paused"), ("hubert", "queued")])
def test_an_unfinished_trial_resumes_to_the_releases_own_value_and_curve(second_resumed, name, state):
    (stored,) = [trial for trial in read_json(SECOND / "trials.json")[name] if trial["state"] == state]
    sweep, number = load(second_resumed, name), stored["number"]
    resumed = sweep.trials()[number]
    assert (resumed.state, resumed.attempts, resumed.updates) == ("complete", 2, 12), second_resumed.agent_output
    assert value_and_curve(sweep, number) == undisturbed(name, stored["params"])
    assert updates_made(second_resumed, name, number) == ALL_UPDATES


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only Python 3.11 can run a function that it pickled")
def test_a_shipped_function_runs_its_remaining_trial_to_the_releases_own_value(second_resumed):
    sweep = load(second_resumed, "function")
    assert [trial.agent for trial in sweep.trials()] == ["first", "queued-0"], second_resumed.agent_output
    assert value_and_curve(sweep, 1) == undisturbed("function", {"lr": 0.02})


def test_an_unfinished_output_folder_resumes_to_the_releases_own_value(tmp_path):
    with shell_with(SECOND, tmp_path) as shell:
        shutil.copytree(SECOND / "output", tmp_path / "output")
        done = shell.run("train", "recipe.yaml", "--set=lr=0.02", "--output=output", "--json")
    value, _ = undisturbed("recipe", {"lr": 0.02})
    assert json.loads(done.stdout)["value"] == value
    assert updates_in(done.stderr) == ALL_UPDATES[5:]
    assert (tmp_path / "output" / "final.ckpt").exists()


def test_updates_that_were_skipped_before_a_checkpoint_count_towards_divergence():
    train = runpy.run_path(SECOND / "project" / "diverging.py")["train"]
    with pytest.raises(isobatch.DivergedError, match=r"10 updates in a row, up to update 10\."):
        train(SECOND / "diverging.ckpt")
