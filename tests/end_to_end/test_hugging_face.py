"""An unedited script with Hugging Face's Trainer gives one value on any agent, if it is killed, and on two ranks."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import optuna
import pytest

from support.shell import eventually

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
peft = pytest.importorskip("peft")
tiny_pretrained = pytest.importorskip("support.tiny_pretrained")

pytestmark = pytest.mark.slow

TWO_RANKS = ["${env}", "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
DOWNLOAD = """
import sys, huggingface_hub
files = ["model.safetensors", "*config.json", "tokenizer.json", "vocab.*", "merges.txt", "spiece.model"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files, ignore_patterns="*/*"))
"""
REAL = [
    ("language_modelling", "distilbert/distilgpt2", 5e-5, 4, "--max-micro-batch=5"),
    ("token_classification", "google-bert/bert-base-uncased", 5e-5, 4, "--max-micro-batch=5"),
    ("reversal_with_lora", "google-t5/t5-small", 1e-3, 12, "--memory-limit=450MiB"),
]
MODELS = [
    pytest.param("reversal_with_lora", None, 1e-2, 4, "--memory-limit=200KiB", id="tiny"),
    *(pytest.param(*case, id=case[0], marks=[pytest.mark.long, pytest.mark.timeout(3600)]) for case in REAL),
]


def download(name, shell):
    """Fetch the model by its name into a cache that the trials share, and return its folder. Trials are offline."""
    shell.env["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    fetching = shell.start_command("python", "-c", DOWNLOAD, name, env={"HF_HUB_OFFLINE": "0"})
    fetching.wait()
    return fetching.output.split()[-1]


def loss_of_fetched_weights(shell, task, name):
    """Evaluate the winner's weights with plain Hugging Face, and return that loss and the untrained model's."""
    fetching = shell.run("best", "--checkpoint=best.zip")
    assert "Its best/ has the weights of update 4, which gave" in fetching.stdout + fetching.stderr
    with zipfile.ZipFile(shell.folder / "best.zip") as archive:
        archive.extractall(shell.folder / "winner")
    folder = shell.folder / "winner" / "best"
    trainer = tiny_pretrained.script_names()["build"](task, name, output_dir=str(shell.folder / "plain"))
    untrained = trainer.evaluate()["eval_loss"]
    if isinstance(trainer.model, peft.PeftModel):
        assert not (folder / "model.safetensors").exists()
        model = peft.PeftModel.from_pretrained(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), folder)
    else:
        model = type(trainer.model).from_pretrained(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab() == trainer.processing_class.get_vocab()
    fetched = type(trainer)(model, trainer.args, trainer.data_collator, eval_dataset=trainer.eval_dataset)
    return fetched.evaluate()["eval_loss"], untrained


@pytest.mark.parametrize(("task", "name", "lr", "batch", "limit"), MODELS)
def test_unequal_agents_give_one_value_if_one_is_killed_and_so_do_two_ranks(shell, task, name, lr, batch, limit):
    hold = shell.folder / "hold"
    shell.env |= {"SWEEP_LEASE_SECONDS": "8" if name is None else "30", "WANDB_MODE": "disabled", "HOLD": str(hold)}
    name = name or tiny_pretrained.save_t5(shell.folder / "tiny")
    local_name = name if name.startswith("/") else download(name, shell)
    shutil.copy(tiny_pretrained.SCRIPT, shell.folder)
    parameters = {"task": [task], "name": [name], "lr": [lr], "batch": [batch]}

    def write(sweep, metric, training=None, **keys):
        training = {"replace_trainer": True, **(training or {})}
        metric = {"name": metric, "summary": "last"}
        return shell.program_sweep(sweep, "fine_tune.py", parameters, metric=metric, training=training, **keys)

    shell.serve()
    shell.run("launch", write("agents", "eval_loss", method="random", run_cap=2), "--detach")
    hold.touch()
    small = shell.start("agent", "--name=small", limit)
    large = shell.start("agent", "--name=large", "--exit-when-done")
    eventually(lambda: len(list(shell.home.glob("checkpoints/*/attempt1-*"))) >= 2 or "again" in small.output, 900)
    eventually(lambda: all(trial["accumulation_steps"] for trial in shell.json("trials")))
    assert sorted(trial["accumulation_steps"] > 1 for trial in shell.json("trials")) == [False, True], small.output
    small.kill_all()
    hold.unlink()
    eventually(lambda: large.process.poll() is not None, 900)

    undisturbed, resumed = sorted(shell.json("trials"), key=lambda trial: trial["attempts"])
    assert (undisturbed["attempts"], resumed["attempts"], resumed["updates"]) == (1, 2, 4)
    assert "resumed at update 2" in shell.run("logs", resumed["number"]).stdout
    print(task, undisturbed["value"], resumed["value"], small.output)
    assert resumed["value"] == pytest.approx(undisturbed["value"], rel=1e-5)
    assert resumed["split_invariant"] and resumed["exact_resume"]
    fetched, untrained = loss_of_fetched_weights(shell, task, local_name)
    assert fetched == pytest.approx(undisturbed["value"], rel=1e-5) and untrained != pytest.approx(fetched, rel=1e-3)

    file = write("ranks", "eval/loss", {"devices": 2}, command=[*TWO_RANKS, "${program}", "${args}"])
    launched = shell.run("launch", file, "--agents=1", timeout=900)
    (on_two,) = shell.json("trials")
    print(task, on_two["value"], fetched, untrained)
    assert "x 2 devices" in launched.stdout and on_two["value"] == pytest.approx(undisturbed["value"], rel=1e-5)


def test_two_trials_share_an_output_dir_with_the_users_run_and_keep_their_best_through_a_sigterm(shell, wandb_server):
    shell.env |= wandb_server.env
    script = shutil.copy(tiny_pretrained.SCRIPT.with_name("keeping_the_best.py"), shell.folder)
    names = ["checkpoint-2/trainer_state.json", "checkpoint-7/model.safetensors", "final/model.safetensors"]
    users_files = [shell.folder / "out" / name for name in names]
    for file in users_files:
        file.parent.mkdir(parents=True)
        file.write_text("the user's")

    for offset, report_to, metric in [(1.0, "none", "eval/loss"), (2.0, "wandb", "eval_loss")]:
        parameters = {"offset": [offset], "report_to": [report_to]}
        keys = {"metric": {"name": metric}, "training": {"replace_trainer": True}}
        (trial,) = shell.ended(shell.program_sweep(report_to, script, parameters, **keys), "--agents=1", "--port=0")
        assert (trial["state"], trial["attempts"], trial["updates"], trial["value"]) == ("complete", 2, 6, offset)
        (stored,) = optuna.load_study(study_name=report_to, storage=f"sqlite:///{shell.home / 'sweeps.db'}").trials
        assert [value - offset for value in stored.intermediate_values.values()] == pytest.approx(
            [1, 0, 1, 2, 3, 4], abs=1e-4
        )
        seen = json.loads((shell.folder / f"seen-{offset}.json").read_text())
        assert seen == {"weight": pytest.approx(2), "offset": offset, "checkpoints": ["checkpoint-2"], "best_step": 2}
        fetching = shell.run("best", f"--checkpoint={report_to}.zip")
        assert "weights of update 2, which gave" in fetching.stdout + fetching.stderr
        (run,) = wandb_server.runs_of(report_to)
        assert [row["train/global_step"] for row in wandb_server.history(run) if metric in row].count(2) == 1
    assert [file.read_text() for file in users_files] == ["the user's"] * 3
    exported = shell.folder.glob("exports/renamed/*/config.json")
    assert sorted(json.loads(file.read_text())["offset"] for file in exported) == [1, 2]


def drifting_sweep(shell, name, parameters, method="grid", **training):
    shell.env["WANDB_MODE"] = "disabled"
    script = shutil.copy(tiny_pretrained.SCRIPT.with_name("drifting.py"), shell.folder)
    keys = {"metric": {"name": "eval_loss"}, "training": {"replace_trainer": True, **training}, "method": method}
    return shell.program_sweep(name, script, parameters, run_cap=len(parameters["lr"]), **keys)


@pytest.mark.long
def test_a_trial_goes_back_after_a_failed_audit_and_ends_as_one_that_was_never_cut(shell):
    whole = shell.json("train", drifting_sweep(shell, "whole", {"lr": [0.02]}))
    (cut,) = shell.ended(drifting_sweep(shell, "cut", {"lr": [0.02]}, max_micro_batch=8), "--agents=1", "--port=0")
    log = shell.run("logs", 0).stdout
    assert (cut["state"], cut["split_invariant"]) == ("complete", True) and "An audit after" in log
    assert log.count("made update 1\n") == 1 < log.count("made update 15\n")
    assert cut["value"] == pytest.approx(whole["value"], rel=1e-5)


@pytest.mark.long
def test_a_search_pauses_and_prunes_trials_and_its_winner_ends_as_it_would_have(shell):
    file = drifting_sweep(shell, "paused", {"lr": [1e-4, 1e-3, 0.02], "seconds": [1]}, "freeze_thaw")
    launched = shell.run("launch", file, "--agents=1", "--port=0", timeout=900)
    assert "paused after" in launched.stdout
    assert {trial["state"] for trial in shell.json("trials")} == {"complete", "pruned"}
    undisturbed = shell.json("train", drifting_sweep(shell, "whole", {"lr": [0.02]}))
    assert shell.json("best", "paused")["value"] == pytest.approx(undisturbed["value"], rel=1e-6)


def test_the_value_is_that_of_the_weights_kept_when_evaluation_swaps_them_and_a_hook_evaluates(shell):
    shell.env["WANDB_MODE"] = "disabled"
    script = shutil.copy(tiny_pretrained.SCRIPT.with_name("swapping_weights.py"), shell.folder)
    keys = {"metric": {"name": "eval_loss"}, "training": {"replace_trainer": True}}
    (trial,) = shell.ended(shell.program_sweep("swapping", script, {"lr": [1]}, **keys), "--agents=1", "--port=0")
    assert (trial["state"], trial["attempts"], trial["value"]) == ("complete", 2, 0.5), shell.run("logs", 0).stdout
    shell.run("best", "--checkpoint=best.zip")
    with zipfile.ZipFile(shell.folder / "best.zip") as archive:
        assert safetensors.load(archive.read("best/model.safetensors"))["weight"].item() == 2
