"""Defines modules that optimise manually and know nothing of isobatch."""

import copy

import torch
from torch import nn
from torch.nn import functional

from support.training import Classifier


def blocks(inputs, outputs, middle=nn.Tanh, width=64):
    """Return a network whose activations are much larger than its weights, in a batch of some hundred rows."""
    hidden = [nn.Sequential(nn.Linear(6, width), middle(), nn.Linear(width, 6)) for _ in range(3)]
    return nn.Sequential(nn.Linear(inputs, 6), *hidden, nn.Linear(6, outputs))


class Manual(Classifier):
    """Has one optimizer, clips its gradient, moves its schedule and counts its steps."""

    def __init__(self, middle=nn.Tanh):
        super().__init__()
        self.automatic_optimization = False
        self.net = blocks(6, 3, middle)
        self.register_buffer("steps", torch.zeros(()))

    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.steps += 1
        loss = self.optimise(batch, batch_idx)
        self.log("loss", loss, on_epoch=True)
        return loss

    def optimise(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = self.loss(batch)
        self.manual_backward(loss)
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
        self.lr_schedulers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


class WithPlainTorch(Manual):
    def optimise(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        optimizer.step()
        return loss


class WithClosure(Manual):
    def optimise(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            return loss

        return self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2, history_size=1)


class AddsUpBatches(Manual):
    def optimise(self, batch, batch_idx):
        loss = self.loss(batch)
        self.manual_backward(loss / 2)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


class WithScaler(Manual):
    """Its scale starts too high and soon grows again, and it drops its third batch for a loss of NaN."""

    def __init__(self, middle=nn.Tanh):
        super().__init__(middle)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60, growth_interval=2)

    def optimise(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = 10 * self.loss(batch) * (torch.nan if self.steps == 3 else 1)
        if loss.isnan():
            return torch.zeros(())
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.scaler.step(optimizer)
        self.scaler.update()
        return loss


class LogsInForward(Manual):
    def forward(self, x):
        logits = self.net(x)
        self.log("largest", logits.max(), on_epoch=True)
        return logits

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])


class LogsInAHook(Manual):
    def on_train_start(self):
        self.net[2][1].register_forward_hook(self.log_activations)

    def log_activations(self, layer, inputs, output):
        self.log("spread", output.std(), on_epoch=True, reduce_fx="sum")


class StepsInForward(Manual):
    def forward(self, batch, batch_idx):
        return super().optimise(batch, batch_idx)

    def optimise(self, batch, batch_idx):
        return self(batch, batch_idx)


class CopiesItsNetwork(Manual):
    def loss(self, batch):
        target = copy.deepcopy(self.net).requires_grad_(False)
        target[0].weight.mul_(3)
        return super().loss(batch) + functional.mse_loss(self.net(batch[0]), target(batch[0]))


class Wrapper(torch.optim.Optimizer):
    """Wraps an optimizer, as Lookahead does, without calling the base class's constructor."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        return self.inner.step(closure)


class WithWrappedOptimizer(AddsUpBatches):
    def configure_optimizers(self):
        return Wrapper(torch.optim.SGD(self.parameters(), 0.2))


class Augmenting(Manual):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]


class Wasserstein(Manual):
    """Is a GAN with a gradient penalty, whose noise comes with the batch."""

    def __init__(self, middle=nn.Tanh):
        super().__init__()
        self.net, self.critic = blocks(3, 3, middle), blocks(3, 1, middle)

    def noise(self, batch):
        return batch[0][:, 3:]

    def loss(self, batch):
        return self.critic(self.net(batch[0][:, 3:])).mean()

    def optimise(self, batch, batch_idx):
        critic_optimizer, generator_optimizer = self.optimizers()
        real, fake = batch[0][:, :3], self.net(self.noise(batch))

        self.toggle_optimizer(critic_optimizer)
        between = ((real + fake.detach()) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        critic_optimizer.zero_grad()
        self.manual_backward(self.critic(fake.detach()).mean() - self.critic(real).mean() + penalty)
        critic_optimizer.step()
        self.untoggle_optimizer(critic_optimizer)

        with generator_optimizer.toggle_model():
            generator_optimizer.zero_grad()
            loss = -self.critic(fake).mean()
            self.manual_backward(loss)
            generator_optimizer.step()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.5) for part in (self.critic, self.net)]


class Noisy(Wasserstein):
    """Draws its noise in the step, and has dropout."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.2)))

    def noise(self, batch):
        return torch.randn(len(batch[0]), 3, device=self.device)
