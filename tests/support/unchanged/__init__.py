"""Defines ordinary modules of many kinds, none of which knows of isobatch, with the mode that each needs."""

import copy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from support.unchanged import loaders, losses, networks
from support.unchanged.loaders import BATCH


@dataclass
class Kind:
    """Describes a module by its loss, which is a function of the module and the batch."""

    mode: str
    loss: Any
    net: Any = networks.mlp
    loader: Any = loaders.tabular
    is_random: bool = False
    options: dict = field(default_factory=dict)


class Unchanged(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net = kind.net()
        self.loss = kind.loss
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.binary = torchmetrics.Accuracy("binary")
        self.mean = torchmetrics.MeanMetric()
        self.scale = nn.Parameter(torch.tensor(0.1))
        self.register_buffer("queue", torch.ones(5, 3))
        self.counter = SimpleNamespace(steps=0)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch)
        self.log("loss", loss, on_epoch=True, batch_size=BATCH)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self, batch), batch_size=BATCH)

    def configure_optimizers(self):
        return torch.optim.SGD([parameter for parameter in self.parameters() if parameter.requires_grad], 0.1)


KINDS = {
    "class weights": Kind(
        "step",
        lambda m, batch: losses.cross_entropy(m, batch, weight=m.queue.new_tensor([0.1, 1, 9]), label_smoothing=0.1),
    ),
    "a sum": Kind("step", lambda module, batch: losses.cross_entropy(module, batch, reduction="sum") / 6),
    "a sum over len": Kind(
        "step", lambda module, batch: losses.cross_entropy(module, batch, reduction="sum") / len(batch[0])
    ),
    "a clamped masked mean": Kind("step", losses.clamped_masked_mean, loader=loaders.sequences),
    "a count that Python clamps": Kind("step", losses.python_count, loader=loaders.sequences),
    "terms with their own counts": Kind("step", losses.terms_with_their_own_counts),
    "a root of a mean": Kind("step", lambda module, batch: losses.cross_entropy(module, batch).sqrt()),
    "a learnt weight": Kind("step", lambda m, batch: losses.cross_entropy(m, batch) / m.scale.exp() + m.scale),
    "dice": Kind("step", losses.dice),
    "logged functions of means": Kind("step", losses.logs_functions_of_means),
    "a logged median": Kind("layers", losses.logs_a_median),
    "a mean metric of a weighted loss": Kind("layers", losses.feeds_a_mean_metric),
    "a metric that is given logits": Kind("layers", losses.logs_a_metric_of_logits),
    "gradients scaled by frequency": Kind(
        "layers", losses.rare_ids, partial(nn.Embedding, 60, 3, scale_grad_by_freq=True)
    ),
    "in-batch negatives": Kind("layers", losses.contrastive),
    "hard examples": Kind(
        "layers", lambda m, b: losses.cross_entropy(m, b, reduction="none").topk(min(8, len(b[1])))[0].mean()
    ),
    "a term that starts later": Kind("layers", losses.term_that_starts_later),
    "a weight that starts at zero": Kind("layers", losses.weight_that_starts_at_zero),
    "a term for rare rows": Kind("layers", losses.term_for_rare_rows),
    "mixing on some updates": Kind("layers", losses.mixes_on_some_updates),
    "a mean teacher": Kind("layers", losses.mean_teacher),
    "a mean teacher that starts later": Kind("layers", partial(losses.mean_teacher, start=3)),
    "a queue": Kind("layers", losses.queue_of_negatives),
    "a counter": Kind("layers", losses.counts_its_steps),
    "features from a hook": Kind("layers", losses.hooked_features, networks.with_feature_hook),
    "a hook that is installed late": Kind("layers", losses.cross_entropy, networks.Collecting),
    "a loss that is attached in backward": Kind(
        "layers", losses.cross_entropy, partial(networks.mlp, networks.Balanced)
    ),
    "a gradient that is scaled by size": Kind(
        "layers", losses.cross_entropy, partial(networks.mlp, networks.ScaledGradient)
    ),
    "a layer that returns its loss": Kind("layers", losses.own_loss_and_spread, networks.OwnLoss),
    "swapped weights": Kind("layers", losses.adapted_weights),
    "a gradient penalty": Kind("layers", losses.gradient_penalty),
    "BatchNorm": Kind("layers", losses.cross_entropy, networks.with_batch_norm),
    "spectral norm": Kind(
        "layers",
        losses.cross_entropy,
        lambda: nn.Sequential(networks.mlp(outputs=6), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))),
    ),
    "BatchNorm in groups": Kind(
        "step", losses.cross_entropy, networks.with_batch_norm, options={"batch_norm_group": 4}
    ),
    "groups and negatives": Kind(
        "layers", losses.contrastive, networks.with_batch_norm, options={"batch_norm_group": 4}
    ),
    "groups larger than a part": Kind(
        "layers", losses.cross_entropy, networks.with_batch_norm, options={"batch_norm_group": 6}
    ),
    "every kind of draw": Kind(
        "step", losses.every_kind_of_draw, partial(networks.mlp, nn.AlphaDropout), is_random=True
    ),
    "layer drop with checkpointing": Kind("step", losses.cross_entropy, networks.LayerDrop, is_random=True),
    "attention dropout": Kind("step", losses.cross_entropy, networks.Attention, loaders.sequences, is_random=True),
    "dropout and negatives": Kind("layers", losses.contrastive, networks.LayerDrop, is_random=True),
    "a checkpoint around it all": Kind(
        "layers", losses.checkpoints_around_negatives, networks.LayerDrop, is_random=True
    ),
    "a mode switched before backward": Kind(
        "layers", losses.switches_mode_before_backward, partial(networks.mlp, nn.Dropout), is_random=True
    ),
    "NumPy's draws": Kind("layers", losses.numpy_masks, is_random=True),
    "time first": Kind(
        "step",
        losses.cross_entropy,
        partial(networks.Recurrent, 0.3),
        partial(loaders.sequences, loaders.time_first),
        is_random=True,
    ),
    "packed sequences": Kind(
        "step", losses.cross_entropy, networks.Recurrent, partial(loaders.sequences, loaders.packed)
    ),
    "graphs": Kind(
        "step",
        lambda m, graph: functional.cross_entropy(m.net(graph), graph.y),
        networks.MessagePassing,
        loaders.graphs,
    ),
    "two equal loaders": Kind("step", losses.two_loaders_loss, loader=partial(loaders.two_loaders, 18)),
    "two unequal loaders": Kind("layers", losses.two_loaders_loss, loader=partial(loaders.two_loaders, 29)),
}
if not hasattr(torch.jit, "script"):  # PyTorch Geometric cannot be imported in torch 2.16, which has dropped that.
    del KINDS["graphs"]


def train(name, make_trainer, **arguments):
    """Train a kind of module for two epochs, and return its weights, what it logged, and the trainer."""
    kind = KINDS[name]
    lightning.seed_everything(0, verbose=False)
    module = Unchanged(kind)
    validation = kind.loader()
    trainer = make_trainer(num_sanity_val_steps=0, **arguments)
    trainer.fit(module, kind.loader(), validation["labelled"] if isinstance(validation, dict) else validation)
    return module.state_dict(), dict(trainer.callback_metrics), trainer
