"""Tests that a `Trainer` whose result would depend on the machine is refused, with the remedy."""

import pytest
from accelerate import ParallelismConfig
from torch.utils.data import DataLoader
from transformers import Trainer

from isobatch import UsageError, private_names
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


def test_the_private_names_exist_and_a_lost_one_is_found():
    assert private_names.missing_names(_compat.NAMES) == []
    assert private_names.missing_names({"transformers:Trainer()": "_gone"}) == ["transformers.Trainer._gone"]
