"""Runs the unchanged kinds of loss and network under Hugging Face's `Trainer`."""

import tempfile

import transformers
from torch import nn
from torch.utils.data import DataLoader

from isobatch.adapters.huggingface.steps import adapt
from isobatch.options import SplitOptions
from support.trainer_tasks import Outcome, arguments, logs_of
from support.unchanged import KINDS, Unchanged
from support.unchanged.loaders import BATCH

_NEED_LIGHTNING = ("a mean metric of a weighted loss", "a metric that is given logits", "packed sequences")
"""Only Lightning can log a torchmetric itself, or move a packed sequence."""
NAMES = [name for name in KINDS if name not in _NEED_LIGHTNING]


class Model(nn.Module):
    """Has the parts of an `Unchanged` module, and gives its loss what that asks of Lightning."""

    def __init__(self, kind):
        super().__init__()
        parts = Unchanged(kind)
        for name in ("net", "loss", "teacher", "accuracy", "scale", "counter"):
            setattr(self, name, getattr(parts, name))
        self.register_buffer("queue", parts.queue)

    @property
    def global_step(self):
        return self.get_trainer().state.global_step

    @property
    def device(self):
        return self.scale.device

    def log(self, name, value):
        self.log_dict({name: value})

    def log_dict(self, values):
        self.get_trainer().log(values)

    def forward(self, batch, return_loss=True):
        return {"loss": self.loss(self, batch)}


class KindTrainer(transformers.Trainer):
    """Takes the batches of a kind's own loader."""

    def get_train_dataloader(self):
        return _as_inputs(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset=None):
        loader = self.eval_dataset[0]
        return _as_inputs(loader["labelled"] if isinstance(loader, dict) else loader)


def _as_inputs(loader):
    batches = loader
    if isinstance(loader, dict):
        batches = [dict(zip(loader, each, strict=True)) for each in zip(*loader.values(), strict=True)]
    return DataLoader([{"batch": batch} for batch in batches], batch_size=None, collate_fn=lambda inputs: inputs)


def train(name, is_adapted=True, **options):
    """Train a kind of model for two epochs."""
    kind = KINDS[name]
    transformers.set_seed(0)
    model = Model(kind)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 1}
        args = arguments(folder, num_train_epochs=2, learning_rate=0.1, label_names=[], **sizes)
        trainer = KindTrainer(model, args, train_dataset=kind.loader(), eval_dataset=[kind.loader()])
        trainer.remove_callback(transformers.PrinterCallback)
        model.get_trainer = lambda: trainer
        steps = adapt(trainer, SplitOptions(**kind.options | options)) if is_adapted else None
        trainer.train()
    return Outcome(model.state_dict(), logs_of(trainer), None, steps and steps.batch_plan.mode)
