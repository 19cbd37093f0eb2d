"""Defines the models of `frameworks.py`, each with one update as an ordinary script would write it.

An update takes a few tenths of a second on one thread, and a few seconds for the large transformer. None has dropout,
which is the harder case: on a CPU, keyed dropout is quicker than torch's own.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

BATCH = 32


class Training(nn.Module):
    """Holds a script's networks and optimizers. It is never called itself, so its children are the outermost calls."""

    def make_optimizers(self):
        return [torch.optim.AdamW(network.parameters(), 1e-4) for network in self.children()]

    def update(self, batch, optimizers, backward=lambda loss: loss.backward()):
        (optimizer,) = optimizers
        optimizer.zero_grad()
        backward(self.loss(*batch))
        optimizer.step()


class Transformer(Training):
    """Predicts one of 256 tokens at each position, with four layers."""

    def __init__(self, width=128, length=64):
        super().__init__()
        self.length = length
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.network = nn.Sequential(nn.Embedding(256, width), nn.TransformerEncoder(layer, 4), nn.Linear(width, 256))

    def make_batch(self):
        return list(torch.randint(256, (2, BATCH, self.length)))

    def loss(self, tokens, targets):
        return functional.cross_entropy(self.network(tokens).flatten(0, 1), targets.flatten())


class WordNetwork(nn.Module):
    """Takes words with time first, and returns flattened log-probabilities and its state."""

    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, 2)
        self.decoder = nn.Linear(width, words)

    def forward(self, words, state):
        output, state = self.lstm(self.embedding(words), state)
        return self.decoder(output).flatten(0, 1).log_softmax(1), state


class WordLstm(Training):
    """Predicts one of 5,000 words at each position, so that the logits take most of the memory."""

    def __init__(self, words=5000, width=200):
        super().__init__()
        self.words, self.width = words, width
        self.network = WordNetwork(words, width)

    def make_batch(self):
        return list(torch.randint(self.words, (2, 70, BATCH)))

    def loss(self, words, targets):
        state = tuple(torch.zeros(2, BATCH, self.width) for _ in range(2))
        scores, _ = self.network(words, state)
        return functional.nll_loss(scores, targets.flatten())


class Cnn(Training):
    """Classifies images of 32 by 32 pixels, with six convolutions and a BatchNorm after each."""

    def __init__(self, width=64):
        super().__init__()
        layers = []
        for channels in (3, *[width] * 5):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    def make_batch(self):
        return [torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))]

    def loss(self, images, labels):
        return functional.cross_entropy(self.network(images), labels)


class WganGp(Training):
    """Makes one step of a critic, with a gradient penalty, and one of a generator."""

    def __init__(self, width=32):
        super().__init__()

        def body():
            return [layer for _ in range(3) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.2))]

        to_features = [nn.Conv2d(3, width, 3, padding=1), nn.LeakyReLU(0.2)]
        self.critic = nn.Sequential(*to_features, *body(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(16 * width, 1))
        from_noise = [nn.Linear(64, 16 * width), nn.Unflatten(1, (width, 4, 4)), nn.Upsample(32)]
        self.generator = nn.Sequential(*from_noise, *body(), nn.Conv2d(width, 3, 3, padding=1), nn.Tanh())

    def make_batch(self):
        return [torch.randn(BATCH, 3, 32, 32)]

    def update(self, batch, optimizers, backward=lambda loss: loss.backward()):
        (real,), (critic_optimizer, generator_optimizer) = batch, optimizers
        with torch.no_grad():
            fake = self.generator(torch.randn(BATCH, 64))
        mixed = torch.lerp(real, fake, torch.rand(BATCH, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        critic_optimizer.zero_grad()
        backward(self.critic(fake).mean() - self.critic(real).mean() + 10 * penalty)
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        backward(-self.critic(self.generator(torch.randn(BATCH, 64))).mean())
        generator_optimizer.step()


MODELS = {
    "transformer": Transformer,
    "large-transformer": partial(Transformer, width=256, length=256),
    "lstm": WordLstm,
    "cnn": Cnn,
    "wgan": WganGp,
}
