"""Defines tiny Hugging Face tasks, and the plain `Trainer` on the whole batch as the reference for them."""

import copy
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

from isobatch.adapters.huggingface.steps import adapt
from isobatch.options import SplitOptions
from support.training import gap

VOCABULARY = 40
ROWS = 31
"""With a notional batch of 12, an epoch has two whole updates and a short one."""
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_SAMPLING = transformers.GenerationConfig(do_sample=True, max_length=6, decoder_start_token_id=0, pad_token_id=0)
_TIMES = ("runtime", "per_second", "_time")


def arguments(folder, cls=TrainingArguments, **given):
    """Return quiet arguments with a notional batch of 3 x 4. Adam would magnify rounding, so they use SGD."""
    defaults = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 4,
        "per_device_eval_batch_size": 7,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.3,
        "max_grad_norm": 0,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "eval_strategy": "epoch",
        "logging_steps": 1,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return cls(str(folder), **defaults | given)


def gpt2(dropout=0.0, **config):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS | rates | sizes | config))


def bert(cls, dropout=0.0):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return cls(transformers.BertConfig(vocab_size=VOCABULARY, num_labels=3, initializer_range=0.2, **rates, **sizes))


def t5(dropout=0.0):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**TOKENS, **sizes, dropout_rate=dropout, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    model.shared.weight.data *= 0.05  # Otherwise it would only repeat its last token.
    return model


def sentences(labels, rows=ROWS, width=12):
    """Return padded rows of unequal lengths. `labels` is a function of a row's tokens and its mask."""
    generator = torch.Generator().manual_seed(0)
    examples = []
    for _ in range(rows):
        mask = torch.arange(width) < torch.randint(2, width + 1, (), generator=generator)
        tokens = torch.randint(2, VOCABULARY, (width,), generator=generator) * mask
        examples.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels(tokens, mask)})
    return examples


def next_tokens(tokens, mask):
    return tokens.masked_fill(~mask, -100)


def token_classes(tokens, mask):
    return (tokens % 3).masked_fill(~mask, -100)


def sentence_class(tokens, mask):
    return tokens[0] % 3


def accuracy(prediction):
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"accuracy": float(np.mean(logits.argmax(-1) == prediction.label_ids))}


def trainer_of(model, labels, args, cls=Trainer, **given):
    data = sentences(labels)
    return cls(model=model, args=args(), train_dataset=data, eval_dataset=data[:17], **given)


def language_model(args, cls=Trainer, dropout=0.0, **given):
    return trainer_of(gpt2(dropout), next_tokens, args, cls, **given)


def tagger(args, cls=Trainer, dropout=0.0, **given):
    model = bert(transformers.BertForTokenClassification, dropout)
    return trainer_of(model, token_classes, args, cls, compute_metrics=accuracy, **given)


def classifier(args, cls=Trainer, dropout=0.0, **given):
    model = bert(transformers.BertForSequenceClassification, dropout)
    return trainer_of(model, sentence_class, args, cls, compute_metrics=accuracy, **given)


def translator(args, dropout=0.0, with_lora=False, **generation):
    """Return a trainer that generates in evaluation. Its model ends its rows at different lengths."""
    model = t5(dropout)
    model.generation_config.eos_token_id = list(range(1, VOCABULARY, 4))
    if with_lora:
        import peft

        config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, lora_dropout=dropout, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    generation = copy.deepcopy(generation)  # The trainer changes a generation config.
    args = partial(args, cls=Seq2SeqTrainingArguments, predict_with_generate=True, **generation)

    def checksum(prediction):
        return {"tokens": float(prediction.predictions.sum())}

    return trainer_of(model, next_tokens, args, Seq2SeqTrainer, compute_metrics=checksum)


class WeightedClasses(Trainer):
    """Weights its classes, logs from inside the step, and keeps counters of its own."""

    def __init__(self, **given):
        super().__init__(**given)
        self.class_weights = torch.tensor([0.1, 1, 9])
        self.rows_seen = 0
        self.losses = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = functional.cross_entropy(outputs.logits, labels, weight=self.class_weights.to(outputs.logits))
        self.rows_seen += len(labels)
        self.losses.append(loss.item())
        self.log({"perplexity": loss.exp().item()})
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args):
        super().log(logs | {"rows_seen": self.rows_seen, "sum_of_losses": sum(self.losses)}, *args)


class Distilling(Trainer):
    """Keeps a second model as an attribute."""

    def __init__(self, **given):
        super().__init__(**given)
        self.teacher = gpt2(initializer_range=0.3).eval().to(self.args.device)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        with torch.no_grad():
            targets = self.teacher(**inputs).logits
        loss = outputs.loss + functional.mse_loss(outputs.logits, targets)
        return (loss, outputs) if return_outputs else loss


class MovingAverage(Trainer):
    """Divides its loss by a moving average that it keeps, so a step on some of the rows would be wrong."""

    average = 1.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if model.training:
            self.average = 0.5 * self.average + 0.5 * outputs.loss.item()
        loss = outputs.loss / self.average
        return (loss, outputs) if return_outputs else loss


class Adversarial(Trainer):
    """Calls Hugging Face's step twice, and reads the gradient in between."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        embedding = self.model.get_input_embeddings().weight
        change = 0.5 * embedding.grad / embedding.grad.norm()
        embedding.data += change
        super().training_step(model, inputs, num_items_in_batch)
        embedding.data -= change
        return loss


class OwnBackward(Trainer):
    """Runs its own forward and backward pass."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        outputs = model(**self._prepare_inputs(inputs))
        loss = outputs.loss + outputs.logits.std(0).mean()
        self.accelerator.backward(loss)
        return loss.detach()


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits.flatten(0, 1)
    return functional.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<end>", *map(str, range(2, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def texts():
    rows = sentences(next_tokens)
    return [" ".join(map(str, row["input_ids"][row["attention_mask"].bool()].tolist())) for row in rows]


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **sizes, initializer_range=0.2))


def supervised(args, **given):
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": texts()})
    config = args(cls=trl.SFTConfig, **given)
    return trl.SFTTrainer(llama(), config, train_dataset=data, eval_dataset=data, processing_class=tokenizer())


def preferences(args):
    import datasets
    import trl

    answers = [f" {text}" for text in texts()]
    data = datasets.Dataset.from_dict({"prompt": texts()[::-1], "chosen": answers, "rejected": [*answers[1:], " 2"]})
    data_sets = {"train_dataset": data, "eval_dataset": data}
    return trl.DPOTrainer(llama(), llama(), args=args(cls=trl.DPOConfig), processing_class=tokenizer(), **data_sets)


def with_arguments(task, **given):
    return lambda args, **others: task(partial(args, **given), **others)


TASKS = {
    "a language model": ("step", language_model),
    "token classes": ("step", tagger),
    "sentence classes": ("step", classifier),
    "label smoothing": ("step", with_arguments(language_model, label_smoothing_factor=0.2)),
    "compute_loss_func": ("step", partial(tagger, compute_loss_func=summed_loss)),
    "class weights and counters": ("step", partial(classifier, cls=WeightedClasses)),
    "gradient checkpointing": ("step", with_arguments(language_model, gradient_checkpointing=True)),
    "clipping and counted tokens": (
        "step",
        with_arguments(tagger, max_grad_norm=0.1, include_num_input_tokens_seen="non_padding"),
    ),
    "a teacher": ("step", partial(language_model, cls=Distilling)),
    "a moving average": ("layers", partial(tagger, cls=MovingAverage)),
    "two steps in one": ("step", partial(tagger, cls=Adversarial)),
    "its own backward pass": ("layers", partial(tagger, cls=OwnBackward)),
    "generation": ("step", partial(translator, generation_max_length=26)),
    "LoRA and beams": ("step", partial(translator, with_lora=True, generation_num_beams=2, generation_max_length=6)),
    "SFT": ("step", supervised),
    "DPO": ("layers", preferences),
}
"""The mode in which each task runs when it is cut, and the function that makes its trainer from `arguments`."""
RANDOM_TASKS = {
    "dropout": partial(tagger, dropout=0.2),
    "dropout and checkpointing": with_arguments(partial(language_model, dropout=0.2), gradient_checkpointing=True),
    "dropout and its own backward pass": partial(tagger, cls=OwnBackward, dropout=0.2),
    "NEFTune": with_arguments(language_model, neftune_noise_alpha=5),
    "LoRA with dropout": partial(translator, dropout=0.2, with_lora=True, generation_max_length=4),
    "sampled answers": partial(translator, generation_config=_SAMPLING),
}
"""Tasks with random draws, whose reference is the adapted trainer on the whole batch."""


@dataclass
class Outcome:
    """Holds all that a run has computed."""

    weights: dict
    logs: list
    predictions: Any
    mode: str | None = None

    def assert_matches(self, reference, tolerance=1e-5):
        assert gap(self.weights, reference.weights) < tolerance
        torch.testing.assert_close(self.logs, reference.logs, rtol=10 * tolerance, atol=tolerance)
        torch.testing.assert_close(self.predictions, reference.predictions, rtol=10 * tolerance, atol=10 * tolerance)


def make(task, folder, **given):
    transformers.set_seed(0)
    trainer = task(partial(arguments, folder, **given))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logs_of(trainer):
    """Return all that the trainer has logged, apart from times."""
    rows = trainer.state.log_history
    return [{name: float(value) for name, value in row.items() if not name.endswith(_TIMES)} for row in rows]


def outcome_of(trainer):
    """Train, and then predict."""
    trainer.train()
    logs = logs_of(trainer)
    predictions = trainer.predict(trainer.eval_dataset).predictions
    return Outcome(trainer.model.state_dict(), logs, predictions)


def plain(task, **given):
    """Return the outcome of Hugging Face's own trainer, by default on the whole batch at once."""
    whole = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        return outcome_of(make(task, folder, **whole | given))


def adapted(task, **options):
    """Return the outcome of the adapted trainer."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = make(task, folder)
        steps = adapt(trainer, SplitOptions(**options))
        outcome = outcome_of(trainer)
    outcome.mode = steps.batch_plan.mode
    return outcome
