"""Checks that the report's headline states the budget as the user has set it."""

import re

import pytest

from isosweep.analysis.params import BatchAndLrParams
from isosweep.analysis.summary import describe_budget
from isosweep.protocol.agent_api import Progress, Report
from isosweep.protocol.records import TrialRecord
from support.commands import Commands
from support.service import sweep

PROGRAM = {"recipe": None, "program": "train.py", "training": {}}
LR = {"lr": {"values": [0.1, 0.2]}}


def budget(constants=None, command=None):
    parameters = LR | {name: {"value": value} for name, value in (constants or {}).items()}
    spec = sweep(**PROGRAM, parameters=parameters, command=command and ["python", "train.py", *command, "${args}"])
    best = TrialRecord(number=0, state="complete", params=spec.sample(0), value=1, updates=64, micro_batch=8)
    return describe_budget(best, BatchAndLrParams.find(spec))


@pytest.mark.parametrize(
    "name", ["epochs", "n_epochs", "trainer.max_epochs", "num-epochs", "numEpochs", "num_train_epochs", "TRAIN.EPOCHS"]
)
def test_a_parameter_of_any_usual_spelling_is_the_budget(name):
    assert budget({name: 4}) == "4 epochs"


@pytest.mark.parametrize(
    ("constants", "words"),
    [
        ({"max_iters": 5000}, "5,000 iterations"),
        ({"epochs": 1}, "1 epoch"),
        ({"max_steps": -1, "num_train_epochs": 4}, "4 epochs"),
        ({"max_epochs": 4, "max_steps": 100}, "4 epochs or 100 steps"),
        ({"n_steps": 128, "total_timesteps": 1e6}, "1,000,000 steps"),
        ({"budget": 7}, "budget 7"),
        ({"warmup_epochs": 2, "scheduler.max_epochs": 9, "steps_per_epoch": 5, "eval_iters": 3, "epochs": None}, None),
    ],
)
def test_only_limits_on_the_training_count(constants, words):
    assert budget(constants) == words


@pytest.mark.parametrize(
    "command",
    [
        ["--epochs", 4],
        ["--epochs=4"],
        ["trainer.max_epochs=4"],
        ["++trainer.max_epochs=4", "trainer.max_steps=-1"],
        ["fit", "--trainer.max_epochs", "4", "--warmup-epochs", "1"],
        ["--data 2 --epochs 9 --epochs 4"],
    ],
)
def test_the_command_may_set_the_budget(command):
    assert budget(command=command) == "4 epochs"


def test_a_certain_limit_in_the_command_comes_before_a_doubtful_parameter():
    assert budget({"n_steps": 128}, ["--total_timesteps=1000000"]) == "1,000,000 steps"


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("keys", "headline"),
    [
        ({"training": {"budget": {"epochs": 4}}}, "Use lr 0.1, for a budget of 4 epochs"),
        (PROGRAM | {"parameters": LR | {"n_epochs": {"value": 4}}}, "Use lr 0.1, for 4 epochs"),
        (PROGRAM | {"parameters": LR | {"n_epochs": {"values": [4, 8]}}}, "Use lr 0.1 and n_epochs 4, for 4 epochs"),
        (PROGRAM | {"command": ["python", "train.py", "--epochs", 4, "${args}"]}, "Use lr 0.1, for 4 epochs"),
        (PROGRAM, "Use lr 0.1, for as long as the script trains"),
    ],
)
def test_the_headline_never_gives_the_best_trials_updates_as_the_budget(service, keys, headline):
    service.submit(**{"method": "grid", "run_cap": None, "parameters": LR} | keys)
    while held := service.lease():
        service.agent.progress(held.token, Progress(micro_batch=8, accumulation_steps=1))
        service.report(held.token, Report(step=0, value=held.number, updates=64))
        service.complete(held, held.number, updates=64)
    report = Commands(service.home.home).report()
    assert service.status().best.extent == "64 updates" and "64 updates" not in report
    assert re.search("<h1>(.*)</h1>", report)[1] == headline
