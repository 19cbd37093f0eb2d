"""Checks which metrics the page shows first, and that its size is bounded however many there are."""

import json
import re

import pytest

from isosweep.analysis.counterpart import find_counterpart
from isosweep.analysis.page import content, curve_cache
from isosweep.protocol.agent_api import Progress, Report
from isosweep.protocol.curves import AttemptCurve
from isosweep.storage.database import Database
from support import large_sweep
from support.commands import Commands


def page_data(home):
    report = Commands(home).report()
    data = json.loads(re.search(r'<script type="application/json" id="content">(.*?)</script>', report)[1])
    return data, {metric["name"]: metric for metric in data["metrics"]}


@pytest.mark.parametrize(
    ("metric", "names", "counterpart"),
    [
        ("val_loss", ["lr", "train_acc", "train_loss", "test_loss"], "train_loss"),
        ("val/acc", ["train/loss", "train/acc", "val/loss"], "train/acc"),
        ("val/acc_best", ["train/loss", "train/acc", "val/acc"], "train/acc"),
        ("eval_loss", ["grad_norm", "loss", "eval_runtime"], "loss"),
        ("val_loss", ["train_loss_step", "train_loss_epoch"], "train_loss_epoch"),
        ("val_accuracy", ["trainer/loss", "val_loss", "trainer/aux_loss"], "trainer/loss"),
        ("Loss/valid", ["Loss/train", "Accuracy/train"], "Loss/train"),
        ("valLoss", ["trainLoss"], "trainLoss"),
        ("train_loss", ["val_loss", "train_acc"], "val_loss"),
        ("score", ["lr", "epoch"], None),
    ],
)
def test_the_training_counterpart_is_found(metric, names, counterpart):
    assert find_counterpart(metric, names) == counterpart


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_metric_comes_from_its_curve_or_from_the_record_alone(service):
    service.submit(recipe=None, program="t.py", training={}, metric={"name": "eval_loss"})
    held = service.lease()
    curves = {"loss": ([10, 20], [3, 2.5]), "train_loss": ([20], [2.7])}  # Hugging Face logs the second only once.
    sent = {name: AttemptCurve(axis="updates", x=x, y=y) for name, (x, y) in curves.items()}
    service.agent.progress(held.token, Progress(curves=sent))
    service.report(held.token, Report(step=0, value=2.8, updates=20, metrics={"only_last": 7, "loss": 2.5}))
    service.complete(held, 2.8)
    data, metrics = page_data(service.home.home)
    assert data["panels"] == ["eval_loss", "loss"]
    assert (metrics["loss"]["curves"], metrics["loss"]["last"]) == ([[0, [10, 20], [3, 2.5]]], [2.5])
    assert (metrics["only_last"]["curves"], metrics["only_last"]["last"]) == ([], [7])
    assert metrics["train_loss"]["last"] == [None]  # The record lacks it, as it does a last value that is not finite.
    assert metrics["eval_loss"]["curves"] == [[0, [1], [2.8]]] and not metrics["loss"]["lacksTrials"]


def test_with_too_many_points_the_best_trials_keep_theirs_and_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_POINTS_IN_FILE", 1000)
    monkeypatch.setattr(content, "_VALUES_IN_FILE", 400)
    monkeypatch.setattr(curve_cache, "MAX_POINTS_READ", 20_000)
    names = ["train/loss", *(f"other_{number:02}" for number in range(11))]
    trials = large_sweep.store(Database(str(tmp_path / "sweeps.db")), count=40, metrics=names, points=100)
    data, metrics = page_data(tmp_path)
    numbers = data["columns"][0]["values"]
    assert len(metrics) == 10 and data["metricsLeftOut"] == 3

    other = metrics["other_00"]
    assert other["isThinned"] and other["lacksTrials"] and sum(len(x) for _, x, _ in other["curves"]) <= 100
    assert [number for number, _, _ in other["curves"]] == numbers[:5]
    assert other["last"] == pytest.approx([trials[number].metrics["other_00"] for number in numbers], rel=1e-5)
    assert [y[-1] for _, _, y in other["curves"]] == other["last"][:5]
    assert metrics["train/loss"]["lacksTrials"] and 10 < len(metrics["train/loss"]["curves"]) < 40
    assert not metrics["val/loss"]["lacksTrials"] and len(metrics["val/loss"]["curves"]) == 40
