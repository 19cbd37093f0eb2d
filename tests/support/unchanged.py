"""Defines ordinary modules of many kinds, none of which knows of isobatch, with the mode that each needs."""

import copy
import random
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import lightning
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from support.training import table

BATCH = 18
"""The 46 rows of a data set make two whole batches and a short one."""


def tabular(rows=46, seed=0, size=BATCH):
    return DataLoader(table(rows, seed), size)


def sequences(collate=None):
    """Return a loader of sequences of seven vectors, with a length and a class for each."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(46, 7, 6, generator=generator)
    lengths = torch.randint(8, (46,), generator=generator)
    return DataLoader(TensorDataset(x, lengths, x[:, 0, :3].argmax(1)), BATCH, collate_fn=collate)


def time_first(rows):
    x, _, y = torch.utils.data.default_collate(rows)
    return x.transpose(0, 1).contiguous(), y


def packed(rows):
    x = pack_sequence([row[0][: max(1, row[1])] for row in rows], enforce_sorted=False)
    return x, torch.stack([row[2] for row in rows])


def graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    generator = torch.Generator().manual_seed(0)
    data = []
    for number in range(46):
        nodes = 2 + number % 5
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        data.append(Data(torch.randn(nodes, 6, generator=generator), edges, y=torch.tensor([number % 3])))
    return GraphLoader(data, BATCH)


def mlp(middle=nn.Tanh, outputs=3):
    return nn.Sequential(nn.Linear(6, 16), middle(), nn.Linear(16, outputs))


@dataclass
class Kind:
    """Describes a module by its loss, which is a function of the module and the batch."""

    mode: str
    loss: Any
    net: Any = mlp
    loader: Any = tabular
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


def cross_entropy(module, batch, **options):
    return functional.cross_entropy(module.net(batch[0]), batch[-1], **options)


def token_errors(module, batch):
    x, lengths, _ = batch
    mask = torch.arange(7, device=x.device) < lengths[:, None]
    return (module.net(x) - x[..., :3]).square().sum(-1) * mask, mask


def clamped_masked_mean(module, batch):
    errors, mask = token_errors(module, batch)
    return errors.sum() / mask.sum().clamp(min=1)


def python_count(module, batch):
    errors, mask = token_errors(module, batch)
    return errors.sum() / max(1, int(mask.sum()))


def terms_with_their_own_counts(module, batch):
    logits, y = module.net(batch[0]), batch[1]
    loss = functional.cross_entropy(logits, y, ignore_index=0)
    loss += 0.3 * logits[y == 0].square().mean()
    return loss + 0.01 * sum(parameter.square().sum() for parameter in module.net.parameters())


def dice(module, batch):
    predicted, true = module.net(batch[0]).sigmoid(), functional.one_hot(batch[1], 3)
    return 1 - (2 * (predicted * true).sum() + 1) / (predicted.sum() + true.sum() + 1)


def logs_functions_of_means(module, batch):
    logits, y = module.net(batch[0]), batch[1]
    loss = functional.cross_entropy(logits, y, weight=logits.new_tensor([1, 2, 9]))
    module.log_dict({"perplexity": loss.exp(), "as number": loss.item(), "rows": float(len(y)), "top": logits.max()})
    module.log("accuracy", (logits.argmax(1) == y).sum() / len(y))
    module.log("metric", module.accuracy(logits, y))
    return loss


def logs_a_median(module, batch):
    module.log("median", module.net(batch[0]).median())
    return cross_entropy(module, batch)


def feeds_a_mean_metric(module, batch):
    loss = cross_entropy(module, batch, weight=module.queue.new_tensor([1, 2, 9]))
    if module.training:
        module.mean(loss)
        module.log("mean", module.mean, on_epoch=True)
    return loss


def logs_a_metric_of_logits(module, batch):
    """On its fifth update, the first five logits all lie between 0 and 0.5."""
    x, y = batch
    if module.training:
        is_early = (x[:, None] == table(46)[18:23][0].to(x.device)).all(2).any(1)
        logits = torch.where(is_early & (module.global_step == 4), 0.3, 9 + x[:, 0].abs())
        module.binary(logits, torch.ones_like(y))
        module.log("binary", module.binary, on_epoch=True)
    return cross_entropy(module, batch)


def rare_ids(module, batch):
    return functional.cross_entropy(module.net((batch[0][:, 0].abs() * 12).long()), batch[1])


def contrastive(module, batch):
    z = functional.normalize(module.net(torch.cat([batch[0], batch[0].roll(1, 1)])), dim=1)
    left, right = z.chunk(2)
    return functional.cross_entropy(left @ right.T * module.scale.exp(), torch.arange(len(left), device=left.device))


def term_that_starts_later(module, batch):
    spread = module.net(batch[0]).std(0).mean() if module.global_step >= 4 else 0
    return cross_entropy(module, batch) + spread


def weight_that_starts_at_zero(module, batch):
    z = module.net(batch[0])
    weight = max(0, module.global_step - 3) / 2
    return (functional.cross_entropy(z, batch[1], reduction="none") + weight * (z - z.mean(0)).square().sum(1)).mean()


def term_for_rare_rows(module, batch):
    z, is_rare = module.net(batch[0]), batch[0][:, 0] > 1.2
    return functional.cross_entropy(z, batch[1]) + (z[is_rare].square().mean() if is_rare.any() else 0)


def mean_teacher(module, batch, start=0):
    loss = cross_entropy(module, batch) + functional.mse_loss(module.net(batch[0]), module.teacher(batch[0]))
    if module.training and module.global_step >= start:
        for teacher, student in zip(module.teacher.parameters(), module.net.parameters(), strict=True):
            teacher.data.mul_(0.5).add_(student.data, alpha=0.5)
    return loss


def queue_of_negatives(module, batch):
    z = module.net(batch[0])
    loss = (z @ module.queue.clone().T).logsumexp(1).mean()
    module.queue[:2] = z[:2].detach()
    return loss


def counts_its_steps(module, batch):
    module.counter.steps += module.global_step >= 2
    return cross_entropy(module, batch) * (1 + module.counter.steps / 10)


def switches_mode_before_backward(module, batch):
    was_training = module.training
    z = module.net(batch[0])
    module.net.eval()
    target = module.net(batch[0]).detach()
    module.net.train(was_training)
    module.net[1].p = 0.75 - module.net[1].p
    return (z @ target.T).softmax(1).diagonal().mean()


def gradient_penalty(module, batch):
    with torch.inference_mode(False), torch.enable_grad():
        x = batch[0].clone().requires_grad_()
        z = module.net(x)
        (slope,) = torch.autograd.grad(z.sum(), x, create_graph=True)
        return z.std() + (slope.norm(dim=1) - 1).square().mean()


def every_kind_of_draw(module, batch):
    x, y = batch
    keep_row = x.new_empty(len(x), 1).bernoulli_(0.8)
    noise = (
        torch.randn_like(x) * torch.randint(3, (len(x), 1)).to(x.device)
        + torch.distributions.Gamma(x.abs() + 1, 1).sample()
    )
    z = module.net(x + 0.1 * noise + torch.rand(())) * keep_row
    sampled = torch.distributions.Categorical(logits=z.detach()).sample()
    return functional.cross_entropy(functional.gumbel_softmax(z), y) + functional.cross_entropy(z, sampled)


def mixes_on_some_updates(module, batch):
    x = batch[0]
    if module.global_step == 4:
        x = (x + x.flip(0)) / 2
    return cross_entropy(module, (x, batch[1]))


def numpy_masks(module, batch):
    mask = torch.from_numpy(np.random.rand(*batch[0].shape) < 0.5 + random.random() / 2)
    return cross_entropy(module, (batch[0] * mask.to(module.device), batch[1]))


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(nn.Dropout, 6) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            if not self.training or torch.rand(()) > 0.5:
                x = x + checkpoint(block, x, use_reentrant=False)
        return x[:, :3] + self.blocks[0][2].bias[:3]


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gru = nn.GRU(6, 3, num_layers=2, dropout=dropout)

    def forward(self, x):
        return self.gru(x)[1][-1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, dropout=0.3, batch_first=True)
        self.channels = nn.Dropout1d(0.3)

    def forward(self, x):
        x = self.channels(self.attention(x, x, x)[0])
        return x.mean(1)[:, :3]


class MessagePassing(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.convolution = GCNConv(6, 3)

    def forward(self, graph):
        from torch_geometric.nn import global_mean_pool

        return global_mean_pool(self.convolution(graph.x, graph.edge_index), graph.batch)


FEATURES = {}


def with_feature_hook():
    net = mlp()
    net[1].register_forward_hook(lambda layer, inputs, output: FEATURES.update(hidden=output))
    return net


def hooked_features(module, batch):
    return cross_entropy(module, batch) + FEATURES["hidden"].var(0).mean()


def two_loaders(second_size):
    return {"labelled": tabular(36), "unlabelled": tabular(2 * second_size, 1, second_size)}


def two_loaders_loss(module, batch):
    if not isinstance(batch, dict):  # Validation takes one loader at a time.
        return cross_entropy(module, batch)
    return cross_entropy(module, batch["labelled"]) + module.net(batch["unlabelled"][0]).square().mean()


def checkpoints_around_negatives(module, batch):
    return checkpoint(contrastive, module, batch, use_reentrant=False)


class Attached(torch.autograd.Function):
    """Passes its input on, and adds a loss to the graph in backward only."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Balanced(nn.Module):
    def forward(self, x):
        return Attached.apply(x.tanh(), 0.1 * x.softmax(1).mean(0).square().sum())


class ScaledGradient(nn.Module):
    """Scales its weight's gradient by the size of its input, as learnt quantisation steps do."""

    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.ones(()))

    def forward(self, x):
        scaled = self.step * x.numel() ** -0.5
        return x * (scaled + (self.step - scaled).detach())


class OwnLoss(nn.Module):
    """Its head starts at 0, so at first every part's loss is the same number."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        nn.init.zeros_(self.body[2].weight), nn.init.zeros_(self.body[2].bias)

    def forward(self, x, y):
        logits = self.body(x)
        return functional.cross_entropy(logits, y), logits


def own_loss_and_spread(module, batch):
    loss, logits = module.net(*batch)
    return loss + (logits - logits.mean(0)).square().mean()


def adapted_weights(module, batch):
    weights = {name: 0.5 * weight for name, weight in module.net.named_parameters()}
    logits = torch.func.functional_call(module.net, weights, batch[0])
    return functional.cross_entropy(logits, batch[1]) + logits.std(0).mean()


COLLECTED = ContextVar("collected", default=None)


class Collecting(nn.Module):
    """Installs a hook at its first call, which collects into a context variable, as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(mlp(outputs=6), mlp())
        self.is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.body[0].register_forward_hook(lambda layer, inputs, output: COLLECTED.get().append(output))
            self.is_hooked = True
        token = COLLECTED.set([])
        try:
            return self.body(x) + sum(hidden[:, :3] - hidden.mean(0)[3:] for hidden in COLLECTED.get())
        finally:
            COLLECTED.reset(token)


def with_batch_norm():
    return mlp(partial(nn.BatchNorm1d, 16))


KINDS = {
    "class weights": Kind(
        "step", lambda m, batch: cross_entropy(m, batch, weight=m.queue.new_tensor([0.1, 1, 9]), label_smoothing=0.1)
    ),
    "a sum": Kind("step", lambda module, batch: cross_entropy(module, batch, reduction="sum") / 6),
    "a sum over len": Kind("step", lambda module, batch: cross_entropy(module, batch, reduction="sum") / len(batch[0])),
    "a clamped masked mean": Kind("step", clamped_masked_mean, loader=sequences),
    "a count that Python clamps": Kind("step", python_count, loader=sequences),
    "terms with their own counts": Kind("step", terms_with_their_own_counts),
    "a root of a mean": Kind("step", lambda module, batch: cross_entropy(module, batch).sqrt()),
    "a learnt weight": Kind("step", lambda m, batch: cross_entropy(m, batch) / m.scale.exp() + m.scale),
    "dice": Kind("step", dice),
    "logged functions of means": Kind("step", logs_functions_of_means),
    "a logged median": Kind("layers", logs_a_median),
    "a mean metric of a weighted loss": Kind("layers", feeds_a_mean_metric),
    "a metric that is given logits": Kind("layers", logs_a_metric_of_logits),
    "gradients scaled by frequency": Kind("layers", rare_ids, partial(nn.Embedding, 60, 3, scale_grad_by_freq=True)),
    "in-batch negatives": Kind("layers", contrastive),
    "hard examples": Kind(
        "layers", lambda m, b: cross_entropy(m, b, reduction="none").topk(min(8, len(b[1])))[0].mean()
    ),
    "a term that starts later": Kind("layers", term_that_starts_later),
    "a weight that starts at zero": Kind("layers", weight_that_starts_at_zero),
    "a term for rare rows": Kind("layers", term_for_rare_rows),
    "mixing on some updates": Kind("layers", mixes_on_some_updates),
    "a mean teacher": Kind("layers", mean_teacher),
    "a mean teacher that starts later": Kind("layers", partial(mean_teacher, start=3)),
    "a queue": Kind("layers", queue_of_negatives),
    "a counter": Kind("layers", counts_its_steps),
    "features from a hook": Kind("layers", hooked_features, with_feature_hook),
    "a hook that is installed late": Kind("layers", cross_entropy, Collecting),
    "a loss that is attached in backward": Kind("layers", cross_entropy, partial(mlp, Balanced)),
    "a gradient that is scaled by size": Kind("layers", cross_entropy, partial(mlp, ScaledGradient)),
    "a layer that returns its loss": Kind("layers", own_loss_and_spread, OwnLoss),
    "swapped weights": Kind("layers", adapted_weights),
    "a gradient penalty": Kind("layers", gradient_penalty),
    "BatchNorm": Kind("layers", cross_entropy, with_batch_norm),
    "spectral norm": Kind(
        "layers",
        cross_entropy,
        lambda: nn.Sequential(mlp(outputs=6), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))),
    ),
    "BatchNorm in groups": Kind("step", cross_entropy, with_batch_norm, options={"batch_norm_group": 4}),
    "groups and negatives": Kind("layers", contrastive, with_batch_norm, options={"batch_norm_group": 4}),
    "groups larger than a part": Kind("layers", cross_entropy, with_batch_norm, options={"batch_norm_group": 6}),
    "every kind of draw": Kind("step", every_kind_of_draw, partial(mlp, nn.AlphaDropout), is_random=True),
    "layer drop with checkpointing": Kind("step", cross_entropy, LayerDrop, is_random=True),
    "attention dropout": Kind("step", cross_entropy, Attention, sequences, is_random=True),
    "dropout and negatives": Kind("layers", contrastive, LayerDrop, is_random=True),
    "a checkpoint around it all": Kind("layers", checkpoints_around_negatives, LayerDrop, is_random=True),
    "a mode switched before backward": Kind(
        "layers", switches_mode_before_backward, partial(mlp, nn.Dropout), is_random=True
    ),
    "NumPy's draws": Kind("layers", numpy_masks, is_random=True),
    "time first": Kind("step", cross_entropy, partial(Recurrent, 0.3), partial(sequences, time_first), is_random=True),
    "packed sequences": Kind("step", cross_entropy, Recurrent, partial(sequences, packed)),
    "graphs": Kind("step", lambda m, graph: functional.cross_entropy(m.net(graph), graph.y), MessagePassing, graphs),
    "two equal loaders": Kind("step", two_loaders_loss, loader=partial(two_loaders, 18)),
    "two unequal loaders": Kind("layers", two_loaders_loss, loader=partial(two_loaders, 29)),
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
