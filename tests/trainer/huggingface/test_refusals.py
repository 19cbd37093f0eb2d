"""Tests that a `Trainer` whose result would depend on the machine is refused, with the remedy."""

import importlib

import pytest
from accelerate import ParallelismConfig
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, default_data_collator

from isobatch import UsageError, private_names
from isobatch.adapters import huggingface
from isobatch.adapters.huggingface import _compat
from isobatch.adapters.huggingface.steps import adapt
from support import trainer_tasks as tasks


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", "ds.json", "Remove `deepspeed`"),
        ("fsdp", True, "Remove `fsdp`"),
        ("parallelism_config", ParallelismConfig(tp_size=2), "Remove `parallelism_config`"),
        ("parallelism_config", ParallelismConfig(cp_size=2), "Remove `parallelism_config`"),
        ("optim", "lomo", "during the backward pass.*adamw_torch"),
        ("optim", "galore_adamw_layerwise", "during the backward pass"),
        ("activation_offloading", True, "Leave it out"),
    ],
)
def test_an_unsupported_argument_is_refused_also_if_it_is_set_later(tmp_path, name, value, message):
    early, late = (tasks.make(tasks.language_model, tmp_path) for _ in range(2))
    adapt(late)
    for trainer in (early, late):
        setattr(trainer.args, name, value)  # Hugging Face would need more devices or packages to get this far.
    with pytest.raises(UsageError, match=message):
        adapt(early)
    with pytest.raises(UsageError, match=message):
        late.train()


def test_fp16_is_refused_where_accelerate_would_ignore_it(tmp_path):
    with pytest.raises(UsageError, match=r"ignores fp16=True.*bf16=True"):
        adapt(tasks.make(tasks.language_model, tmp_path, fp16=True))


@pytest.mark.slow
def test_a_trainer_that_samples_its_own_data_is_refused(tmp_path):
    import datasets
    import trl

    trainer = trl.GRPOTrainer(
        tasks.llama(),
        lambda completions, **_: [len(each) for each in completions],
        tasks.arguments(tmp_path, trl.GRPOConfig, num_generations=2, eval_strategy="no"),
        datasets.Dataset.from_dict({"prompt": tasks.texts()}),
        processing_class=tasks.tokenizer(),
    )
    with pytest.raises(UsageError, match="GRPOTrainer samples its own training data"):
        adapt(trainer)


class OwnLoader(Trainer):
    fixed_size = None

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, self.fixed_size or self.args.per_device_train_batch_size)


def test_a_subclasss_loader_is_refused_only_if_it_would_drop_the_accumulation(tmp_path):
    trainer = tasks.make(lambda args: tasks.language_model(args, OwnLoader), tmp_path, eval_strategy="no")
    adapt(trainer)
    assert trainer.train().global_step == 3
    trainer.fixed_size = 3
    with pytest.raises(UsageError, match=r"one batch of 12 examples.*has batches of 3"):
        trainer.train()


def test_so_is_a_loader_that_the_script_assigns_to_the_trainer(tmp_path):
    trainer = tasks.make(tasks.language_model, tmp_path)
    adapt(trainer)
    trainer.get_train_dataloader = lambda: DataLoader(trainer.train_dataset, 3)
    with pytest.raises(UsageError, match=r"one batch of 12 examples.*has batches of 3"):
        trainer.train()


def only_the_first(examples):
    return default_data_collator(examples[:1])


@pytest.mark.parametrize(
    ("collator", "widths", "message"),
    [(only_the_first, (12, 12), "uses only one example"), (default_data_collator, (12, 9), "pads examples")],
)
def test_a_collator_that_takes_only_single_examples_is_refused(tmp_path, collator, widths, message):
    trainer = tasks.make(tasks.language_model, tmp_path, per_device_train_batch_size=1)
    trainer.data_collator = collator
    trainer.train_dataset = [row for width in widths for row in tasks.sentences(tasks.next_tokens, 2, width)]
    adapt(trainer)
    with pytest.raises(UsageError, match=f"gradient_accumulation_steps=4.*{message}"):
        trainer.train()


class Growing(TrainerCallback):
    def on_step_end(self, args, *_, **__):
        args.gradient_accumulation_steps = 2


def test_a_change_of_the_accumulation_during_training_is_refused(tmp_path):
    trainer = tasks.make(tasks.language_model, tmp_path)
    trainer.add_callback(Growing())
    adapt(trainer)
    with pytest.raises(UsageError, match="was set to 2 during train"):
        trainer.train()


def test_an_old_transformers_is_refused_with_the_version_to_install(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.5.0")
    with pytest.raises(UsageError, match=r"transformers 5\.5\.0 is too old.*Install transformers 5\.6 or newer"):
        importlib.reload(huggingface)


def test_the_private_names_exist_and_a_lost_one_is_found():
    assert private_names.missing_names(_compat.NAMES) == []
    assert private_names.missing_names({"transformers:Trainer()": "_gone"}) == ["transformers.Trainer._gone"]
