"""Each example trains, and to the same result at two splits."""

import json
from importlib import import_module

import lightning
import pytest

from isobatch import ExactResume
from isosweep.sweepfile.loader import load
from support.hubert import build_hubert
from support.paths import REPOSITORY, public_data
from support.training import ours

pytestmark = pytest.mark.slow

EXAMPLES = REPOSITORY / "sweeps" / "examples"
SHORT = ["training.budget.updates=6", "training.validations=1", "lr=3e-3"]


def built(name, *settings, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    sweep = load(EXAMPLES / f"{name}.yaml", settings).sweep
    return import_module(name).build(sweep.recipe_config(sweep.sample(0)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("seq2seq", []), ("semi_supervised", []), pytest.param("speech_to_text", ["tiny=true"], marks=pytest.mark.long)],
)
def test_the_result_is_the_same_at_two_splits(shell, name, settings):
    arguments = ["train", EXAMPLES / f"{name}.yaml", *(f"--set={setting}" for setting in SHORT + settings)]
    whole, split = (shell.json(*arguments, *limit, cwd=REPOSITORY) for limit in ([], ["--max-micro-batch=5"]))
    assert (whole["accumulation_steps"], whole["split_invariant"], split["accumulation_steps"] > 1) == (1, True, True)
    assert split["metrics"] == pytest.approx(whole["metrics"], rel=1e-4)


@pytest.mark.parametrize("name", ["hubert", "seq2seq", "semi_supervised", "speech_to_text"])
def test_a_checkpoint_holds_the_whole_run_so_that_its_trials_can_be_paused(name, tmp_path, monkeypatch):
    resume, file = ExactResume(0), tmp_path / "saved.ckpt"

    class Saving(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                resume.save(trainer, file)

    if name == "hubert":
        module, data = build_hubert(notional_batch=8, max_updates=2)
        loaders = [data]
    else:
        tiny = ["tiny=true"] if name == "speech_to_text" else []
        module, loaders = built(name, *SHORT, *tiny, "notional_batch=8", monkeypatch=monkeypatch)
    ours(callbacks=[resume, Saving()], max_steps=2, val_check_interval=1, limit_val_batches=1).fit(module, *loaders)
    assert file.exists() and resume.unsaved == []


def test_a_wider_model_gets_a_smaller_micro_batch(monkeypatch):
    def most(width):
        module, (train, _) = built("seq2seq", f"width={width}", "notional_batch=256", monkeypatch=monkeypatch)
        return ours(memory_limit="24MiB", max_steps=1).probe(module, train).max_micro_batch

    assert most(32) > most(64) > most(128)


def test_the_classifier_learns_spoken_digits(shell):
    settings = [f"--set=data.root={public_data('digits')}", "--set=lr=3e-3", "--set=notional_batch=48"]
    assert shell.json("train", EXAMPLES / "semi_supervised.yaml", *settings, cwd=REPOSITORY)["value"] > 0.6


@pytest.mark.parametrize(
    ("remedy", "saves"),
    [
        ("optimizer=adafactor", "optimizer"),
        ("freeze_feature_encoder=true", "gradients"),
        ("max_seconds=5", "activations"),
    ],
)
def test_each_remedy_saves_what_it_should(remedy, saves, monkeypatch):
    def footprint(*settings):
        module, (train, _) = built(
            "speech_to_text", "tiny=true", "notional_batch=2", *settings, monkeypatch=monkeypatch
        )
        trainer = ours()
        trainer.probe(module, train)
        return getattr(trainer.probe_result.memory, saves)

    assert footprint(remedy) < 0.95 * footprint()


@pytest.mark.long
def test_checkpointing_a_hugging_face_model_keeps_the_arithmetic(shell):
    arguments = [
        EXAMPLES / "speech_to_text.yaml",
        *(f"--set={setting}" for setting in [*SHORT, "tiny=true", "notional_batch=1"]),
    ]
    tight = shell.run("train", *arguments, "--memory-limit=2050KiB", "--json", cwd=REPOSITORY)
    assert "activation checkpointing is on" in tight.stderr
    assert json.loads(tight.stdout)["value"] == pytest.approx(
        shell.json("train", *arguments, cwd=REPOSITORY)["value"], rel=1e-5
    )
