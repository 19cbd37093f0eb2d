"""Scripts that are drawn from ordinary habits are interrupted, and resumed by an agent in another folder."""

import os
import re
from pathlib import Path

import pytest
import torch

from isosweep.client.operator_client import OperatorClient
from isosweep.operations.results import describe_download, download_checkpoint
from isosweep.protocol.operator_api import Submission
from isosweep.settings import Settings
from isosweep.sweepfile.schema import Sweep
from support import habits
from support.folders import write
from support.results import USERS_FILES, files_outside_trials, load_weights
from support.shell import Shell, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("habits")]

DRAWS = range(*map(int, os.environ.get("HABIT_DRAWS", "0 14").split()))
"""To try more, set that variable to the first draw and the one after the last."""


def sweep_of(draw):
    return Sweep(
        name=f"draw{draw}",
        program="habits.py",
        method="grid",
        metric={"name": "val_loss"},
        parameters={"draw": {"value": draw}, "interrupted": {"values": [True, False]}},
        training={"replace_trainer": True, "checkpoint_every": "0.001s"},
    )


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("habits")) as shell:
        (shell.folder / "marks").mkdir()
        shell.env |= {"WANDB_MODE": "disabled", "MARKS": str(shell.folder / "marks")}
        remote = {"SWEEP_URL": shell.serve(), "SWEEP_TOKEN": (shell.home / "agent.token").read_text()}
        project = USERS_FILES | {"habits.py": Path(habits.__file__).read_text()}
        shell.projects = [write(shell.folder / name, project) for name in ("first", "second")]
        shell.files_before = files_outside_trials(shell.projects[0])
        for folder in shell.projects:
            own = {"SWEEP_HOME": f"{folder}-state", "WANDB_DIR": f"{folder}-state"}
            shell.start("agent", f"--name={folder.name}", cwd=folder, env=remote | own)
        shell.operator = OperatorClient(Settings(home=shell.home))
        yield shell


def test_the_draws_have_every_habit():
    every_habit = {f"{group}: {choice}" for group, choices in habits.ONE_OF.items() for choice in choices}
    assert set().union(*(habits.habits_of(draw)[0] for draw in range(14))) == every_habit.union(habits.ANY_OF)


@pytest.mark.parametrize("draw", DRAWS)
def test_value_and_weights_are_the_undisturbed_runs_and_no_other_file_changes(shell, draw, tmp_path):
    drawn, update = habits.habits_of(draw)
    operator = shell.operator
    name = operator.submit(Submission(sweep=sweep_of(draw))).name
    eventually(lambda: operator.status(name).state != "running")
    history = operator.sweep_history(name)
    resumed, undisturbed = history.trials
    print(sorted(drawn), update, resumed.error, undisturbed.error)
    print(log := "".join(operator.log(name, 0, attempt + 1, 0).text for attempt in range(resumed.attempts)))
    assert {attempt.agent for attempt in history.attempts if attempt.trial == 0} == {"first", "second"}
    assert f"resumed at update {update}\n" in log and resumed.exact_resume
    assert (resumed.value, resumed.curve) == (undisturbed.value, undisturbed.curve)
    assert resumed.value == min(resumed.curve) > 0.01 and len(resumed.curve) > 3

    updates_named = set()
    for trial in (resumed, undisturbed):
        file = tmp_path / f"{trial.number}.zip"
        record = download_checkpoint(operator, name, trial.number, file)
        checkpoint, net = load_weights(file), habits.make_net().eval()
        net.load_state_dict({key.removeprefix("net."): value for key, value in checkpoint["state_dict"].items()})
        x, y = habits.VALIDATION
        assert torch.nn.functional.mse_loss(net(x), y).item() == pytest.approx(trial.value, rel=1e-5)
        message = describe_download(operator, history.status, trial.number, record, file)
        updates_named.add(int(re.search(r"weights of update (\d+), which gave the trial's value", message)[1]))
    updates_per_validation = 2 if "mid-epoch validation" in drawn else habits.ROWS // habits.BATCH
    assert updates_named == {updates_per_validation * (resumed.curve.index(resumed.value) + 1)}
    for folder in shell.projects:
        assert files_outside_trials(folder) == shell.files_before
