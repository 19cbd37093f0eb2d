"""Recipes that count epochs, and Lightning's own arguments, against plain Lightning."""

import inspect

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from support import epoch_recipe

pytestmark = pytest.mark.slow


def train(shell, schedule, training):
    shell.script("epoch_recipe.py", inspect.getsource(epoch_recipe))
    parameters = {"schedule": {"value": schedule}, "lr": {"value": 0.4}, "notional_batch": {"value": 16}}
    file = shell.toy_sweep(parameters, {"validations": 2, **training}, recipe="epoch_recipe:build")
    return shell.json("train", file, "--max-micro-batch=5")


def plain_value(schedule, **arguments):
    torch.manual_seed(0)
    module, data = epoch_recipe.build({"schedule": schedule, "lr": 0.4, "notional_batch": 16, "max_updates": 21})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(num_sanity_val_steps=0, enable_model_summary=False, **quiet, **arguments)
    trainer.fit(module, data)
    return float(trainer.callback_metrics["val_loss"]), trainer.global_step


@pytest.mark.parametrize(
    "schedule, budget", [("cosine", {"updates": 21}), ("plateau", {"units": 336}), ("one_cycle", {"epochs": 7})]
)
def test_schedules_follow_plain_lightning_under_any_budget(shell, schedule, budget):
    trial = train(shell, schedule, {"budget": budget})
    assert (trial["value"], trial["updates"]) == pytest.approx(plain_value(schedule, max_epochs=7), rel=1e-5)
    assert trial["value"] != pytest.approx(plain_value("constant", max_epochs=7)[0], rel=1e-3)


def test_clipping_and_a_callback_by_class_path_are_lightnings_own(shell):
    stopping = {"monitor": "val_loss", "patience": 1, "min_delta": 100}
    callbacks = [{"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": stopping}, "ModelCheckpoint"]
    trainer = {"gradient_clip_val": 0.1, "callbacks": callbacks}
    trial = train(shell, "constant", {"budget": {"epochs": 7}, "validations": 7, "trainer": trainer})
    expected = plain_value("constant", max_epochs=7, gradient_clip_val=0.1, callbacks=[EarlyStopping(**stopping)])
    assert (trial["value"], trial["updates"]) == pytest.approx(expected, rel=1e-5) and trial["updates"] == 6
    assert trial["value"] != pytest.approx(plain_value("constant", max_epochs=2)[0], rel=1e-3)


def test_a_recipe_may_not_accumulate_since_its_budget_counts_batches_as_updates(shell):
    shell.script("epoch_recipe.py", inspect.getsource(epoch_recipe))
    importing = "from lightning.pytorch.callbacks import GradientAccumulationScheduler"
    shell.script("doubling.py", f"{importing}\ndef make():\n    return GradientAccumulationScheduler({{1: 2}})")
    training = {"budget": {"epochs": 2}, "validations": 2, "trainer": {"callbacks": [{"class_path": "doubling.make"}]}}
    parameters = {"schedule": {"value": "constant"}, "lr": {"value": 0.4}, "notional_batch": {"value": 16}}
    failed = shell.run("train", shell.toy_sweep(parameters, training, recipe="epoch_recipe:build"), status=2)
    assert "Give the loader the whole batch" in failed.stderr
