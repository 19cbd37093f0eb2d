"""A Hugging Face Trainer that is stopped before any update, and resumed at another split, ends as if it never was."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

from isobatch import ResumeError, UsageError
from isobatch.options import SplitOptions

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")

from isobatch.adapters.huggingface import checkpoints  # noqa: E402
from isobatch.adapters.huggingface.data_order import seeded_evaluation  # noqa: E402
from isobatch.adapters.huggingface.resume import TrainerResume  # noqa: E402
from isobatch.adapters.huggingface.steps import adapt  # noqa: E402
from support import tiny_pretrained  # noqa: E402

TOKENIZER = tiny_pretrained.tokenizer()
TEXTS = tiny_pretrained.script_names()["sentences"](20, seed=1)
EXAMPLES = [{"input_ids": TOKENIZER(text)["input_ids"]} for text in TEXTS]


class Stopped(Exception):
    pass


class Stop(transformers.TrainerCallback):
    def __init__(self, resume, update, file):
        self.save = lambda: checkpoints.write(resume.state_dict(), file)
        self.is_due = lambda state: state.global_step == update

    def on_step_begin(self, args, state, control, **_):
        if self.is_due(state):
            self.save()
            raise Stopped


class Cropped(torch.utils.data.Dataset):
    def __len__(self):
        return len(EXAMPLES)

    def __getitem__(self, index):
        return {"input_ids": EXAMPLES[index]["input_ids"][random.randrange(2) :]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(EXAMPLES, len(EXAMPLES)))


class Annealing(transformers.TrainerCallback):
    """Keeps a plain counter, changes the collator and the model at each epoch, and freezes a layer in mid-run."""

    epochs = 0

    def __init__(self, collator):
        self.collator = collator

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        self.collator.mlm_probability *= 0.9
        model.bert.embeddings.dropout.p = 0.2 / self.epochs

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.bert.embeddings.requires_grad_(False)


class Warming(transformers.Trainer):
    updates = 0

    def training_step(self, *args, **kwargs):
        self.updates += 1
        return super().training_step(*args, **kwargs)

    def compute_loss(self, *args, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(*args, return_outputs=True, **kwargs)
        return (loss, outputs) if return_outputs else loss * self.updates**-0.5


class Regularising(transformers.Trainer):
    """Reads the hidden states, and trains a weight outside the model, whose gradient the trainer never clears."""

    def create_optimizer(self, *args, **kwargs):
        self.target = torch.nn.Parameter(torch.zeros(()))
        super().create_optimizer(*args, **kwargs).add_param_group({"params": [self.target]})
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs, output_hidden_states=True)
        loss = outputs.loss + sum((each - self.target).square().mean() + self.target for each in outputs.hidden_states)
        return (loss, outputs) if return_outputs else loss


class DroppingCollator:
    def __init__(self, collator):
        self.collator = collator
        self.generator = random.Random(0)

    def __call__(self, examples):
        return self.collator([{"input_ids": each["input_ids"][self.generator.randrange(3) :]} for each in examples])


class Dropping(transformers.Trainer):
    """Has a collator with a generator of its own."""

    def __init__(self, model, args, collator, *others, **named):
        super().__init__(model, args, DroppingCollator(collator), *others, **named)


def shuffled_stream():
    return datasets.Dataset.from_list(EXAMPLES).to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=8)


CASES = {
    "masking": {},
    "workers": {
        "data": Cropped,
        "collator_seed": 3,
        "dataloader_num_workers": 2,
        "dataloader_persistent_workers": True,
    },
    "grouped": {"train_sampling_strategy": "group_by_length", "eval_on_start": True, "ignore_data_skip": True},
    "own stream": {"data": Stream, "max_steps": 7},
    "streaming": {"data": shuffled_stream, "max_steps": 7},
    "attributes": {"trainer_class": Warming, "anneals": True},
    "early stopping": {"patience": 2, "metric_for_best_model": "loss", "lr_scheduler_type": "reduce_lr_on_plateau"},
    "single examples": {"trainer_class": Dropping, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "hidden states": {"trainer_class": Regularising, "num_train_epochs": 2, "learning_rate": 0.05},
    "lora": {"has_lora": True},
}


def build(
    folder, data=lambda: EXAMPLES, trainer_class=None, collator_seed=None, anneals=False, patience=0, **arguments
):
    model = tiny_pretrained.masked_model()
    if arguments.pop("has_lora", False):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1))
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.5, seed=collator_seed)
    callbacks = [Annealing(collator)] * anneals + [transformers.EarlyStoppingCallback(patience, 10)] * bool(patience)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 3 + 2 * patience}
    schedule = {"eval_strategy": "epoch", "logging_steps": 5, "save_strategy": "no", "learning_rate": 0.01}
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **sizes | schedule | arguments)
    return (trainer_class or transformers.Trainer)(
        model, args, collator, data(), EXAMPLES[:8], processing_class=TOKENIZER, callbacks=callbacks
    )


def train(trainer, max_micro_batch=None, stop=None, **resuming):
    """Train as a trial does, and return the `TrainerResume`. `stop` is an update and the file to save before it."""
    steps = adapt(trainer, SplitOptions(max_micro_batch=max_micro_batch))
    resume = TrainerResume(steps, **resuming)
    trainer.callback_handler.callbacks[1:1] = [resume, *([Stop(resume, *stop)] if stop else [])]
    trainer.evaluate = seeded_evaluation(trainer, steps.ranks, resuming.get("max_loader_workers"))(trainer.evaluate)
    with resume.training():
        trainer.train()
    return resume


def logged(trainer):
    rows = trainer.state.log_history
    return {(row["step"], name): row[name] for row in rows for name in row if "loss" in name or name == "epoch"}


@pytest.fixture
def stop_persistent_workers(monkeypatch):
    """Stop the workers that transformers leaves running. The garbage collector would wait 5 s for each."""
    iterators = []
    get_iterator = DataLoader._get_iterator

    def get_and_keep_iterator(loader):
        iterator = get_iterator(loader)
        if loader.persistent_workers:
            iterators.append(iterator)
        return iterator

    monkeypatch.setattr(DataLoader, "_get_iterator", get_and_keep_iterator)
    yield
    for iterator in iterators:
        iterator._shutdown_workers()


@pytest.mark.parametrize(("case", "update"), [*((case, 4) for case in CASES), ("masking", 3), ("own stream", 3)])
@pytest.mark.usefixtures("stop_persistent_workers")
def test_a_resumed_run_logs_what_the_undisturbed_one_does(tmp_path, case, update):
    file = tmp_path / "saved"
    undisturbed = build(tmp_path, **CASES[case])
    train(undisturbed)
    with pytest.raises(Stopped):
        train(build(tmp_path, **CASES[case]), stop=(update, file))
    resumed = build(tmp_path, **CASES[case])
    resume = train(resumed, max_micro_batch=4, checkpoint=file, max_loader_workers=1)

    assert resume.inexact_because == []
    assert len(resumed.state.log_history) == len(undisturbed.state.log_history)
    assert logged(resumed) == pytest.approx(logged(undisturbed), rel=1e-5)
    assert case != "early stopping" or resumed.state.global_step == 9
    assert all("lora" in name for name in checkpoints.read(file)["weights"]) == (case == "lora")


def test_hugging_faces_own_resume_does_not(tmp_path):
    def with_own_checkpoints():
        trainer = build(tmp_path)
        trainer.args.save_strategy, trainer.args.save_steps = "steps", 4
        return trainer

    undisturbed, resumed = with_own_checkpoints(), with_own_checkpoints()
    undisturbed.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert logged(resumed) != pytest.approx(logged(undisturbed), rel=1e-3)


def test_without_draws_the_batches_come_in_hugging_faces_own_order(tmp_path):
    def without_draws(**arguments):
        trainer = build(tmp_path, **arguments)
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = 8
        trainer.args.gradient_accumulation_steps = 1
        trainer.data_collator.mlm = False
        for layer in trainer.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0
        return trainer

    plain = without_draws()
    plain.train()
    for seed in (42, 43):
        ours = without_draws(seed=seed)
        train(ours)
        assert (logged(ours) == pytest.approx(logged(plain), rel=1e-5)) == (seed == 42)


@pytest.mark.parametrize("by_batches", [False, True])
def test_an_evaluation_with_a_short_last_batch_is_hugging_faces_own(tmp_path, by_batches):
    def metrics(is_adapted):
        trainer = build(tmp_path, per_device_eval_batch_size=5)
        trainer.data_collator.mlm = False
        trainer.args.batch_eval_metrics = by_batches
        trainer.compute_metrics = lambda prediction, compute_result=True: {"is_complete": int(compute_result)}
        with seeded_evaluation(trainer, adapt(trainer).ranks, None) if is_adapted else nullcontext():
            found = trainer.evaluate()
        return found["eval_loss"], found["eval_is_complete"]

    assert metrics(is_adapted=True) == pytest.approx(metrics(is_adapted=False), rel=1e-6)


def test_other_data_and_a_newer_format_are_refused(tmp_path):
    file = tmp_path / "saved"
    with pytest.raises(Stopped):
        train(build(tmp_path), stop=(1, file))
    with pytest.raises(ResumeError, match="its data is not what it was"):
        train(build(tmp_path, data=lambda: EXAMPLES[::-1]), checkpoint=file)
    torch.save({"isobatch": {"version": checkpoints.VERSION + 1}}, file)
    with pytest.raises(UsageError, match="newer"):
        checkpoints.read(file)
