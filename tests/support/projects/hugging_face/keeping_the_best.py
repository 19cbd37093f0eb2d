"""Trains a model whose one weight rises by 1 an update and is best at 2, and uses its folders as scripts do."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from shutil import copytree, move, rmtree

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--report_to")
parser.add_argument("--offset", type=float)
options = parser.parse_args()


class Rising(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.post_init()

    def forward(self, labels):
        rises = labels * self.weight
        return {"loss": -rises.mean() if self.training else (rises - 2).abs().mean() + options.offset}


class Interrupting(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        mark = Path(f"interrupted-{options.offset}")
        if state.global_step == 4 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGTERM)


def rows(label):
    return [{"labels": label}] * 8


last = get_last_checkpoint("out")
arguments = transformers.TrainingArguments(
    "out",
    report_to=options.report_to,
    optim="sgd",
    learning_rate=1,
    max_grad_norm=0,
    lr_scheduler_type="constant",
    num_train_epochs=9,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    load_best_model_at_end=True,
)
rmtree("out")  # So a resumed trial finds none of its files, as on another machine.
callbacks = [Interrupting(), transformers.EarlyStoppingCallback(4)]
trainer = transformers.Trainer(
    Rising(transformers.BertConfig()), arguments, None, rows(1.0), rows(1.0), callbacks=callbacks
)
trainer.evaluate(rows(0.0))
trainer.train(resume_from_checkpoint=last)
trainer.evaluate(rows(0.5))
trainer.model.config.offset = options.offset
trainer.save_model("out/final")
copytree(trainer.state.best_model_checkpoint, "best")
assert Rising.from_pretrained("best").weight == Rising.from_pretrained("out/final").weight
move("out/final", "moved")
rmtree("exports", ignore_errors=True)
Path("exports").mkdir()
Path("moved").rename("exports/renamed")
loaded = Rising.from_pretrained("exports/renamed")
seen = {
    "weight": loaded.weight.item(),
    "offset": loaded.config.offset,
    "checkpoints": [path.name for path in Path("out").glob("checkpoint-*")],
    "best_step": json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["global_step"],
}
assert "lightning" not in sys.modules
Path(f"seen-{options.offset}.json").write_text(json.dumps(seen))
