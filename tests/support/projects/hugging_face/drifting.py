"""Trains a regression whose result depends on the number of rows from its update 14 on, which only an audit sees."""

import argparse
import sys
import time

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seconds", type=float, default=0, help="how long each update takes")
options = parser.parse_args()


class Drifting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        is_drifting = self.training and trainer.state.global_step >= 14
        predictions = self.layer(x)[:, 0] * (1 + 0.02 * len(x) * is_drifting)
        return {"loss": torch.nn.functional.mse_loss(predictions, labels)}


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("made update", state.global_step)
        time.sleep(options.seconds)


rows = [{"x": x, "labels": x.sum()} for x in torch.randn(144, 4)]
arguments = transformers.TrainingArguments(
    "out", learning_rate=options.lr, per_device_train_batch_size=24, num_train_epochs=7, eval_strategy="epoch"
)
trainer = transformers.Trainer(Drifting(), arguments, None, rows, rows[:24], callbacks=[Progress()])
try:
    trainer.train()
except RuntimeError:
    sys.exit("A script may catch this, but must not get the chance.")
