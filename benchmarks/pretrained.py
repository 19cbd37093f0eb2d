"""Compares one update of pretrained models, whole and under a memory limit, with the models unchanged and training.

The limit leaves room for the weights and their gradients, and for a share of what else the whole batch takes. Where
the gradients differ by more than 1e-4, the whole batch also runs in float64, to show the model's own rounding. The
inputs are random, and padded to different lengths. The models are downloaded from Hugging Face, and the ResNet
needs `pip install timm`. On a CPU, the times are CPU time.
"""

import argparse
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import lightning
import timm
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import isobatch
from common import DEVICE, QUIET, begin

UNLIMITED = 2**50
UPDATES = 3
"""The last is timed. By then the allocator is warm, and no audit is due."""
clock = time.process_time if DEVICE == "cpu" else time.perf_counter


def mask_of(rows, length):
    return (torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))).long()


def text(rows=16, length=128):
    ids, mask = torch.randint(1000, 20_000, (rows, length)), mask_of(rows, length)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def labelled_text():
    return text(length=96) | {"labels": torch.randint(2, (16,))}


def images():
    return {"x": torch.randn(32, 3, 224, 224), "y": torch.randint(1000, (32,))}


def spectrograms():
    return {"input_features": torch.randn(8, 80, 3000), "labels": text(8, 16)["labels"]}


def waveforms():
    labels = torch.randint(4, 30, (8, 12)).masked_fill(mask_of(8, 12) == 0, -100)
    return {"input_values": torch.randn(8, 64_000), "labels": labels}


def resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def loading(model_class, name):
    return lambda: getattr(transformers, model_class).from_pretrained(name)


@dataclass
class Case:
    load: Any
    make_batch: Any
    share: float
    """The share of the whole batch's activations that the limit leaves room for."""
    options: dict = field(default_factory=dict)


CASES = {
    "distilgpt2": Case(loading("AutoModelForCausalLM", "distilbert/distilgpt2"), text, 0.4),
    "bert": Case(loading("AutoModelForSequenceClassification", "google-bert/bert-base-uncased"), labelled_text, 0.32),
    "resnet-groups": Case(resnet, images, 0.3, {"batch_norm_group": 4}),
    "resnet": Case(resnet, images, 0.8),
    "whisper": Case(loading("WhisperForConditionalGeneration", "openai/whisper-tiny"), spectrograms, 0.4),
    "wav2vec2": Case(loading("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"), waveforms, 0.35),
}


class FineTuning(lightning.LightningModule):
    """Keeps the first update's gradient, on the host."""

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        if "x" in batch:
            return cross_entropy(self.model(batch["x"]), batch["y"])
        return self.model(**batch).loss

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            self.gradient = [
                each.grad.to("cpu", torch.float32, copy=True) for each in self.parameters() if each.grad is not None
            ]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


class Measuring(lightning.Callback):
    """Measures the last update's time, and the peak memory of its passes."""

    def on_fit_start(self, trainer, module):
        self.memory = trainer.strategy.engine.runner.memory

    def on_train_batch_start(self, *arguments):
        self.started_at = clock()

    def on_train_batch_end(self, *arguments):
        self.seconds = clock() - self.started_at
        self.peak = self.memory.peak()


def run(case, updates, **options):
    """Return the first update's gradient, the trainer, and what was measured of the last update."""
    lightning.seed_everything(0, verbose=False)
    batch = case.make_batch()
    module = FineTuning(case.load())
    for parameter in module.parameters():
        parameter.data.nan_to_num_(0.5, 0.5, 0.5)  # A weight that the checkpoint lacks may be left uninitialised.
    measuring = Measuring()
    trainer = isobatch.Trainer(max_epochs=1, callbacks=[measuring], **case.options, **options, **QUIET)
    trainer.fit(module, DataLoader([batch] * updates, batch_size=None))
    return module.gradient, trainer, measuring


def distance(reference, other):
    differences = [(left - right).double().norm() for left, right in zip(reference, other, strict=True)]
    return float(torch.stack(differences).norm() / torch.stack([each.double().norm() for each in reference]).norm())


def compare(name, case):
    """Print one row of the table."""
    expected, _, whole = run(case, UPDATES, memory_limit=UNLIMITED, split="never", max_micro_batch=1000)
    fixed = 2 * sum(each.nbytes for each in expected)
    limit = int(fixed + case.share * (whole.peak - fixed))
    with warnings.catch_warnings():
        warnings.simplefilter("error", isobatch.SplitWarning)
        gradient, trainer, split = run(case, UPDATES, memory_limit=limit)
    error = distance(expected, gradient)
    rounding = "-"
    if error > 1e-4:
        rounding = (
            f"{distance(run(case, 1, precision='64-true', split='never', max_micro_batch=1000)[0], expected):.1e}"
        )
    plan = trainer.batch_plan
    print(
        f"| {name} | {plan.mode} | {plan.accumulation_steps} | {error:.1e} | {rounding} | "
        f"{whole.seconds:.1f} s, {split.seconds:.1f} s | {whole.peak / 2**20:.0f}, {split.peak / 2**20:.0f} MiB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    options = parser.parse_args()
    begin()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Mode | Parts | Difference | Own rounding | Time: whole, split | Peak: whole, split |")
    for name in options.names:
        compare(name, CASES[name])


if __name__ == "__main__":
    main()
