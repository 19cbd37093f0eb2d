"""Defines the losses of the unchanged modules. Each is a function of the module and the batch."""

import random

import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support.training import table
from support.unchanged.networks import FEATURES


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


def hooked_features(module, batch):
    return cross_entropy(module, batch) + FEATURES["hidden"].var(0).mean()


def two_loaders_loss(module, batch):
    if not isinstance(batch, dict):  # Validation takes one loader at a time.
        return cross_entropy(module, batch)
    return cross_entropy(module, batch["labelled"]) + module.net(batch["unlabelled"][0]).square().mean()


def checkpoints_around_negatives(module, batch):
    return checkpoint(contrastive, module, batch, use_reentrant=False)


def own_loss_and_spread(module, batch):
    loss, logits = module.net(*batch)
    return loss + (logits - logits.mean(0)).square().mean()


def adapted_weights(module, batch):
    weights = {name: 0.5 * weight for name, weight in module.net.named_parameters()}
    logits = torch.func.functional_call(module.net, weights, batch[0])
    return functional.cross_entropy(logits, batch[1]) + logits.std(0).mean()
