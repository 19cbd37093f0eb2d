"""Trains a model whose one weight rises by 1 an update, and evaluates half of that weight as each epoch begins.

The evaluations see 0, 2 and 4. It is interrupted at update 5, where an evaluation would see the best weight, 2.5.
"""

import os
import signal
from pathlib import Path

import torch
import transformers


class Rising(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.post_init()

    def forward(self, labels):
        rises = labels * self.weight
        return {"loss": -rises.mean() if self.training else (rises - 2.5).abs().mean()}


class Halving(transformers.Trainer):
    def evaluate(self, *args, **kwargs):
        self.model.weight.data /= 2
        metrics = super().evaluate(*args, **kwargs)
        self.model.weight.data *= 2
        return metrics


class Hooks(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        trainer.evaluate()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5 and not Path("interrupted").exists():
            Path("interrupted").touch()
            os.kill(os.getpid(), signal.SIGTERM)


model = Rising(transformers.BertConfig())
model.save_pretrained("out/initial")  # This is before "out" is known to be a folder of models.
arguments = transformers.TrainingArguments(
    "out", optim="sgd", learning_rate=1, max_grad_norm=0, lr_scheduler_type="constant", save_strategy="no"
)
rows = [{"labels": 1.0}] * 32
trainer = Halving(Rising.from_pretrained("out/initial"), arguments, None, rows, rows[:8], callbacks=[Hooks()])
trainer.train()
